package cli

import (
	"context"
	"flag"
	"fmt"
	"os"

	"github.com/device-relay/device-relay/relay"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/store"
)

func (a *app) identityCommands() []*command { return []*command{a.loginCommand(), a.keysCommand()} }

func (a *app) keysCommand() *command {
	const where = "This works on the pool's database, whether or not a relay is running."
	return &command{name: "keys", summary: "Replace the key that signs tokens.", subcommands: []*command{
		{
			name: "rotate", summary: "Sign new tokens with a new key. Live tokens keep working.", details: where,
			examples: []string{"device-relay keys rotate"},
			setup: withAuthority(func(ctx context.Context, authority *auth.Authority) error {
				if err := authority.RotateKey(ctx, auth.LocalActor); err != nil {
					return err
				}
				return a.say("New tokens are signed with a new key. Live tokens keep working.")
			}),
		},
		{
			name: "retire", summary: "Drop every key but the newest, and revoke all that they signed.",
			details: "It is for a key that has leaked. First run 'keys rotate', hand out new tokens, and restart the relay so that " +
				"hosts renew their credentials; a host that has not must join again. " + where,
			examples: []string{"device-relay keys retire"},
			setup: withAuthority(func(ctx context.Context, authority *auth.Authority) error {
				revoked, err := authority.RetireKeys(ctx, auth.LocalActor)
				if err != nil {
					return err
				}
				return a.say("Only the key of the last 'keys rotate' is left. Tokens revoked: %d.", revoked)
			}),
		},
	}}
}

func withAuthority(run func(context.Context, *auth.Authority) error) func(*flag.FlagSet) runFunc {
	return func(flags *flag.FlagSet) runFunc {
		pool := newStoreFlags(flags)
		return func(ctx context.Context, _ []string) error {
			databaseURL, err := pool.databaseURL()
			if err != nil {
				return err
			}
			// Opening would make an empty pool, and report success on the wrong one.
			if _, err := os.Stat(store.SQLitePath(*pool.dataDir)); err != nil && databaseURL == "" {
				return fmt.Errorf("find the pool: %w; pass the relay's --data-dir or --database-url", err)
			}
			authority, closeStore, err := relay.OpenAuthority(ctx, *pool.dataDir, databaseURL)
			if err != nil {
				return err
			}
			defer closeStore()
			return run(ctx, authority)
		}
	}
}
