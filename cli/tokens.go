package cli

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"net/http"
	"os"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay"
	"github.com/device-relay/device-relay/relay/admin"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/store"
)

func (a *app) tokensCommand() *command {
	const offline = "Given --data-dir or --database-url, this works whether or not a relay is running."
	return &command{name: "tokens", summary: "Create, list and revoke tokens.", subcommands: []*command{
		{
			name: "create", summary: "Create a token, and print it alone on stdout.", details: offline,
			examples: []string{
				"device-relay tokens create --tenant acme --note 'nightly builds'",
				"device-relay tokens create --role host",
				"device-relay tokens create --role viewer --ttl 8760h",
			},
			setup: a.createTokenSetup,
		},
		{
			name: "list", summary: "List the tokens, without their secrets.", details: offline,
			examples: []string{"device-relay tokens list --json"},
			setup: func(flags *flag.FlagSet) runFunc {
				asJSON := jsonFlag(flags)
				return a.withTokens(flags, false, func(ctx context.Context, tokens tokenKeeper, _ string, _ []string) error {
					list, err := tokens.List(ctx)
					if err != nil {
						return err
					}
					return tokenTable().print(a, list, *asJSON)
				})
			},
		},
		{
			name: "revoke", operands: []string{"ID"}, summary: "Revoke a token, and end its requests and leases.", details: offline,
			examples: []string{"device-relay tokens revoke 9d41c07a52be36f1"},
			setup: func(flags *flag.FlagSet) runFunc {
				return a.withTokens(flags, false, func(ctx context.Context, tokens tokenKeeper, _ string, operands []string) error {
					if len(operands[0]) > longestTokenID {
						return usageErrorf("that is a token rather than its id; 'device-relay tokens list' shows the ids")
					}
					if err := tokens.Revoke(ctx, operands[0]); err != nil {
						return err
					}
					return a.say("Revoked %s.", operands[0])
				})
			},
		},
	}}
}

// longestTokenID keeps a token that was pasted in place of its id out of a URL.
const longestTokenID = 64

// tokenKeeper is the admin API, or the database itself.
type tokenKeeper interface {
	Create(ctx context.Context, request protocol.TokenRequest) (protocol.TokenInfo, error)
	List(ctx context.Context) ([]protocol.TokenInfo, error)
	Revoke(ctx context.Context, id string) error
}

type remoteTokens struct{ api *adminAPI }

func (r remoteTokens) Create(ctx context.Context, request protocol.TokenRequest) (protocol.TokenInfo, error) {
	return fetchJSON[protocol.TokenInfo](ctx, r.api, http.MethodPost, "/tokens", request)
}

func (r remoteTokens) List(ctx context.Context) ([]protocol.TokenInfo, error) {
	return fetchAll[protocol.TokenInfo](ctx, r.api, "/tokens", nil, 0)
}

func (r remoteTokens) Revoke(ctx context.Context, id string) error {
	_, err := r.api.fetch(ctx, http.MethodDelete, itemPath("/tokens", id), nil)
	return err
}

// tokenFunc is the work of a command on tokens. relayURL is empty if no relay was asked.
type tokenFunc func(ctx context.Context, tokens tokenKeeper, relayURL string, operands []string) error

// withTokens finds the pool's tokens. Only a command that mayStartPool creates a database.
func (a *app) withTokens(flags *flag.FlagSet, mayStartPool bool, run tokenFunc) runFunc {
	target := newRelayFlags(flags)
	readDatabaseURL := secretFlag(flags, "database-url", "the `URL` of the pool's PostgreSQL database, for when no relay runs here")
	return func(ctx context.Context, operands []string) error {
		api, unreachable := target.connect()
		if _, err := target.remoteToken(); err != nil || (*target.url != "" && unreachable != nil) {
			return unreachable
		}
		if *target.url != "" {
			return run(ctx, remoteTokens{api}, api.url, operands)
		}
		databaseURL, err := readDatabaseURL()
		if err != nil {
			return err
		}
		if databaseURL == "" {
			// A running relay knows best where its tokens are: that may be PostgreSQL.
			var status protocol.PoolStatus
			if unreachable == nil {
				status, unreachable = fetchJSON[protocol.PoolStatus](ctx, api, http.MethodGet, "/status", nil)
			}
			if unreachable == nil {
				return run(ctx, remoteTokens{api}, status.URL, operands)
			}
			if _, err := os.Stat(store.SQLitePath(*target.dataDir)); errors.Is(err, os.ErrNotExist) {
				if !mayStartPool || api != nil {
					return unreachable
				}
				a.note("Starting a new pool in %s. If you have one elsewhere, pass --data-dir or --database-url.", *target.dataDir)
			}
		}
		authority, closeStore, err := relay.OpenAuthority(ctx, *target.dataDir, databaseURL)
		if err != nil {
			return err
		}
		defer closeStore()
		return run(ctx, admin.Tokens{Auth: authority, Actor: "local"}, "", operands)
	}
}

func (a *app) createTokenSetup(flags *flag.FlagSet) runFunc {
	var request protocol.TokenRequest
	flags.StringVar(&request.Tenant, "tenant", "", "make a token for the agents of the tenant with this `name`")
	flags.BoolVar(&request.AnyTenant, "any-tenant", false, "make a token whose callers name their own tenant")
	flags.StringVar(&request.Role, "role", "", "make a token with this `role`: host (to join), admin or viewer")
	flags.StringVar(&request.Note, "note", "", "a `text` that says what the token is for")
	ttl := flags.Duration("ttl", 0, "how long the token lasts, a `duration` (default 90 days; an hour for --role host)")
	asJSON := jsonFlag(flags)
	create := a.withTokens(flags, true, func(ctx context.Context, tokens tokenKeeper, relayURL string, _ []string) error {
		token, err := tokens.Create(ctx, request)
		if err != nil {
			return err
		}
		if *asJSON {
			return a.printJSON(token)
		}
		if err := a.say("%s", token.Token); err != nil {
			return err
		}
		a.note("Token %s lasts until %s and is not shown again.", token.ID, token.ExpiresAt.Local().Format(timeLayout))
		a.note("%s", tokenUse(token, cmp.Or(relayURL, "URL")))
		return nil
	})
	return func(ctx context.Context, operands []string) error {
		if request.Tenant == "" && !request.AnyTenant && request.Role == "" {
			return usageErrorf("say whose token it is: --tenant NAME, --any-tenant or --role host|admin|viewer")
		}
		request.TTLMs = wholeMs(*ttl)
		return create(ctx, operands)
	}
}

const timeLayout = "2006-01-02 15:04 MST"

func tokenUse(token protocol.TokenInfo, relayURL string) string {
	switch auth.Role(token.Role) {
	case auth.RoleHost:
		return "On the Mac, run: device-relay hostagent run --relay " + relayURL + " --join-token TOKEN"
	case auth.RoleCaller:
		return "In the sandbox, set AGENT_DEVICE_DAEMON_BASE_URL=" + relayURL + " and AGENT_DEVICE_DAEMON_AUTH_TOKEN=TOKEN"
	default:
		return "Sign in to the dashboard with it, or run: device-relay status --relay " + relayURL + " --token TOKEN"
	}
}

func tokenTable() table[protocol.TokenInfo] {
	return table[protocol.TokenInfo]{
		heading: "ID,ROLE,TENANT,STATE,CREATED,EXPIRES,NOTE",
		empty:   "There are no tokens yet. 'device-relay tokens create --help' shows how to make one.",
		row: func(t protocol.TokenInfo) []string {
			if t.AnyTenant {
				t.Tenant = "(any)"
			}
			return []string{t.ID, t.Role, t.Tenant, t.State, t.CreatedAt.Local().Format(time.DateOnly), t.ExpiresAt.Local().Format(timeLayout), t.Note}
		},
	}
}
