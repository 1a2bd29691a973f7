package cli

import (
	"bytes"
	"cmp"
	"context"
	"flag"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
)

// remoteProfile is agent-device's remote config. Older clients refuse keys that
// they don't know, so it holds only what was asked for.
type remoteProfile struct {
	DaemonBaseURL     string `json:"daemonBaseUrl"`
	DaemonTransport   string `json:"daemonTransport"`
	Tenant            string `json:"tenant"`
	RunID             string `json:"runId"`
	SessionIsolation  string `json:"sessionIsolation"`
	Platform          string `json:"platform"`
	Device            string `json:"device,omitzero"`
	MetroProxyBaseURL string `json:"metroProxyBaseUrl,omitzero"`
}

func (a *app) profileCommand() *command {
	return &command{
		name: "profile", summary: "Write an agent-device.remote.json for this pool.",
		details: "The file holds no token, so it can be checked in. A tenant's own token is enough to write it, and\n" +
			"AGENT_DEVICE_DAEMON_BASE_URL and AGENT_DEVICE_DAEMON_AUTH_TOKEN stand in for --relay and --token.\n" +
			"Given --relay, --tenant and --platform, it needs no token.",
		examples: []string{
			"device-relay profile --platform android",
			"device-relay profile --relay https://relay.example.com --tenant acme --platform ios --metro",
		},
		setup: a.profileSetup,
	}
}

func (a *app) profileSetup(flags *flag.FlagSet) runFunc {
	target := newRelayFlags(flags)
	profile := remoteProfile{DaemonTransport: "http", SessionIsolation: "tenant"}
	flags.StringVar(&profile.Tenant, "tenant", "", "the tenant's `name` (default: the token's)")
	flags.StringVar(&profile.Platform, "platform", "", "the `platform`, ios or android (default: ios, unless the tenant could lease only android)")
	flags.StringVar(&profile.RunID, "run-id", "agent", "the `name` of the run in listings; sandboxes that share it still get a device each")
	flags.StringVar(&profile.Device, "device", "", "the `name` or model of the device to ask for")
	metro := flags.Bool("metro", false, "let the app reach the sandbox's Metro through the relay")
	out := flags.String("out", "agent-device.remote.json", "the `file` to write, or - for stdout")
	force := flags.Bool("force", false, "replace a file that holds something else")
	return func(ctx context.Context, _ []string) error {
		if !slices.Contains([]string{"", leasing.PlatformIOS, leasing.PlatformAndroid}, profile.Platform) {
			return usageErrorf("--platform must be ios or android")
		}
		if !protocol.ValidName(profile.RunID) {
			return usageErrorf("--run-id must be %s", protocol.NameRule)
		}
		if err := profile.complete(ctx, target); err != nil {
			return err
		}
		if *metro {
			profile.MetroProxyBaseURL = profile.DaemonBaseURL
		}
		if *out == "-" {
			return a.printJSON(profile)
		}
		if err := profile.save(*out, *force); err != nil {
			return err
		}
		a.note("Wrote %s for the tenant %s on %s. With its token in AGENT_DEVICE_DAEMON_AUTH_TOKEN, run:", *out, profile.Tenant, profile.Platform)
		a.note("  agent-device connect --remote-config %s", *out)
		return nil
	}
}

// complete fills in what the flags left open.
func (p *remoteProfile) complete(ctx context.Context, target relayFlags) error {
	token, err := target.token()
	if err != nil {
		return err
	}
	// The sandbox's token may be for another pool, so it is not sent unless something is left to ask.
	allGiven := *target.url != "" && p.Tenant != "" && p.Platform != ""
	if *target.url = cmp.Or(*target.url, os.Getenv("AGENT_DEVICE_DAEMON_BASE_URL")); *target.url != "" && !allGiven {
		token = cmp.Or(token, strings.TrimSpace(os.Getenv("AGENT_DEVICE_DAEMON_AUTH_TOKEN")))
	}
	target.token = func() (string, error) { return token, nil }
	if *target.url != "" && token == "" && p.Tenant != "" && p.Platform != "" {
		p.DaemonBaseURL, err = parsePublicURL(*target.url)
		if err != nil {
			return usageErrorf("--relay must be an http or https URL, with no user or query")
		}
	} else if err := p.ask(ctx, target); err != nil {
		return err
	}
	if p.Tenant == "" {
		return usageErrorf("--tenant is missing, and no tenant's token was given to name it")
	}
	return auth.CheckTenant(p.Tenant)
}

func (p *remoteProfile) ask(ctx context.Context, target relayFlags) error {
	api, err := target.connect()
	if err != nil {
		return err
	}
	identity, err := fetchJSON[protocol.Identity](ctx, api, http.MethodGet, "/identity?tenant="+url.QueryEscape(p.Tenant), nil)
	if err != nil {
		return err
	}
	if p.Tenant = cmp.Or(p.Tenant, identity.Tenant); identity.Tenant != "" && p.Tenant != identity.Tenant {
		return usageErrorf("the token is for the tenant %s, not %s", identity.Tenant, p.Tenant)
	}
	if p.Platform == "" {
		p.Platform = leasing.PlatformIOS
		if slices.Equal(identity.Platforms, []string{leasing.PlatformAndroid}) {
			p.Platform = leasing.PlatformAndroid
		}
	}
	if p.DaemonBaseURL = api.url; *target.url == "" {
		status, err := fetchJSON[protocol.PoolStatus](ctx, api, http.MethodGet, "/status", nil)
		p.DaemonBaseURL = status.URL
		return err
	}
	return nil
}

func (p *remoteProfile) save(path string, force bool) error {
	var text bytes.Buffer
	if err := writeJSON(&text, p, jsontext.WithIndent("  ")); err != nil {
		return err
	}
	if old, _ := os.ReadFile(path); len(old) > 0 && !force && !bytes.Equal(old, text.Bytes()) {
		return fmt.Errorf("%s exists and holds something else; pass --force to replace it, or --out for another file", path)
	}
	return os.WriteFile(path, text.Bytes(), 0o644) // it holds no secret, and is meant to be checked in
}
