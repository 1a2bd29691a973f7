package cli

import (
	"context"
	"flag"
	"net/http"
	"strconv"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

func (a *app) tenantsCommand() *command {
	return &command{name: "tenants", summary: "List tenants and set their limits.", subcommands: []*command{
		{
			name: "list", summary: "List the tenants that have a token, a lease or a setting.",
			examples: []string{"device-relay tenants list --json"},
			setup:    listSetup(a, "/tenants", tenantTable()),
		},
		{
			name: "set", operands: []string{"NAME"}, summary: "Change a tenant's limits.",
			details: "Settings that you leave out keep their values.",
			examples: []string{
				"device-relay tenants set acme --max-leases 8 --weight 2 --longest-lease 2h",
				"device-relay tenants set acme --hosts rack=b",
				`device-relay tenants set acme --max-leases 0 --hosts ""`,
			},
			setup: a.tenantSetup,
		},
	}}
}

func tenantTable() table[protocol.TenantInfo] {
	return table[protocol.TenantInfo]{
		heading: "NAME,LEASES,WAITING,MAX LEASES,WEIGHT,LONGEST LEASE,HOSTS",
		empty:   "There are no tenants yet. 'device-relay tokens create --tenant NAME' makes one.",
		row: func(t protocol.TenantInfo) []string {
			most, longest, hosts := "no limit", "no limit", "any"
			if t.MaxLeases > 0 {
				most = strconv.Itoa(t.MaxLeases)
			}
			if t.LongestLeaseMs > 0 {
				longest = spanMs(t.LongestLeaseMs)
			}
			if len(t.Hosts) > 0 {
				hosts = leasing.JoinLabels(t.Hosts)
			}
			return []string{t.Name, strconv.Itoa(t.Leases), strconv.Itoa(t.Waiting), most, strconv.Itoa(t.Weight), longest, hosts}
		},
	}
}

func (a *app) tenantSetup(flags *flag.FlagSet) runFunc {
	most := flags.Int("max-leases", 0, "the most leases at once, a `number`; 0 is no limit")
	weight := flags.Int("weight", 0, "the tenant's share while others wait too, a `number` from 1")
	longest := flags.Duration("longest-lease", 0, "end each lease after this `duration`; 0 is no limit")
	hosts := map[string]string{}
	flags.Var(labelsFlag(hosts), "hosts", "use only hosts with this label, as `key=value`; repeatable; empty for any host")
	asJSON := jsonFlag(flags)
	return withAPI(flags, func(ctx context.Context, api *adminAPI, operands []string) error {
		var change protocol.TenantChange
		flags.Visit(func(f *flag.Flag) {
			switch f.Name {
			case "max-leases":
				change.MaxLeases = most
			case "weight":
				change.Weight = weight
			case "hosts":
				change.Hosts = &hosts
			case "longest-lease":
				change.LongestLeaseMs = new(wholeMs(*longest))
			}
		})
		if change == (protocol.TenantChange{}) {
			return usageErrorf("name a setting: --max-leases, --weight, --hosts or --longest-lease")
		}
		tenant, err := fetchJSON[protocol.TenantInfo](ctx, api, http.MethodPatch, itemPath("/tenants", operands[0]), change)
		switch {
		case err != nil:
			return err
		case *asJSON:
			return a.printJSON(tenant)
		}
		return tenantTable().print(a, []protocol.TenantInfo{tenant}, false)
	})
}

// wholeMs never rounds a duration to zero, which the API reads as none given.
func wholeMs(d time.Duration) int64 {
	if d != 0 && d.Milliseconds() == 0 {
		return 1
	}
	return d.Milliseconds()
}
