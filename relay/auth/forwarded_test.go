package auth

import (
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

func TestNoSecretIsLedFromTLSToPlainHTTP(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		config      Config
		base, proto string
		want        string
	}{
		{Config{}, "https://relay.test", "", "https://relay.test"},
		{Config{}, "http://127.0.0.1:4310", "", "http://127.0.0.1:4310"},
		{Config{}, "http://localhost:4310", "", "http://localhost:4310"},
		{Config{}, "http://relay.test", "http", "http://relay.test"},
		{Config{PublicURL: "https://pool.test"}, "http://relay.test", "https", "https://pool.test"},
		{Config{}, "http://relay.test", "", ""},
		{Config{AllowInsecure: true}, "http://relay.test", "", ""},
		{Config{}, "http://relay.test", "https", ""},
		{Config{}, "http://relay.test", "https, http", ""},
		{Config{}, "http://127.0.0.1:4310", "https", ""},
	} {
		got, err := (&Authority{config: c.config}).URLForSecrets(request("GET "+c.base+"/", "", "X-Forwarded-Proto", c.proto))
		if got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("%+v gives %q, %v", c, got, err)
		}
	}
}
