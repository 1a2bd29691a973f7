package cli

import (
	"context"
	"flag"
	"net/url"
	"slices"
)

func (a *app) adminCommands() []*command {
	return []*command{
		a.statusCommand(), a.tokensCommand(), a.profileCommand(), a.hostsCommand(), a.devicesCommand(),
		a.leasesCommand(), a.queueCommand(), a.tenantsCommand(), a.eventsCommand(), a.usageCommand(),
	}
}

// adminFunc is the work of a command that calls the admin API.
type adminFunc func(ctx context.Context, api *adminAPI, operands []string) error

// withAPI declares the flags that lead to the relay, and connects before run.
func withAPI(flags *flag.FlagSet, run adminFunc) runFunc {
	target := newRelayFlags(flags)
	return func(ctx context.Context, operands []string) error {
		// An unset shell variable must not, say, turn "reserve" into "unreserve".
		if slices.Contains(operands, "") {
			return usageErrorf("an argument is empty")
		}
		api, err := target.connect()
		if err != nil {
			return err
		}
		defer api.client.CloseIdleConnections()
		return run(ctx, api, operands)
	}
}

// filter is a flag that narrows a listing, by the query parameter of its name.
type filter struct{ name, usage string }

func filterFlags(flags *flag.FlagSet, filters ...filter) url.Values {
	query := url.Values{}
	for _, f := range filters {
		parameter := f.name
		if parameter == "search" {
			parameter = "q"
		}
		flags.Func(f.name, f.usage, func(value string) error {
			query.Set(parameter, value)
			return nil
		})
	}
	return query
}

func searchFilter() filter { return filter{"search", "show only rows that hold all these `words`"} }
func tenantFilter() filter { return filter{"tenant", "show only the tenant of this `name`"} }
func hostFilter() filter   { return filter{"host", "show only the host of this `name`"} }

// listSetup is the setup of a command that prints a whole listing.
func listSetup[T any](a *app, path string, layout table[T], filters ...filter) func(*flag.FlagSet) runFunc {
	return func(flags *flag.FlagSet) runFunc {
		query, asJSON := filterFlags(flags, append(filters, searchFilter())...), jsonFlag(flags)
		return withAPI(flags, func(ctx context.Context, api *adminAPI, _ []string) error {
			items, err := fetchAll[T](ctx, api, path, query, 0)
			if err != nil {
				return err
			}
			if len(query) > 0 {
				layout.empty = "Nothing matches."
			}
			return layout.print(a, items, *asJSON)
		})
	}
}
