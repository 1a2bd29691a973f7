package auth

import (
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
)

func TestForwardedHeadersCountOnlyFromTrustedProxies(t *testing.T) {
	t.Parallel()
	a := &Authority{config: Config{TrustedProxies: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}}}
	const forwarded, direct = "https://relay.test", "http://example.com"
	for _, c := range []struct{ from, chain, addr, base string }{
		{"203.0.113.9:1", "198.51.100.1", "203.0.113.9", direct},
		{"192.0.2.1:1", "198.51.100.1", "198.51.100.1", forwarded},
		{"[::ffff:192.0.2.1]:1", "198.51.100.1:443", "198.51.100.1", forwarded},
		{"192.0.2.1:1", "203.0.113.7, 198.51.100.1, 192.0.2.2", "198.51.100.1", forwarded},
		{"192.0.2.1:1", "[2001:db8::1]:443", "2001:db8::1", forwarded},
		{"192.0.2.1:1", "203.0.113.7, unknown", "192.0.2.1", forwarded},
		{"192.0.2.1:1", "", "192.0.2.1", forwarded},
	} {
		r := request("GET /", "", "X-Forwarded-For", c.chain, "X-Forwarded-Proto", "https", "X-Forwarded-Host", "client.test, relay.test")
		r.RemoteAddr = c.from
		if addr, base := a.ClientAddr(r), a.BaseURL(r); addr.String() != c.addr || base != c.base {
			t.Errorf("%+v gives %s and %s", c, addr, base)
		}
	}
}

func TestProfileNeverGuessesPlainHTTP(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	token, _ := issue(t, openIdle(t, s, Config{}), Grant{Tenant: "acme"})
	for _, c := range []struct {
		config Config
		proto  string
		status int
	}{
		{Config{}, "", http.StatusBadRequest},
		{Config{AllowInsecure: true}, "https", http.StatusBadRequest},
		{Config{AllowInsecure: true}, "", http.StatusOK},
		{Config{PublicURL: "https://relay.test"}, "https", http.StatusOK},
	} {
		recorder := httptest.NewRecorder()
		openIdle(t, s, c.config).serveProfile(recorder, request("GET /", token, "X-Forwarded-Proto", c.proto))
		if recorder.Code != c.status {
			t.Errorf("%+v gives %s", c, recorder.Body)
		}
	}
}
