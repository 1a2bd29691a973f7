package cli

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/device-relay/device-relay/protocol"
)

// waitersShown keeps the status on one screen.
const waitersShown = 5

func (a *app) statusCommand() *command {
	return &command{
		name: "status", summary: "Show the pool on one screen.",
		details: "Every command exits with 0 when it is done, 1 on a failure, 2 on a mistake in the command line,\n" +
			"3 when the token is refused, and 4 when trying again may help.",
		examples: []string{"device-relay status", "device-relay status --relay https://relay.example.com --token-file viewer.token --json"},
		setup: func(flags *flag.FlagSet) runFunc {
			asJSON := jsonFlag(flags)
			return withAPI(flags, func(ctx context.Context, api *adminAPI, _ []string) error {
				status, err := fetchJSON[protocol.PoolStatus](ctx, api, http.MethodGet, "/status", nil)
				if err != nil {
					return err
				}
				if *asJSON {
					return a.printJSON(status)
				}
				waiters, err := fetchAll[protocol.Waiter](ctx, api, "/queue", nil, waitersShown)
				if err != nil {
					return err
				}
				return a.printStatus(status, waiters)
			})
		},
	}
}

func (a *app) printStatus(status protocol.PoolStatus, waiters []protocol.Waiter) error {
	about := joinSet(", ", status.URL, "version "+status.Version, counted(status.Replicas, "replica"))
	if !status.StoreUp {
		about += "; ITS DATABASE DOES NOT ANSWER"
	}
	queue := "empty"
	if status.Waiting > 0 {
		queue = fmt.Sprintf("%d waiting, the longest for %s", status.Waiting, spanMs(status.LongestWaitMs))
	}
	devices := map[string]int{"free": status.Devices.Free, "leased": status.Devices.Leased, "unavailable": status.Devices.Unavailable}
	err := printRows(a.stdout, "", [][]string{
		{"Relay", about},
		{"Hosts", countsByState(status.Hosts, "ready", "draining", "unhealthy", "offline")},
		{"Devices", countsByState(devices, "free", "leased", "unavailable")},
		{"Leases", countsByState(status.Leases, "active", "reserving", "cleaning")},
		{"Queue", queue},
	})
	var troubled, waiting [][]string
	for _, host := range status.Attention {
		troubled = append(troubled, []string{host.Name, host.State, hostReason(host)})
	}
	for _, w := range waiters {
		waiting = append(waiting, []string{w.Tenant, w.Run, spanMs(w.WaitedMs), w.Wants + ": " + w.Why})
	}
	section := func(title string, rows [][]string, total int, listing string) {
		if len(rows) > 0 && err == nil {
			fmt.Fprintf(a.stdout, "\n%s\n", title)
			err = printRows(a.stdout, "  ", rows)
		}
		if total > len(rows) {
			fmt.Fprintf(a.stdout, "  and %d more: device-relay %s list\n", total-len(rows), listing)
		}
	}
	section("Hosts that need attention", troubled, status.Troubled, "hosts")
	section("Waiting", waiting, status.Waiting, "queue")
	if status.Troubled == 0 && status.Hosts["ready"] == 0 {
		a.note("%s", hostTable().empty)
	}
	return err
}

// countsByState leaves out the states that count nothing.
func countsByState(counts map[string]int, states ...string) string {
	var parts []string
	for _, state := range states {
		if counts[state] > 0 {
			parts = append(parts, strconv.Itoa(counts[state])+" "+state)
		}
	}
	if parts == nil {
		return "none"
	}
	return strings.Join(parts, ", ")
}
