// Package certs gives the relay its TLS: certificate files that are reloaded
// when they change, or certificates from an ACME authority.
package certs

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"

	"github.com/device-relay/device-relay/relay/store"
)

// Config chooses files, ACME or neither.
type Config struct {
	Logger *slog.Logger
	// Listen is the relay's listening address, as host:port.
	Listen string
	// Store keeps what ACME issues, for all replicas.
	Store *store.Store

	CertFile, KeyFile string

	ACMEDomains []string
	// ACMEDirectory is empty for Let's Encrypt.
	ACMEDirectory string
	ACMEEmail     string

	// AllowInsecure permits plain HTTP beyond loopback.
	AllowInsecure bool
}

// TLS holds both ends' settings. Both are nil for plain HTTP.
type TLS struct {
	// Listener offers HTTP/1.1 alone, which websockets need.
	Listener *tls.Config
	// Peer is for dialling another replica, whatever its address.
	Peer *tls.Config
}

// source returns the certificate to show to a client.
type source func(*tls.ClientHelloInfo) (*tls.Certificate, error)

// New checks config, and refuses one that would expose tokens by accident.
func New(config Config) (TLS, error) {
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	hasFiles := config.CertFile != "" || config.KeyFile != ""
	switch {
	case hasFiles && len(config.ACMEDomains) > 0:
		return TLS{}, errors.New("pass either --tls-cert and --tls-key, or --acme-domain, not both")
	case hasFiles:
		return fromFiles(config)
	case len(config.ACMEDomains) > 0:
		return fromACME(config)
	case config.AllowInsecure:
		return TLS{}, nil
	}
	addr, err := net.ResolveTCPAddr("tcp", config.Listen)
	if err != nil {
		return TLS{}, fmt.Errorf("read --listen: %w", err)
	}
	if !addr.IP.IsLoopback() {
		return TLS{}, fmt.Errorf("plain HTTP on %s would expose tokens to the network; pass --tls-cert and --tls-key, or --acme-domain, "+
			"or --allow-insecure if a proxy in front does the TLS", config.Listen)
	}
	return TLS{}, nil
}

func newTLS(certificate source) TLS {
	return TLS{
		Listener: &tls.Config{MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"}, GetCertificate: certificate},
		Peer: &tls.Config{
			MinVersion: tls.VersionTLS13,
			// The usual check wants the dialled address in the certificate.
			InsecureSkipVerify: true, // VerifyConnection takes its place
			VerifyConnection: func(state tls.ConnectionState) error {
				own, err := certificate(&tls.ClientHelloInfo{})
				if err != nil {
					return err
				}
				return verifyPeer(state, own)
			},
		},
	}
}

// verifyPeer accepts a replica that shows our own certificate. It accepts another,
// such as a renewed one, if that has one of our names or the dialled one, and comes
// from an authority of the system's or of our own chain.
func verifyPeer(state tls.ConnectionState, own *tls.Certificate) error {
	peer := state.PeerCertificates[0]
	if bytes.Equal(peer.Raw, own.Leaf.Raw) {
		return nil
	}
	names := append([]string{state.ServerName}, own.Leaf.DNSNames...)
	for _, ip := range own.Leaf.IPAddresses {
		names = append(names, ip.String())
	}
	if !slices.ContainsFunc(names, func(name string) bool { return peer.VerifyHostname(name) == nil }) {
		return fmt.Errorf("the other replica's certificate has none of this pool's names %q", names[1:])
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return err
	}
	issuers, err := x509.ParseCertificates(slices.Concat(own.Certificate[1:]...))
	if err != nil {
		return err
	}
	for _, issuer := range issuers {
		roots.AddCert(issuer)
	}
	intermediates := x509.NewCertPool()
	for _, issuer := range state.PeerCertificates[1:] {
		intermediates.AddCert(issuer)
	}
	if _, err := peer.Verify(x509.VerifyOptions{Roots: roots, Intermediates: intermediates}); err != nil {
		return fmt.Errorf("the other replica's certificate is neither this one's nor from a trusted authority: %w", err)
	}
	return nil
}
