package certs

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/acme"
	"golang.org/x/crypto/acme/autocert"
	"golang.org/x/net/idna"
	"golang.org/x/time/rate"

	"github.com/device-relay/device-relay/relay/store"
)

// fromACME gets a certificate at the first handshake and renews it in time. The
// challenge is TLS-ALPN-01, so the listening port is the only one needed.
func fromACME(config Config) (TLS, error) {
	var domains []string
	for _, name := range config.ACMEDomains {
		domain, err := idna.Lookup.ToASCII(strings.TrimSuffix(name, "."))
		if _, notIP := netip.ParseAddr(name); err != nil || notIP == nil || !strings.Contains(domain, ".") {
			return TLS{}, fmt.Errorf("--acme-domain %q is not a public DNS name; pass one such as relay.example.com, with no scheme, port or wildcard", name)
		}
		domains = append(domains, domain)
	}
	manager := &autocert.Manager{
		Prompt:     autocert.AcceptTOS,
		HostPolicy: autocert.HostWhitelist(domains...),
		Cache:      storeCache{config.Store},
		Email:      config.ACMEEmail,
		Client:     &acme.Client{DirectoryURL: config.ACMEDirectory},
	}
	warn := &rate.Sometimes{Interval: time.Minute}
	result := newTLS(func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		// Replicas and health checks dial an address, and get the first domain's
		// certificate. Everyone gets ECDSA, so that each domain needs only one.
		ask := &tls.ClientHelloInfo{
			ServerName: domains[0], SupportedProtos: hello.SupportedProtos,
			CipherSuites: []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256},
		}
		if name := strings.ToLower(hello.ServerName); slices.Contains(domains, name) {
			ask.ServerName = name
		}
		certificate, err := manager.GetCertificate(ask)
		if err != nil {
			warn.Do(func() {
				config.Logger.Warn("cannot get a certificate by ACME; port 443 of the domain must reach this relay, with no TLS proxy between",
					"domain", ask.ServerName, "error", err)
			})
		}
		return certificate, err
	})
	result.Listener.NextProtos = append(result.Listener.NextProtos, acme.ALPNProto)
	return result, nil
}

// storeCache shares certificates between replicas, and the answers to
// challenges too: the authority may reach any replica.
type storeCache struct{ store *store.Store }

func (c storeCache) Get(ctx context.Context, name string) ([]byte, error) {
	pem, err := c.store.Certificate(ctx, name)
	if pem == nil && err == nil {
		return nil, autocert.ErrCacheMiss
	}
	return pem, err
}

func (c storeCache) Put(ctx context.Context, name string, pem []byte) error {
	return c.store.PutCertificate(ctx, name, pem)
}

func (c storeCache) Delete(ctx context.Context, name string) error {
	return c.store.DeleteCertificate(ctx, name)
}
