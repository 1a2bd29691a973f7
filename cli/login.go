package cli

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/hostagent"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
)

const (
	loginTimeout  = 30 * time.Second
	maxLoginReply = 64 << 10
)

func (a *app) loginCommand() *command {
	return &command{
		name: "login", summary: "Exchange a CI job's OIDC identity for a token of that job.",
		details: "It prints the token alone. In GitHub Actions it asks the runner for the identity, which takes the permission 'id-token: write'; " +
			"elsewhere give it any issuer's ID token. The relay needs a rule for the job in --oidc-rules.",
		examples: []string{
			"device-relay login --relay https://relay.example.com --github-env",
			"AGENT_DEVICE_DAEMON_AUTH_TOKEN=$(device-relay login --relay https://relay.example.com --id-token-file /var/run/secrets/tokens/relay)",
		},
		setup: func(flags *flag.FlagSet) runFunc {
			var target hostagent.Config
			flags.StringVar(&target.RelayURL, "relay", "", "the relay's http(s) `URL`")
			flags.StringVar(&target.CAFile, "ca-file", "", "a PEM `file` with the authority of the relay's certificate")
			flags.BoolVar(&target.AllowInsecure, "allow-insecure", false, "allow plain http to a relay on another machine")
			idToken := secretFlag(flags, "id-token", "an OIDC ID `token`, outside GitHub Actions")
			audience := flags.String("audience", "", "the `audience` to ask GitHub for; the relay's URL by default")
			toGitHub := flags.Bool("github-env", false, "set agent-device's URL and token for the job's later steps, instead of printing the token")
			return func(ctx context.Context, _ []string) error {
				if *toGitHub && os.Getenv("GITHUB_ENV") == "" {
					return usageErrorf("--github-env works only in GitHub Actions, which sets GITHUB_ENV")
				}
				target.RelayURL = strings.TrimRight(target.RelayURL, "/")
				granted, err := login(ctx, target, idToken, cmp.Or(*audience, target.RelayURL))
				if err != nil {
					return err
				}
				fmt.Fprintf(a.stderr, "Signed in as the tenant %s until %s.\n", printable(granted.Tenant), granted.ExpiresAt.Format(time.RFC3339))
				if *toGitHub {
					return a.exportToGitHub(target.RelayURL, granted.Token)
				}
				_, err = fmt.Fprintln(a.stdout, granted.Token)
				return err
			}
		},
	}
}

func login(ctx context.Context, target hostagent.Config, givenIdentity func() (string, error), audience string) (granted auth.Login, err error) {
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	client, err := hostagent.RelayClient(target)
	if err != nil {
		return granted, err
	}
	identity, err := givenIdentity()
	if err == nil && identity == "" {
		identity, err = githubIdentity(ctx, audience)
	}
	if err != nil {
		return granted, err
	}
	if !isTokenText(identity) {
		return granted, usageErrorf("the ID token must be one JWT, with nothing around it")
	}
	if err := askWithToken(ctx, client, http.MethodPost, target.RelayURL+auth.RouteLogin, identity, &granted); err != nil {
		return granted, fmt.Errorf("sign in at %s: %w", target.RelayURL, err)
	}
	if !isTokenText(granted.Token) {
		return granted, fmt.Errorf("%s answered with no token; check that it is the relay's URL", target.RelayURL)
	}
	return granted, nil
}

// isTokenText reports whether text is fit for a header and for a line of a file.
func isTokenText(text string) bool {
	return text != "" && !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' })
}

// githubIdentity asks the Actions runner for this job's ID token.
func githubIdentity(ctx context.Context, audience string) (string, error) {
	endpoint, err := url.Parse(os.Getenv("ACTIONS_ID_TOKEN_REQUEST_URL"))
	if err != nil || endpoint.Host == "" {
		return "", usageErrorf("there is no identity to exchange: in GitHub Actions give the job 'permissions: id-token: write'; " +
			"elsewhere pass --id-token-file or set DEVICE_RELAY_ID_TOKEN")
	}
	query := endpoint.Query()
	query.Set("audience", audience)
	endpoint.RawQuery = query.Encode()
	var reply struct {
		Value string `json:"value"`
	}
	err = askWithToken(ctx, http.DefaultClient, http.MethodGet, endpoint.String(), os.Getenv("ACTIONS_ID_TOKEN_REQUEST_TOKEN"), &reply)
	if failure, ok := errors.AsType[*protocol.Error](err); ok {
		failure.Hint = "Check that the job has 'permissions: id-token: write', and run it again."
	}
	if err != nil {
		return "", fmt.Errorf("get an ID token from GitHub: %w", err)
	}
	return reply.Value, nil
}

func askWithToken(ctx context.Context, client *http.Client, method, address, token string, reply any) error {
	request, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+token)
	response, err := client.Do(request)
	if err != nil {
		return &protocol.Error{
			Code: protocol.CodeCommandFailed, Retriable: true, Message: errors.Unwrap(err).Error(),
			Hint: "Check that --relay is the relay's URL and that it runs. A private certificate authority needs --ca-file.",
		}
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return protocol.ReadError(response)
	}
	return json.UnmarshalRead(http.MaxBytesReader(nil, response.Body, maxLoginReply), reply)
}

func (a *app) exportToGitHub(relayURL, token string) error {
	// The runner takes this line out of the log, and hides the token in all later ones.
	fmt.Fprintln(a.stdout, "::add-mask::"+token)
	file, err := os.OpenFile(os.Getenv("GITHUB_ENV"), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return fmt.Errorf("write to GITHUB_ENV: %w", err)
	}
	_, err = fmt.Fprintf(file, "AGENT_DEVICE_DAEMON_BASE_URL=%s\nAGENT_DEVICE_DAEMON_AUTH_TOKEN=%s\n", relayURL, token)
	return errors.Join(err, file.Close())
}
