package auth

import (
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/harness"
)

func exchange(t *testing.T, a *Authority, idToken string) (login Login, err error) {
	t.Helper()
	recorder := httptest.NewRecorder()
	a.serveLogin(recorder, request("POST "+RouteLogin, idToken))
	if recorder.Code != http.StatusOK {
		return login, protocol.ReadError(recorder.Result())
	}
	return login, json.Unmarshal(recorder.Body.Bytes(), &login)
}

func TestRulesMapIdentitiesToJobTokens(t *testing.T) {
	t.Parallel()
	issuer, stranger, now := harness.StartIssuer(t), harness.StartIssuer(t), newClock()
	rules := issuer.Rules(t,
		`"claims": {"repository_id": 4242, "ref": ["refs/heads/main", "refs/tags/*"]}, "tenant": "release", "ttl": "1h"`,
		`"audience": "pool", "claims": {"groups": "mobile"}, "tenant": "acme"`)
	a := openIdle(t, newStore(t), Config{RulesFile: rules, PublicURL: "https://relay.test/", Now: now.now})
	release := func(claim string, value any) string {
		claims := harness.Claims{"aud": "https://relay.test", "repository_id": "4242", "ref": "refs/tags/v1", "sub": "repo:acme/app", "run_id": "77"}
		claims[claim] = value
		return issuer.Sign(t, claims)
	}

	first, err := exchange(t, a, release("exp", now.now().Add(-issuerLeeway/2).Unix()))
	harness.Check(t, err)
	second, err := exchange(t, a, release("sub", strings.Repeat("é", 5000)))
	harness.Check(t, err)
	p := admitted(t, a, first.Token)
	if !p.Reaches("release", first.ID) || p.Reaches("release", second.ID) || !p.ExpiresAt.Equal(now.now().Add(time.Hour)) {
		t.Errorf("a job's token gives %+v", p)
	}
	if tokens, err := a.Tokens(t.Context()); err != nil || len(tokens) != 2 || !strings.Contains(tokens[0].Note+tokens[1].Note, "repo:acme/app run_id=77") {
		t.Errorf("the tokens are %+v, %v", tokens, err)
	}
	byGroup := issuer.Sign(t, harness.Claims{"aud": []string{"x", "pool"}, "groups": []string{"web", "mobile"}})
	if login, err := exchange(t, a, byGroup); err != nil || login.Tenant != "acme" {
		t.Errorf("the second rule gives %+v, %v", login, err)
	}

	for idToken, want := range map[string]string{
		release("repository_id", "42420"):                   `repository_id="42420"`,
		release("repository_id", nil):                       `repository_id=""`,
		release("ref", "refs/heads/main2"):                  `ref="refs/heads/main2"`,
		release("aud", "https://other.test"):                `aud="https://other.test"`,
		release("exp", time.Now().Add(-time.Hour).Unix()):   "expired",
		release("exp", nil):                                 "exp claim is required",
		release("nbf", time.Now().Add(time.Hour).Unix()):    "not valid yet",
		stranger.Sign(t, nil):                               "No OIDC rule names the issuer",
		stranger.Sign(t, harness.Claims{"iss": issuer.URL}): "not signed by a current key",
		"not a JWT": "no OIDC token",
	} {
		_, err := exchange(t, a, idToken)
		if message := wantReason(t, err, ReasonIdentityRefused).Message; !strings.Contains(message, want) || strings.Contains(message, "refs/tags/*") {
			t.Errorf("the refusal is %q, want %q", message, want)
		}
	}
	if stranger.KeyFetches.Load() != 0 {
		t.Error("an issuer that no rule names was called")
	}

	// An edit holds at once, and a broken one admits nobody.
	for _, text := range []string{`{"rules": []}`, `{"rules": [`} {
		harness.Check(t, os.WriteFile(rules, []byte(text), 0o600))
		_, err = exchange(t, a, byGroup)
		wantReason(t, err, ReasonIdentityRefused)
	}
}

func TestIssuersKeyRotationAndOutage(t *testing.T) {
	t.Parallel()
	issuer, now := harness.StartIssuer(t), newClock()
	claims := harness.Claims{"aud": "pool", "sub": "job", "exp": time.Now().Add(10 * day).Unix()}
	issuer.Down.Store(true)
	a := openIdle(t, newStore(t), Config{Now: now.now, RulesFile: issuer.Rules(t, `"audience": "pool", "claims": {"sub": "job"}, "tenant": "acme"`)})
	expect := func(idToken, reason string) {
		t.Helper()
		if _, err := exchange(t, a, idToken); reason == "" {
			harness.Check(t, err)
		} else if wantReason(t, err, reason).Retriable != (reason == ReasonIssuerAway) {
			t.Errorf("%+v has the wrong retriable", err)
		}
	}

	first := issuer.Sign(t, claims)
	expect(first, ReasonIssuerAway)
	issuer.Down.Store(false)
	expect(first, "")
	expect(first, "")
	if n := issuer.KeyFetches.Load(); n != 1 {
		t.Errorf("two logins fetched the keys %d times", n)
	}

	issuer.Rotate(t)
	second := issuer.Sign(t, claims)
	expect(second, "")

	// A withdrawn key stops passing even though no token has shown its successor.
	issuer.Rotate(t)
	now.advance(keysFresh)
	expect(second, ReasonIdentityRefused)

	issuer.Down.Store(true)
	third := issuer.Sign(t, claims)
	now.advance(keysStale - time.Minute)
	expect(third, "")
	now.advance(time.Minute)
	expect(third, ReasonIssuerAway)
}

func TestLooseOrBrokenRulesAreRefused(t *testing.T) {
	t.Parallel()
	const (
		plain  = `"issuer": "https://id.test", "audience": "pool", "tenant": "acme"`
		github = `"issuer": "` + githubIssuer + `", "audience": "pool", "tenant": "acme"`
	)
	for members, want := range map[string]string{
		plain:                                   "no claim condition",
		plain + `, "claims": {}`:                "no claim condition",
		plain + `, "claims": {"aud": "pool"}`:   "no claim condition",
		plain + `, "claims": {"sub": "*"}`:      "is no condition",
		plain + `, "claims": {"sub": ""}`:       "is no condition",
		plain + `, "claims": {"sub": "a*b"}`:    "is no condition",
		plain + `, "claims": {"sub": {"a": 1}}`: "is no condition",
		plain + `, "claims": {"sub": []}`:       "is empty",
		plain + `, "claims": {"sub": null}`:     "is empty",
		plain + `, "claim": {"sub": "job"}`:     `"claim"`,
		plain + `, "ttl": "soon"`:               `"ttl"`,

		github + `, "claims": {"ref": "refs/heads/main"}`:         "any repository",
		github + `, "claims": {"repository_owner": "acme*"}`:      "any repository",
		github + `, "claims": {"sub": "repo:*"}`:                  "any repository",
		github + `, "claims": {"repository": "acme/*"}`:           "",
		github + `, "claims": {"repository_owner_id": [1, "22"]}`: "",

		`"issuer": "http://id.test", "audience": "pool"`:                     `"issuer"`,
		`"issuer": "https://id.test"`:                                        `"audience"`,
		`"issuer": "https://id.test", "audience": "pool", "tenant": "proxy"`: `"tenant"`,
	} {
		_, err := parseRules([]byte("\uFEFF{\"rules\": [{"+members+"}]}\r\n"), "")
		if (err == nil) != (want == "") || (err != nil && !strings.Contains(err.Error(), want)) {
			t.Errorf("%s gives %v, want %q", members, err, want)
		}
	}
}

func TestAMistakeInTheRulesHasALine(t *testing.T) {
	for mistake, want := range map[string]string{
		`"tenant" "acme"`:        "invalid character",
		`"issuer": "again"`:      "duplicate",
		`"tenant": 5`:            "tenant",
		`"claim": {}`:            `"claim"`,
		`"claims": {"sub": "*"}`: "is no condition",
	} {
		_, err := parseRules([]byte("\uFEFF{\"rules\": [{\r\n\"issuer\": \"https://id.test\",\r\n"+mistake+"\r\n}]}\r\n"), "")
		if err == nil || !strings.HasPrefix(err.Error(), "line 3: ") || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "offset") {
			t.Errorf("%s gives %v, want line 3 and %q", mistake, err, want)
		}
	}
}

// No rule that parses admits an identity that has nothing but the audience.
func FuzzRules(f *testing.F) {
	f.Add(`{"rules": [{"issuer": "https://id.test", "claims": {"sub": ["a*", 1], "aud": "pool"}, "tenant": "acme", "ttl": "1h"}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		rules, _ := parseRules([]byte(text), "pool")
		for _, r := range rules {
			if r.unmet(gjson.Parse(`{"aud": `+string(quote(r.Audience))+`, "iss": `+string(quote(r.Issuer))+`}`).Map()) == "" {
				t.Errorf("%+v admits everyone", r)
			}
		}
	})
}
