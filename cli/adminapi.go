package cli

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/hostagent"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay"
)

// adminTimeout bounds a request that is not a stream.
const adminTimeout = time.Minute

// relayFlags say how an admin command reaches the pool.
type relayFlags struct {
	dataDir, url, caFile *string
	allowInsecure        *bool
	token                func() (string, error)
}

func newRelayFlags(flags *flag.FlagSet) relayFlags {
	return relayFlags{
		dataDir:       flags.String("data-dir", defaultDir("relay"), "the data `directory` of a relay on this machine"),
		url:           flags.String("relay", "", "the relay's `URL`; on its own machine --data-dir is enough"),
		token:         secretFlag(flags, "token", "the `token` to show to --relay"),
		caFile:        flags.String("ca-file", "", "a PEM `file` of the authorities that vouch for --relay"),
		allowInsecure: flags.Bool("allow-insecure", false, "allow plain http to a relay on another machine"),
	}
}

// remoteToken returns the token for --relay, or nothing on the relay's own machine.
func (f relayFlags) remoteToken() (string, error) {
	token, err := f.token()
	switch {
	case err != nil:
		return "", err
	case *f.url == "" && token != "":
		// Going on would act with the machine's full rights, whatever the token's are.
		return "", usageErrorf("--token needs --relay; on the relay's own machine leave both out")
	case *f.url != "" && token == "":
		return "", &protocol.Error{
			Code: protocol.CodeUnauthorized, Message: "--relay needs a token",
			Hint: "Pass --token, --token-file or DEVICE_RELAY_TOKEN. On the relay's machine, 'device-relay tokens create --role admin' makes one.",
		}
	case strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }):
		return "", usageErrorf("the token holds a space or a character that no token has; copy it again")
	}
	return token, nil
}

func (f relayFlags) connect() (*adminAPI, error) {
	token, err := f.remoteToken()
	address := *f.url
	if err == nil && address == "" {
		address, token, err = relay.LocalAdmin(*f.dataDir)
	}
	if err != nil {
		return nil, err
	}
	client, err := hostagent.RelayClient(hostagent.Config{RelayURL: address, CAFile: *f.caFile, AllowInsecure: *f.allowInsecure})
	return &adminAPI{url: strings.TrimRight(address, "/"), token: token, client: client, target: f}, err
}

// adminAPI calls a relay's admin API.
type adminAPI struct {
	url, token string
	client     *http.Client
	target     relayFlags
}

// open returns the body of a successful response, which the caller closes.
func (api *adminAPI) open(ctx context.Context, method, path string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, api.url+protocol.RouteAdmin+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+api.token)
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	response, err := api.client.Do(request)
	if err != nil {
		return nil, api.unreachable(ctx, err)
	}
	if response.StatusCode >= http.StatusMultipleChoices {
		defer response.Body.Close()
		refusal := protocol.ReadError(response)
		if id := response.Header.Get(protocol.HeaderRequestID); id != "" && response.StatusCode >= http.StatusInternalServerError {
			refusal.Message += " (request " + id + ")"
		}
		return nil, refusal
	}
	return response.Body, nil
}

func (api *adminAPI) unreachable(ctx context.Context, err error) error {
	if ctx.Err() != nil && !errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
		return errors.New("interrupted")
	}
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	unreachable := &protocol.Error{
		Code: protocol.CodeCommandFailed, Retriable: true, Message: fmt.Sprintf("cannot reach the relay at %s: %v", api.url, err),
		Hint: "Check that it runs and that --relay is its URL. A private certificate authority needs --ca-file.",
	}
	if *api.target.url == "" {
		unreachable.Message = fmt.Sprintf("the relay of %s does not answer: %v", *api.target.dataDir, err)
		unreachable.Hint = "Start it with 'device-relay serve', or name another with --data-dir, or with --relay and --token."
	}
	return unreachable
}

// fetch makes one request, with a JSON body unless that is nil, and returns the answer whole.
func (api *adminAPI) fetch(ctx context.Context, method, path string, body any) (answer []byte, err error) {
	var encoded []byte
	if body != nil {
		if encoded, err = json.Marshal(body); err != nil {
			return nil, usageErrorf("an argument is not valid UTF-8")
		}
	}
	ctx, cancel := context.WithTimeout(ctx, adminTimeout)
	defer cancel()
	reply, err := api.open(ctx, method, path, encoded)
	if err != nil {
		return nil, err
	}
	defer reply.Close()
	if answer, err = io.ReadAll(reply); err != nil {
		return nil, api.unreachable(ctx, err)
	}
	return answer, nil
}

// fetchJSON is [adminAPI.fetch] for an answer in JSON.
func fetchJSON[T any](ctx context.Context, api *adminAPI, method, path string, body any) (reply T, err error) {
	answer, err := api.fetch(ctx, method, path, body)
	if err == nil && json.Unmarshal(answer, &reply) != nil {
		err = fmt.Errorf("%s does not answer as a relay does; check --relay", api.url)
	}
	return reply, err
}

// fetchAll reads a listing to its end, or until it has most items if that is not zero.
func fetchAll[T any](ctx context.Context, api *adminAPI, path string, filters url.Values, most int) (items []T, err error) {
	query := url.Values{}
	maps.Copy(query, filters)
	for {
		limit := protocol.MaxPageSize
		if most > 0 {
			limit = min(limit, most-len(items))
		}
		query.Set("limit", strconv.Itoa(limit))
		page, err := fetchJSON[protocol.Page[T]](ctx, api, http.MethodGet, path+"?"+query.Encode(), nil)
		if err != nil {
			return nil, err
		}
		if items = append(items, page.Items...); page.Next == "" || len(items) == most {
			return items, nil
		}
		query.Set("cursor", page.Next)
	}
}

// itemPath escapes dots too, so that a name such as ".." stays a name.
func itemPath(collection, name string) string {
	return collection + "/" + strings.ReplaceAll(url.PathEscape(name), ".", "%2E")
}

// await pauses a command that waits on the relay, after an attempt that ended in
// err. It returns nil if another attempt is worth it. A relay that has restarted
// has a new local address, so that is looked up again.
func (api *adminAPI) await(ctx context.Context, err error) error {
	if err != nil && !protocol.AsError(err).Retriable {
		return err
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(500 * time.Millisecond):
	}
	if err != nil {
		if again, err := api.target.connect(); err == nil {
			api.url, api.token = again.url, again.token
		}
	}
	return nil
}
