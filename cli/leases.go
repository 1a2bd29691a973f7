package cli

import (
	"context"
	"flag"
	"net/http"

	"github.com/device-relay/device-relay/protocol"
)

func (a *app) leasesCommand() *command {
	return &command{name: "leases", summary: "List and release leases.", subcommands: []*command{
		{
			name: "list", summary: "List the leases that occupy a device.",
			details:  "The id is a handle for admins. A holder's own lease id is a secret, and is never shown.",
			examples: []string{"device-relay leases list --tenant acme"},
			setup: listSetup(a, "/leases", leaseTable(), tenantFilter(), hostFilter(),
				filter{"state", "show only this `state`: reserving, active or cleaning"}),
		},
		{
			name: "release", operands: []string{"ID"}, summary: "End a lease, or a wait in the queue.",
			details:  "The device is cleaned, and the holder's next call says that an admin ended the lease.",
			examples: []string{"device-relay leases release 5f0c2a9be41d7736"},
			setup:    a.releaseSetup,
		},
	}}
}

func leaseTable() table[protocol.LeaseInfo] {
	return table[protocol.LeaseInfo]{
		heading: "ID,TENANT,RUN,HOST,DEVICE,STATE,AGE,LEFT,LAST COMMAND,DETAIL",
		empty:   "No device is leased.",
		row: func(l protocol.LeaseInfo) []string {
			var left string
			if !l.ExpiresAt.IsZero() {
				left = spanMs(l.TimeLeftMs)
			}
			if l.TakenOver {
				l.Reason = "a person has taken over"
			}
			return []string{l.ID, l.Tenant, l.Run, l.Host, l.Device, l.State, spanMs(l.AgeMs), left, l.LastCommand, l.Reason}
		},
	}
}

func (a *app) releaseSetup(flags *flag.FlagSet) runFunc {
	return withAPI(flags, func(ctx context.Context, api *adminAPI, operands []string) error {
		lease, err := fetchJSON[protocol.Released](ctx, api, http.MethodDelete, itemPath("/leases", operands[0]), nil)
		switch {
		case err != nil:
			return err
		case lease.Released:
			return a.say("Released %s.", lease.ID)
		}
		return a.say("%s had ended already.", lease.ID)
	})
}

func (a *app) queueCommand() *command {
	return &command{name: "queue", summary: "List who waits for a device.", subcommands: []*command{{
		name: "list", summary: "List who waits, for what and why, the longest wait first.",
		examples: []string{"device-relay queue list --tenant acme"},
		setup:    listSetup(a, "/queue", queueTable(), tenantFilter()),
	}}}
}

func queueTable() table[protocol.Waiter] {
	return table[protocol.Waiter]{
		heading: "ID,TENANT,RUN,WAITED,WANTS,WHY",
		empty:   "Nobody is waiting.",
		row: func(w protocol.Waiter) []string {
			return []string{w.ID, w.Tenant, w.Run, spanMs(w.WaitedMs), w.Wants, w.Why}
		},
	}
}
