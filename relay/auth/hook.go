package auth

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/protocol"
)

const (
	hookTimeout = 5 * time.Second
	maxVerdict  = 64 << 10
)

// hook is agent-device's auth hook: a module or a webhook.
type hook interface {
	// ask takes the hook's input and returns its result, both as JSON. No result is empty.
	ask(ctx context.Context, input []byte) ([]byte, error)
}

func newHook(config Config, client *http.Client) (hook, error) {
	switch {
	case config.Hook == "":
		return nil, nil // having no hook is no error
	case !strings.HasPrefix(config.Hook, "http://") && !strings.HasPrefix(config.Hook, "https://"):
		return &moduleHook{path: config.Hook, export: cmp.Or(config.HookExport, "default"), logger: config.Logger}, nil
	case SafeURL(config.Hook) || config.AllowInsecure:
		return webhook{url: config.Hook, client: client}, nil
	}
	return nil, errors.New("the auth hook is sent callers' tokens, so its URL must be https or on loopback; or pass --allow-insecure")
}

// consultHook has the last word on a request whose token is good.
func (a *Authority) consultHook(r *http.Request, rpc *RPC, token string, p Principal) (Principal, error) {
	input, err := hookInput(r, rpc, token)
	if err != nil {
		return Principal{}, invalid("The request is not valid JSON", "Send one JSON-RPC object, with no key repeated.")
	}
	ctx, cancel := context.WithTimeout(r.Context(), hookTimeout)
	defer cancel()
	verdict, err := a.hook.ask(ctx, input)
	if err == nil {
		p, err = applyVerdict(p, verdict)
	}
	if _, refused := errors.AsType[*protocol.Error](err); refused || err == nil {
		return p, err
	}
	if r.Context().Err() == nil {
		a.warnSometimes("the auth hook failed; refusing the request", "error", err)
	}
	failed := unauthorized(ReasonHookFailed, "The relay's auth hook gave no verdict, so the request is refused",
		"Try again. If this lasts, ask the pool's admin to look at the relay's log.")
	failed.Retriable = true
	return Principal{}, failed
}

// applyVerdict admits only on a clear yes. A no is a *protocol.Error; any other error is the hook's fault.
func applyVerdict(p Principal, text []byte) (Principal, error) {
	if len(text) > 0 && !gjson.ValidBytes(text) {
		return Principal{}, errors.New("its result is not JSON")
	}
	verdict := gjson.ParseBytes(text)
	ok, named := verdict.Get("ok"), verdict.Get("tenantId")
	if verdict.IsBool() {
		ok = verdict
	}
	tenant := strings.TrimSpace(named.Str)
	const askAdmin = "Ask the pool's admin what its auth hook requires."
	switch {
	case ok.Exists() && !ok.IsBool():
		return Principal{}, errors.New(`its "ok" is no boolean`)
	case ok.Exists() && !ok.Bool():
		refusal := unauthorized(ReasonHookRefused,
			fmt.Sprintf("%.500s", cmp.Or(verdict.Get("message").Str, "Request rejected by auth hook")),
			fmt.Sprintf("%.500s", cmp.Or(verdict.Get("details.hint").Str, askAdmin)))
		refusal.Status = http.StatusUnauthorized
		refusal.Code = protocol.Code(fmt.Sprintf("%.64s", cmp.Or(verdict.Get("code").Str, string(refusal.Code))))
		return Principal{}, refusal
	case named.Type != gjson.Null && named.Raw != `""` && CheckTenant(tenant) != nil:
		return Principal{}, fmt.Errorf("its tenantId %.130s is not a tenant's name", named.Raw)
	case tenant == "" && (p.AnyTenant || !ok.Exists()):
		// The daemon refuses these too, and a hook may count on it.
		return Principal{}, unauthorized(ReasonHookRefused, "Request tenant is not attested by the auth hook", askAdmin)
	case p.AnyTenant:
		p.Tenant, p.AnyTenant, p.Attested = tenant, false, true
	case tenant != "" && tenant != p.Tenant:
		return Principal{}, unauthorized(ReasonTenantMismatch, fmt.Sprintf("The auth hook names a tenant other than the token's, %q", p.Tenant),
			"Use a token made with --any-tenant, whose tenant the hook may name.")
	}
	return p, nil
}

type webhook struct {
	url    string
	client *http.Client
}

func (h webhook) ask(ctx context.Context, input []byte) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, h.url, bytes.NewReader(input))
	if err != nil {
		return nil, withoutURL(err)
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header["Idempotency-Key"] = nil // sends nothing, and lets net/http retry on a connection that closed while idle
	response, err := h.client.Do(request)
	if err != nil {
		return nil, withoutURL(err)
	}
	defer response.Body.Close()
	verdict, err := io.ReadAll(http.MaxBytesReader(nil, response.Body, maxVerdict))
	switch response.StatusCode {
	case http.StatusOK:
		return verdict, err
	case http.StatusUnauthorized, http.StatusForbidden:
		if gjson.GetBytes(verdict, "ok").Type != gjson.False {
			return []byte("false"), nil
		}
		return verdict, err
	}
	return nil, fmt.Errorf("it answered %s", response.Status)
}

// withoutURL keeps a webhook's URL, which may hold a secret, out of the log.
func withoutURL(err error) error {
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		return withURL.Err
	}
	return err
}
