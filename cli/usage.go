package cli

import (
	"context"
	"flag"
	"net/http"
	"strconv"

	"github.com/device-relay/device-relay/protocol"
)

func (a *app) usageCommand() *command {
	return &command{
		name: "usage", summary: "Show device-minutes and waiting time by day and tenant.",
		details:  "Days are those of UTC. A lease counts on each day that it spans, and a running one counts up to now.",
		examples: []string{"device-relay usage --tenant acme", "device-relay usage --from 2026-03-01 --to 2026-03-31 --csv > march.csv"},
		setup:    a.usageSetup,
	}
}

func (a *app) usageSetup(flags *flag.FlagSet) runFunc {
	query := filterFlags(flags, tenantFilter(),
		filter{"from", "the first `day`, such as 2026-03-01 (default: so that 30 days show)"},
		filter{"to", "the last `day` (default today)"})
	asJSON, asCSV := jsonFlag(flags), flags.Bool("csv", false, "print CSV")
	return withAPI(flags, func(ctx context.Context, api *adminAPI, _ []string) error {
		if *asCSV && *asJSON {
			return usageErrorf("choose one of --csv and --json")
		}
		if *asCSV {
			csv, err := api.fetch(ctx, http.MethodGet, "/usage.csv?"+query.Encode(), nil)
			if err == nil {
				_, err = a.stdout.Write(csv)
			}
			return err
		}
		rows, err := fetchAll[protocol.UsageRow](ctx, api, "/usage", query, 0)
		if err != nil {
			return err
		}
		return table[protocol.UsageRow]{
			heading: "DAY,TENANT,LEASES,DEVICE-MINUTES,WAITED,LONGEST WAIT,UNSERVED",
			empty:   "No device was used on those days.",
			row: func(u protocol.UsageRow) []string {
				return []string{
					u.Day, u.Tenant, strconv.FormatInt(u.Leases, 10), strconv.FormatFloat(u.DeviceMinutes, 'f', 1, 64),
					spanMs(int64(u.WaitSeconds * 1000)), spanMs(int64(u.LongestWaitSeconds * 1000)), strconv.FormatInt(u.Unserved, 10),
				}
			},
		}.print(a, rows, *asJSON)
	})
}
