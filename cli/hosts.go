package cli

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

func (a *app) hostsCommand() *command {
	return &command{name: "hosts", summary: "List, drain, reserve and remove hosts.", subcommands: []*command{
		{
			name: "list", summary: "List the hosts, with the reason for each one's state.",
			examples: []string{"device-relay hosts list --state offline", "device-relay hosts list --search rack=b --json"},
			setup:    listSetup(a, "/hosts", hostTable(), filter{"state", "show only this `state`: ready, draining, unhealthy or offline"}),
		},
		{
			name: "drain", operands: []string{"NAME"}, summary: "Grant no more leases on a host, and let its own finish.",
			details:  "A host stays drained through restarts, its own and the relay's, until it is undrained.",
			examples: []string{"device-relay hosts drain mac-3 --wait --timeout 30m"},
			setup:    a.drainSetup,
		},
		{
			name: "undrain", operands: []string{"NAME"}, summary: "Grant leases on a drained host again.",
			examples: []string{"device-relay hosts undrain mac-3"},
			setup:    a.hostChangeSetup(func([]string) protocol.HostChange { return protocol.HostChange{Drained: new(false)} }),
		},
		{
			name: "reserve", operands: []string{"NAME", "TENANT"}, summary: "Keep a host for one tenant.",
			details:  "Leases that other tenants already have on it run to their end.",
			examples: []string{"device-relay hosts reserve mac-3 acme"},
			setup:    a.hostChangeSetup(func(operands []string) protocol.HostChange { return protocol.HostChange{ReservedFor: &operands[1]} }),
		},
		{
			name: "unreserve", operands: []string{"NAME"}, summary: "Open a reserved host to every tenant.",
			examples: []string{"device-relay hosts unreserve mac-3"},
			setup:    a.hostChangeSetup(func([]string) protocol.HostChange { return protocol.HostChange{ReservedFor: new("")} }),
		},
		{
			name: "remove", operands: []string{"NAME"}, summary: "Take a host out of the pool for good.",
			details:  "Its leases end at once and its credential stops working. Drain it first to let its jobs finish.",
			examples: []string{"device-relay hosts drain mac-3 --wait && device-relay hosts remove mac-3"},
			setup:    a.removeSetup,
		},
	}}
}

func hostTable() table[protocol.HostInfo] {
	return table[protocol.HostInfo]{
		heading: "NAME,STATE,LEASED,FREE,RTT,VERSION,AGENT-DEVICE,LABELS,REASON",
		empty:   "No host has joined yet. 'device-relay tokens create --role host' shows how to add one.",
		row: func(h protocol.HostInfo) []string {
			var rtt string
			if h.RTTMs > 0 {
				rtt = fmt.Sprintf("%.1fms", h.RTTMs)
			}
			return []string{
				h.Name, h.State, strconv.Itoa(h.Devices.Leased), strconv.Itoa(h.Devices.Free), rtt,
				h.Version, h.AgentDeviceVersion, leasing.JoinLabels(h.Labels), hostReason(h),
			}
		},
	}
}

func hostReason(h protocol.HostInfo) string {
	var since, drained string
	if h.State == string(leasing.HostOffline) {
		since = "offline for " + span(time.Since(h.Since))
		if h.Drained {
			drained = "drained"
		}
	}
	return joinSet("; ", h.Reason, since, drained, prefixed("reserved for ", h.ReservedFor))
}

func (a *app) changeHost(ctx context.Context, api *adminAPI, name string, change protocol.HostChange) (protocol.HostInfo, error) {
	host, err := fetchJSON[protocol.HostInfo](ctx, api, http.MethodPatch, itemPath("/hosts", name), change)
	if err != nil {
		return host, err
	}
	return host, a.say("%s is %s, with %s%s.", host.Name, host.State, counted(host.Devices.Leased, "lease"), prefixed(": ", hostReason(host)))
}

func (a *app) hostChangeSetup(change func(operands []string) protocol.HostChange) func(*flag.FlagSet) runFunc {
	return func(flags *flag.FlagSet) runFunc {
		return withAPI(flags, func(ctx context.Context, api *adminAPI, operands []string) error {
			_, err := a.changeHost(ctx, api, operands[0], change(operands))
			return err
		})
	}
}

func (a *app) removeSetup(flags *flag.FlagSet) runFunc {
	return withAPI(flags, func(ctx context.Context, api *adminAPI, operands []string) error {
		if _, err := api.fetch(ctx, http.MethodDelete, itemPath("/hosts", operands[0]), nil); err != nil {
			return err
		}
		return a.say("Removed %s. To come back it needs a new join token.", operands[0])
	})
}

func (a *app) drainSetup(flags *flag.FlagSet) runFunc {
	wait := flags.Bool("wait", false, "return once the host has no lease and its devices are clean")
	timeout := flags.Duration("timeout", 0, "give up --wait after this `duration`, and leave the host drained")
	return withAPI(flags, func(ctx context.Context, api *adminAPI, operands []string) error {
		host, err := a.changeHost(ctx, api, operands[0], protocol.HostChange{Drained: new(true)})
		if err != nil || !*wait {
			return err
		}
		if *timeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, *timeout)
			defer cancel()
		}
		if err = a.awaitIdle(ctx, api, host); err != nil && ctx.Err() != nil {
			return &protocol.Error{
				Code: protocol.CodeCommandFailed, Retriable: errors.Is(ctx.Err(), context.DeadlineExceeded),
				Message: "stopped waiting while " + host.Name + " still has leases; it stays drained",
				Hint:    "Wait again, or end them with 'device-relay leases release ID'.",
			}
		}
		return err
	})
}

// progressInterval repeats a progress line that has not changed, so that a CI job is not taken for hung.
const progressInterval = 30 * time.Second

func (a *app) awaitIdle(ctx context.Context, api *adminAPI, host protocol.HostInfo) error {
	start, said, saidAt := time.Now(), "", time.Time{}
	for err := error(nil); host.Devices.Leased > 0; {
		progress := "Waiting for " + counted(host.Devices.Leased, "lease") + " on " + host.Name
		if err != nil {
			progress = "Waiting for the relay to answer again"
		}
		if progress != said || time.Since(saidAt) > progressInterval {
			a.note("%s (%s so far).", progress, span(time.Since(start)))
			said, saidAt = progress, time.Now()
		}
		if err := api.await(ctx, err); err != nil {
			return err
		}
		var current protocol.HostInfo
		if current, err = fetchJSON[protocol.HostInfo](ctx, api, http.MethodGet, itemPath("/hosts", host.ID), nil); err == nil {
			host = current
		}
		if !host.Drained {
			return errors.New(host.Name + " was undrained meanwhile, and takes leases again")
		}
	}
	return a.say("%s is drained and idle.", host.Name)
}
