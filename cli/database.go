package cli

import (
	"context"
	"flag"
	"fmt"

	"github.com/device-relay/device-relay/relay"
)

func (a *app) databaseCommands() []*command {
	return []*command{{
		name: "database", summary: "Back up a SQLite pool, or move it to PostgreSQL.",
		subcommands: []*command{
			{
				name: "backup", operands: []string{"FILE"}, summary: "Copy the SQLite pool to a new file, while the relay runs.",
				details:  "The file holds the signing keys. To restore it, put it in an empty data directory as relay.db.",
				examples: []string{"device-relay database backup relay-monday.db"},
				setup:    a.backup,
			},
			{
				name: "move", summary: "Copy the SQLite pool into an empty PostgreSQL database.",
				details:  "Stop the relay first. Tokens, hosts, leases and history all move; the SQLite file is left as it is.",
				examples: []string{"device-relay database move --database-url postgres://relay@db.example.com/relay"},
				setup:    a.moveDatabase,
			},
		},
	}}
}

func (a *app) backup(flags *flag.FlagSet) runFunc {
	where := newStoreFlags(flags)
	return func(ctx context.Context, operands []string) error {
		if url, _ := where.databaseURL(); url != "" {
			return usageErrorf("this backs up SQLite only; use pg_dump for PostgreSQL")
		}
		if err := relay.Backup(ctx, *where.dataDir, operands[0]); err != nil {
			return err
		}
		_, err := fmt.Fprintf(a.stdout, "Wrote %s. It holds the signing keys: keep it private.\n", printable(operands[0]))
		return err
	}
}

func (a *app) moveDatabase(flags *flag.FlagSet) runFunc {
	where := newStoreFlags(flags)
	return func(ctx context.Context, _ []string) error {
		url, err := where.databaseURL()
		if err != nil {
			return err
		}
		if url == "" {
			return usageErrorf("--database-url is missing")
		}
		if err := relay.MoveToPostgres(ctx, *where.dataDir, url); err != nil {
			return err
		}
		_, err = fmt.Fprintln(a.stdout, "The pool is in PostgreSQL. Start each relay with the same --database-url.")
		return err
	}
}
