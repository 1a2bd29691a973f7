package auth

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/golang-jwt/jwt/v5"
	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/protocol"
)

// RouteLogin takes a workload's OIDC token as Bearer, and answers with a [Login].
const RouteLogin = "/api/login"

const (
	// issuerLeeway allows for another organisation's clock.
	issuerLeeway     = time.Minute
	maxIDTokenLength = 32 << 10
)

// Login is a job's own token.
type Login struct {
	Token     string    `json:"token"`
	ID        string    `json:"id"`
	Tenant    string    `json:"tenant"`
	ExpiresAt time.Time `json:"expiresAt"`
}

func (a *Authority) serveLogin(w http.ResponseWriter, r *http.Request) {
	matched, claims, refusal := a.identifyWorkload(r, strings.TrimSpace(bearer(r)))
	if refusal != nil {
		protocol.WriteError(w, a.countFailure(r, refusal))
		return
	}
	grant := Grant{Tenant: matched.Tenant, TTL: matched.ttl, Note: describeJob(claims), job: true}
	token, record, err := a.Issue(r.Context(), grant, "oidc:"+matched.Issuer)
	if err != nil {
		protocol.WriteError(w, err)
		return
	}
	w.Header().Set("Cache-Control", "no-store")
	protocol.WriteJSON(w, http.StatusOK, Login{Token: token, ID: record.ID, Tenant: record.Tenant, ExpiresAt: record.ExpiresAt})
}

// identifyWorkload returns the first rule that an OIDC token meets, and its claims.
func (a *Authority) identifyWorkload(r *http.Request, token string) (rule, map[string]gjson.Result, *protocol.Error) {
	rules, refusal := a.rulesFor(token)
	if refusal != nil {
		return rule{}, nil, refusal
	}
	payload, refusal := a.verifyIdentity(r, rules[0].Issuer, token)
	if refusal != nil {
		return rule{}, nil, refusal
	}
	claims := gjson.ParseBytes(payload).Map()
	// The refusal repeats the workload's own claims, and none of the values that the rules want.
	var unmet []string
	for _, candidate := range rules {
		name := candidate.unmet(claims)
		if name == "" {
			return candidate, claims, nil
		}
		unmet = append(unmet, fmt.Sprintf("%s=%.200q", name, claims[name].String()))
	}
	slices.Sort(unmet)
	return rule{}, nil, unauthorized(ReasonIdentityRefused, "No OIDC rule admits this identity; refused for "+strings.Join(slices.Compact(unmet), ", "),
		"Check the audience (`device-relay login --audience`), or ask the pool's admin for a rule in --oidc-rules.")
}

// rulesFor returns the rules of the issuer that token claims. No other URL is ever fetched.
func (a *Authority) rulesFor(token string) ([]rule, *protocol.Error) {
	if a.config.RulesFile == "" {
		return nil, unauthorized(ReasonIdentityRefused, "This relay accepts no OIDC identities", "Its admin can add rules with `device-relay serve --oidc-rules FILE`.")
	}
	rules, err := a.readRules()
	if err != nil {
		a.warnSometimes("cannot read the OIDC rules; refusing logins", "error", err)
		return nil, &protocol.Error{
			Code: protocol.CodeCommandFailed, Reason: ReasonIdentityRefused, Retriable: true,
			Message: "The relay cannot read its OIDC rules", Hint: "Ask the pool's admin to look at the relay's log.",
		}
	}
	var claimed jwt.RegisteredClaims
	if len(token) <= maxIDTokenLength {
		_, _, _ = jwt.NewParser().ParseUnverified(token, &claimed) // a failure leaves no issuer, or fails again when verified
	}
	if claimed.Issuer == "" {
		return nil, unauthorized(ReasonIdentityRefused, "The request has no OIDC token", "Send the workload's ID token, a JWT, as `Authorization: Bearer TOKEN`.")
	}
	if rules = slices.DeleteFunc(rules, func(r rule) bool { return r.Issuer != claimed.Issuer }); len(rules) == 0 {
		return nil, unauthorized(ReasonIdentityRefused, fmt.Sprintf("No OIDC rule names the issuer %.200q", claimed.Issuer), "Ask the pool's admin for a rule in --oidc-rules.")
	}
	return rules, nil
}

// verifyIdentity returns the payload of a token that issuer signed and that is in date.
func (a *Authority) verifyIdentity(r *http.Request, issuer, token string) ([]byte, *protocol.Error) {
	payload, err := a.issuer(issuer).verify(r.Context(), token)
	if errors.Is(err, errIssuerAway) {
		a.warnSometimes("an OIDC issuer is unavailable", "issuer", issuer, "error", err)
		return nil, &protocol.Error{
			Code: protocol.CodeCommandFailed, Reason: ReasonIssuerAway, Retriable: true,
			Message: "The relay cannot fetch the keys of " + issuer, Hint: "Try again shortly. If this lasts, the relay's log has the cause.",
		}
	}
	const hint = "Get a fresh ID token from the issuer, and send it unchanged."
	if err != nil {
		return nil, unauthorized(ReasonIdentityRefused, "The OIDC token is not signed by a current key of "+issuer, hint)
	}
	var registered jwt.RegisteredClaims
	if err = json.Unmarshal(payload, &registered); err == nil {
		err = jwt.NewValidator(jwt.WithIssuer(issuer), jwt.WithExpirationRequired(),
			jwt.WithLeeway(issuerLeeway), jwt.WithTimeFunc(a.config.Now)).Validate(registered)
	}
	if err != nil {
		return nil, unauthorized(ReasonIdentityRefused, "The OIDC token is not valid: "+err.Error(), hint)
	}
	return payload, nil
}

// describeJob is the note by which an admin tells one job's token from another's.
func describeJob(claims map[string]gjson.Result) string {
	note := fmt.Sprintf("%.180s", claims["sub"].String())
	for _, name := range []string{"run_id", "run_attempt", "check_run_id", "job_id"} {
		if value := claimText(claims[name]); value != "" {
			note += fmt.Sprintf(" %s=%.16s", name, value)
		}
	}
	return note
}
