package auth

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/device-relay/device-relay/protocol"
)

// agent-device's headers, in canonical form so that looking them up allocates nothing.
const (
	headerToken  = "X-Agent-Device-Token" // a header's name
	headerTenant = "X-Agent-Device-Tenant"
)

// RPC is what a request to /rpc adds to its headers.
type RPC struct {
	// Token is params.token.
	Token string
	// Body is the whole request as it was sent, for the auth hook.
	Body []byte
}

// Caller admits a request to one of agent-device's routes; rpc is nil off /rpc.
//
// The token is looked for in the daemon's order, so an auth hook that keeps a
// credential of its own in the Authorization header works here as it does there.
func (a *Authority) Caller(r *http.Request, rpc *RPC) (Principal, error) {
	token := headersToken(r)
	if rpc != nil {
		token = cmp.Or(rpc.Token, token)
	}
	p, refusal := a.identify(r, token)
	if refusal != nil {
		return Principal{}, refusal
	}
	if p.Role != RoleCaller {
		return Principal{}, wrongRole(p.Role, RoleCaller)
	}
	var err error
	if a.hook != nil {
		if p, err = a.consultHook(r, rpc, token, p); err != nil {
			return Principal{}, err
		}
	}
	for _, claimed := range r.Header[headerTenant] {
		if p.Tenant, err = p.TenantFor(claimed); err != nil {
			return Principal{}, err
		}
	}
	return p, nil
}

func headersToken(r *http.Request) string { return cmp.Or(r.Header.Get(headerToken), bearer(r)) }

// Recognize tells whose live token is in r's headers, so that a body can be
// counted before it is read. It admits nobody, and counts no failure.
func (a *Authority) Recognize(r *http.Request) (Principal, bool) {
	known, err := a.parse(strings.TrimSpace(headersToken(r)))
	if err != nil || known.Role != RoleCaller || a.Revoked(known.TokenID) || !a.config.Now().Before(known.ExpiresAt) {
		return Principal{}, false
	}
	return known.Principal, true
}

// connectionProfile is the remote config that `agent-device connect` saves.
type connectionProfile struct {
	DaemonBaseURL    string `json:"daemonBaseUrl"`
	DaemonTransport  string `json:"daemonTransport"`
	Tenant           string `json:"tenant,omitzero"`
	SessionIsolation string `json:"sessionIsolation"`
}

func (a *Authority) serveProfile(w http.ResponseWriter, r *http.Request) {
	p, err := a.Caller(r, nil)
	var base string
	if err == nil {
		base, err = a.URLForSecrets(r)
	}
	if err != nil {
		protocol.WriteError(w, err)
		return
	}
	var reply struct {
		Connection struct {
			Profile connectionProfile `json:"remoteConfigProfile"`
		} `json:"connection"`
	}
	reply.Connection.Profile = connectionProfile{DaemonBaseURL: base, DaemonTransport: "http", Tenant: p.Tenant, SessionIsolation: "tenant"}
	w.Header().Set("Cache-Control", "no-store")
	protocol.WriteJSON(w, http.StatusOK, reply)
}
