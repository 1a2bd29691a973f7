package auth

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
)

const (
	// defaultJobTTL is the longest that a job runs on GitHub's own runners.
	defaultJobTTL = 6 * time.Hour
	// githubIssuer vouches for every repository in the world, with any audience.
	githubIssuer = "https://token.actions.githubusercontent.com"
)

// rule gives a tenant's token to workloads whose identity meets all its conditions.
type rule struct {
	Issuer   string               `json:"issuer"`
	Audience string               `json:"audience"`
	Claims   map[string]condition `json:"claims"`
	Tenant   string               `json:"tenant"`
	TTL      string               `json:"ttl"`

	ttl time.Duration
}

// condition lists the values that a claim may have. One that ends in * is a prefix.
type condition []string

// UnmarshalJSON takes one value or a list, and ids written as numbers too.
func (c *condition) UnmarshalJSON(data []byte) error {
	for _, value := range gjson.ParseBytes(data).Array() {
		text := claimText(value)
		if prefix := strings.TrimSuffix(text, "*"); prefix == "" || strings.Contains(prefix, "*") {
			return fmt.Errorf("%s is no condition; give a value, or a prefix followed by one *", jsontext.Value(value.Raw))
		}
		*c = append(*c, text)
	}
	return nil
}

// claimText is a string, number or boolean as text, and empty for anything else.
func claimText(value gjson.Result) string {
	switch value.Type {
	case gjson.String:
		return value.Str
	case gjson.Number, gjson.True, gjson.False:
		return value.Raw
	default:
		return ""
	}
}

// metBy reports whether the claim, or any of its elements if it is a list, has an allowed value.
func (c condition) metBy(claim gjson.Result) bool {
	return slices.ContainsFunc(claim.Array(), func(value gjson.Result) bool {
		text := claimText(value)
		return slices.ContainsFunc(c, func(allowed string) bool {
			prefix, isPrefix := strings.CutSuffix(allowed, "*")
			return text == allowed || (isPrefix && strings.HasPrefix(text, prefix))
		})
	})
}

// namesOwner reports whether c cannot be met by a stranger who picks a similar name.
func (c condition) namesOwner() bool {
	return len(c) > 0 && !slices.ContainsFunc(c, func(allowed string) bool {
		return strings.HasSuffix(allowed, "*") && !strings.Contains(allowed, "/")
	})
}

// unmet returns the first claim, by name, that fails the rule, or "".
func (r rule) unmet(claims map[string]gjson.Result) string {
	if !slices.ContainsFunc(claims["aud"].Array(), func(audience gjson.Result) bool { return audience.Str == r.Audience }) {
		return "aud"
	}
	first := ""
	for name, allowed := range r.Claims {
		if !allowed.metBy(claims[name]) && (first == "" || name < first) {
			first = name
		}
	}
	return first
}

func (a *Authority) readRules() ([]rule, error) {
	data, err := os.ReadFile(a.config.RulesFile)
	if err != nil {
		return nil, fmt.Errorf("read --oidc-rules: %w", err)
	}
	rules, err := parseRules(data, a.config.PublicURL)
	if err != nil {
		return nil, fmt.Errorf("--oidc-rules %s: %w", a.config.RulesFile, err)
	}
	return rules, nil
}

func parseRules(data []byte, defaultAudience string) ([]rule, error) {
	var file struct {
		Rules []rule `json:"rules"`
	}
	data = bytes.TrimPrefix(data, []byte("\uFEFF"))
	if err := json.Unmarshal(data, &file, json.RejectUnknownMembers(true)); err != nil {
		return nil, fmt.Errorf(`%w; want {"rules": [{"issuer", "audience", "claims", "tenant", "ttl"}]}`, withLine(data, err))
	}
	for i := range file.Rules {
		r := &file.Rules[i]
		r.Audience = cmp.Or(r.Audience, defaultAudience)
		if err := r.complete(); err != nil {
			return nil, fmt.Errorf("rule %d: %w", i+1, err)
		}
	}
	return file.Rules, nil
}

// withLine says where in data a decoder's error is by its line, instead of its byte offset.
func withLine(data []byte, err error) error {
	var offset int64
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		offset, err = syntax.ByteOffset, syntax.Err
	} else if meaning, ok := errors.AsType[*json.SemanticError](err); ok {
		offset = meaning.ByteOffset
	}
	return fmt.Errorf("line %d: %w", 1+bytes.Count(data[:min(offset, int64(len(data)))], []byte("\n")), err)
}

// complete checks a rule as it was written, and reads its TTL.
func (r *rule) complete() (err error) {
	if r.ttl, err = time.ParseDuration(cmp.Or(r.TTL, defaultJobTTL.String())); err != nil || r.ttl < time.Second || r.ttl > MaxTTL {
		return fmt.Errorf(`"ttl" is %q; give a duration such as "2h"`, r.TTL)
	}
	if !SafeURL(r.Issuer) {
		return fmt.Errorf(`"issuer" is %q; give the https URL that its tokens have as "iss"`, r.Issuer)
	}
	if r.Audience == "" {
		return errors.New(`it has no "audience"; give one, or set --public-url, which is the default`)
	}
	if err := CheckTenant(r.Tenant); err != nil {
		return fmt.Errorf(`"tenant": %w`, err)
	}
	narrowed := false
	for name, allowed := range r.Claims {
		if name == "" || len(allowed) == 0 {
			return fmt.Errorf("the condition on the claim %q is empty; name a claim and give it a value", name)
		}
		narrowed = narrowed || (name != "iss" && name != "aud")
	}
	if !narrowed {
		return errors.New(`it has no claim condition, so it would admit everyone whom the issuer knows; add "claims", such as {"repository_id": "123"}`)
	}
	owners := []string{"repository_id", "repository_owner_id", "repository", "repository_owner", "sub"}
	if r.Issuer == githubIssuer && !slices.ContainsFunc(owners, func(name string) bool { return r.Claims[name].namesOwner() }) {
		return errors.New(`any repository on GitHub could meet its conditions; add one on "repository_id" or "repository_owner_id"`)
	}
	return nil
}

// SafeURL reports whether what is sent to this URL stays private and unchanged:
// it is HTTPS, or HTTP on loopback.
func SafeURL(text string) bool {
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" {
		return false
	}
	addr, _ := netip.ParseAddr(u.Hostname())
	return u.Scheme == "https" || (u.Scheme == "http" && (addr.IsLoopback() || u.Hostname() == "localhost"))
}
