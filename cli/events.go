package cli

import (
	"bufio"
	"bytes"
	"context"
	"flag"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/protocol"
)

const defaultEventLimit = 50

// streamSilence is three of the relay's keep-alives, after which a stream is taken for dead.
const streamSilence = 30 * time.Second

func (a *app) eventsCommand() *command {
	return &command{
		name: "events", summary: "Show the pool's history, or follow it.",
		details: "--follow carries on through restarts of the relay and misses nothing. With --json it prints an object on each line.",
		examples: []string{
			"device-relay events --follow",
			"device-relay events --kind lease.ended --tenant acme --since 24h",
			"device-relay events --host mac-3 --limit 0 --json",
		},
		setup: a.eventsSetup,
	}
}

func (a *app) eventsSetup(flags *flag.FlagSet) runFunc {
	query := filterFlags(flags, tenantFilter(), hostFilter(), searchFilter(),
		filter{"kind", "show only this `kind`, such as lease.ended, or host for all of a host's"},
		filter{"lease", "show only the lease with this `id`"})
	since := flags.Duration("since", 0, "show all that happened within this `duration`")
	limit := flags.Int("limit", defaultEventLimit, "show this `number` of the newest events; 0 for all")
	follow := flags.Bool("follow", false, "keep printing events as they happen")
	asJSON := jsonFlag(flags)
	return withAPI(flags, func(ctx context.Context, api *adminAPI, _ []string) error {
		if *limit < 0 || *since < 0 {
			return usageErrorf("--limit and --since cannot be negative")
		}
		most := *limit
		if *since > 0 {
			query.Set("since", time.Now().Add(-*since).Format(time.RFC3339Nano))
			most = 0
			flags.Visit(func(f *flag.Flag) {
				if f.Name == "limit" {
					most = *limit
				}
			})
		}
		events, err := fetchAll[protocol.EventInfo](ctx, api, "/events", query, most)
		if err != nil {
			return err
		}
		slices.Reverse(events)
		if *follow {
			return a.followEvents(ctx, api, query, events, *asJSON)
		}
		return table[protocol.EventInfo]{heading: "TIME,KIND,ACTOR,DETAIL", row: eventRow, empty: "No event matches."}.print(a, events, *asJSON)
	})
}

func eventRow(e protocol.EventInfo) []string {
	var waited, held string
	if e.WaitedMs > 0 {
		waited = "waited=" + spanMs(e.WaitedMs)
	}
	if e.HeldMs > 0 {
		held = "held=" + spanMs(e.HeldMs)
	}
	return []string{e.At.Local().Format(time.DateTime), e.Kind, e.Actor, joinSet(" ",
		prefixed("tenant=", e.Tenant), prefixed("run=", e.Run), prefixed("host=", e.Host), prefixed("device=", e.Device),
		prefixed("lease=", e.Lease), prefixed("reason=", e.Reason), waited, held, e.Detail)}
}

func (a *app) followEvents(ctx context.Context, api *adminAPI, query url.Values, past []protocol.EventInfo, asJSON bool) error {
	// With no match so far, every match is new.
	query.Set("after", "0")
	show := func(e protocol.EventInfo) error {
		query.Set("after", strconv.FormatInt(e.ID, 10))
		if asJSON {
			return writeJSON(a.stdout, e)
		}
		row := eventRow(e)
		return a.say("%s  %-15s  %-24s  %s", row[0], row[1], row[2], row[3])
	}
	for _, event := range past {
		if err := show(event); err != nil {
			return err
		}
	}
	for lost := false; ; {
		err := readEvents(ctx, api, query, show)
		if err != nil && !lost && protocol.AsError(err).Retriable {
			a.note("Waiting for the relay to answer again.")
		}
		lost = err != nil
		if err := api.await(ctx, err); ctx.Err() != nil {
			return nil // an interrupt is how following ends
		} else if err != nil {
			return err
		}
	}
}

// readEvents reads one stream. It returns nil when that breaks, since the next request tells why.
func readEvents(ctx context.Context, api *adminAPI, query url.Values, show func(protocol.EventInfo) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(streamSilence, func() { cancel(context.DeadlineExceeded) })
	defer silence.Stop()
	body, err := api.open(ctx, http.MethodGet, "/events/stream?"+query.Encode(), nil)
	if err != nil {
		return err
	}
	defer body.Close()
	for lines := bufio.NewReader(body); ; silence.Reset(streamSilence) {
		line, broken := lines.ReadBytes('\n')
		if broken != nil {
			return nil
		}
		if data, ok := bytes.CutPrefix(line, []byte("data:")); ok {
			var event protocol.EventInfo
			if err := json.Unmarshal(data, &event); err != nil {
				return fmt.Errorf("read an event: %w", err)
			}
			if err := show(event); err != nil {
				return err
			}
		}
	}
}
