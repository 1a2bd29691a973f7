package cli

import (
	"cmp"
	"strconv"

	"github.com/device-relay/device-relay/protocol"
)

func (a *app) devicesCommand() *command {
	layout := table[protocol.DeviceInfo]{
		heading: "HOST,ID,NAME,PLATFORM,KIND,OS,STATE,DETAIL",
		empty:   "The pool has no devices. 'device-relay hosts list' says why.",
		row: func(d protocol.DeviceInfo) []string {
			var api string
			if d.APILevel > 0 {
				api = "API " + strconv.Itoa(d.APILevel)
			}
			return []string{
				cmp.Or(d.Host, counted(d.Hosts, "host")), d.ID, d.Name, d.Platform, d.Kind, joinSet(", ", d.OSVersion, api),
				d.State, joinSet(", ", d.Tenant, prefixed("lease ", d.Lease), d.Reason),
			}
		},
	}
	return &command{name: "devices", summary: "List the pool's devices.", subcommands: []*command{{
		name: "list", summary: "List the devices, and who holds each.",
		details:  "A sort of device that hosts create on demand is one row, however many hosts offer it.",
		examples: []string{"device-relay devices list --host mac-3", "device-relay devices list --state unavailable"},
		setup: listSetup(a, "/devices", layout, hostFilter(),
			filter{"state", "show only this `state`: free, leased, unavailable or on-demand"}),
	}}}
}
