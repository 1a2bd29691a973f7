package cli

import (
	"cmp"
	"flag"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"unicode"

	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/certs"
)

// identityFlags declares the flags of serve that concern tokens and TLS.
func identityFlags(flags *flag.FlagSet) func() (auth.Config, certs.Config, error) {
	var identity auth.Config
	var tls certs.Config
	var proxies wordsFlag
	flags.StringVar(&identity.PublicURL, "public-url", "", "the `URL` at which callers and hosts reach the relay, with any base path")
	flags.Var(&proxies, "trusted-proxy", "an `address` or CIDR range of a proxy whose X-Forwarded headers count; repeatable")
	flags.StringVar(&identity.RulesFile, "oidc-rules", "", "a JSON `file` of rules that give CI jobs a tenant's token for their OIDC identity")
	flags.StringVar(&identity.Hook, "auth-hook", "", "the `path or URL` of agent-device's auth hook; AGENT_DEVICE_HTTP_AUTH_HOOK by default")
	flags.StringVar(&identity.HookExport, "auth-hook-export", "", "the `name` of the hook's function; AGENT_DEVICE_HTTP_AUTH_EXPORT or \"default\" by default")
	flags.StringVar(&tls.CertFile, "tls-cert", "", "a PEM `file` with the certificate chain; reloaded when it changes")
	flags.StringVar(&tls.KeyFile, "tls-key", "", "a PEM `file` with the certificate's key")
	flags.Var((*wordsFlag)(&tls.ACMEDomains), "acme-domain", "get a certificate for this DNS `name` by ACME, accepting the authority's terms; repeatable")
	flags.StringVar(&tls.ACMEDirectory, "acme-directory", "", "the directory `URL` of an ACME authority other than Let's Encrypt")
	flags.StringVar(&tls.ACMEEmail, "acme-email", "", "a contact `address` for the ACME account")
	flags.BoolVar(&tls.AllowInsecure, "allow-insecure", false, "allow plain HTTP beyond loopback, as behind a proxy that does the TLS")

	return func() (_ auth.Config, _ certs.Config, err error) {
		identity.Hook = cmp.Or(identity.Hook, os.Getenv("AGENT_DEVICE_HTTP_AUTH_HOOK"))
		identity.HookExport = cmp.Or(identity.HookExport, os.Getenv("AGENT_DEVICE_HTTP_AUTH_EXPORT"))
		identity.AllowInsecure = tls.AllowInsecure
		if identity.PublicURL, err = parsePublicURL(identity.PublicURL); err != nil {
			return identity, tls, err
		}
		identity.TrustedProxies, err = parseProxies(proxies)
		return identity, tls, err
	}
}

func parsePublicURL(text string) (string, error) {
	if text == "" {
		return "", nil
	}
	u, err := url.Parse(text)
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "" || u.User != nil || strings.ContainsAny(text, "?#") {
		return "", usageErrorf("--public-url must look like https://relay.example.com or https://example.com/devices")
	}
	return strings.TrimRight(u.String(), "/"), nil
}

func parseProxies(words []string) ([]netip.Prefix, error) {
	var proxies []netip.Prefix
	for _, word := range words {
		proxy, err := netip.ParsePrefix(word)
		if addr, notAddr := netip.ParseAddr(word); notAddr == nil {
			proxy, err = addr.Unmap().Prefix(addr.Unmap().BitLen())
		}
		if err != nil {
			return nil, usageErrorf("--trusted-proxy %q is neither an IP address nor a range such as 10.0.0.0/8", word)
		}
		proxies = append(proxies, proxy)
	}
	return proxies, nil
}

// wordsFlag collects values that are repeated, or joined by commas or spaces.
type wordsFlag []string

func (w *wordsFlag) String() string { return strings.Join(*w, ",") }

func (w *wordsFlag) Set(text string) error {
	*w = append(*w, strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })...)
	return nil
}
