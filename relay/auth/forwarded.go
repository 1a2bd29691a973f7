package auth

import (
	"cmp"
	"net/http"
	"net/netip"
	"slices"
	"strings"
)

// ClientAddr is the address that r came from: the last in X-Forwarded-For that
// is no trusted proxy, since anything before that is the client's own word.
func (a *Authority) ClientAddr(r *http.Request) netip.Addr {
	addr := parseAddr(r.RemoteAddr)
	if !a.trusts(addr) {
		return addr
	}
	for _, hop := range slices.Backward(strings.Split(strings.Join(r.Header.Values("X-Forwarded-For"), ","), ",")) {
		next := parseAddr(strings.TrimSpace(hop))
		if !next.IsValid() {
			break
		}
		if addr = next; !a.trusts(addr) {
			break
		}
	}
	return addr
}

// BaseURL is the URL at which r's sender reaches the relay, with no trailing slash.
func (a *Authority) BaseURL(r *http.Request) string {
	if a.config.PublicURL != "" {
		return a.config.PublicURL
	}
	scheme, host := "http", r.Host
	if r.TLS != nil {
		scheme = "https"
	}
	if a.trusts(parseAddr(r.RemoteAddr)) {
		if proto := strings.ToLower(lastValue(r.Header, "X-Forwarded-Proto")); proto == "http" || proto == "https" {
			scheme = proto
		}
		host = cmp.Or(lastValue(r.Header, "X-Forwarded-Host"), host)
	}
	return scheme + "://" + host
}

// URLForSecrets is [Authority.BaseURL] for an address to which a client will send
// a credential. It fails if r may have come through a TLS proxy that nobody named.
func (a *Authority) URLForSecrets(r *http.Request) (string, error) {
	base := a.BaseURL(r)
	stated := r.Header.Get("X-Forwarded-Proto")
	if a.config.PublicURL != "" || strings.HasPrefix(base, "https:") || stated == "http" || (stated == "" && SafeURL(base)) {
		return base, nil
	}
	return "", invalid("The relay cannot tell at which URL callers reach it, and will not guess a plain http one",
		"Ask the pool's admin to start it with --public-url, or with --trusted-proxy for the proxy in front.")
}

// lastValue is what the nearest proxy added to a list.
func lastValue(header http.Header, name string) string {
	list := strings.Join(header.Values(name), ",")
	return strings.TrimSpace(list[strings.LastIndexByte(list, ',')+1:])
}

func (a *Authority) trusts(addr netip.Addr) bool {
	return slices.ContainsFunc(a.config.TrustedProxies, func(proxy netip.Prefix) bool { return proxy.Contains(addr) })
}

// parseAddr reads an address with or without a port. Anything else gives the zero Addr.
func parseAddr(text string) netip.Addr {
	withPort, err := netip.ParseAddrPort(text)
	addr := withPort.Addr()
	if err != nil {
		addr, _ = netip.ParseAddr(text)
	}
	return addr.Unmap().WithZone("")
}
