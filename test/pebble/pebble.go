// Package pebble runs Let's Encrypt's test authority on loopback. It is apart
// from the harness so that only the tests of ACME compile it.
package pebble

import (
	"crypto/x509"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/letsencrypt/pebble/v2/ca"
	"github.com/letsencrypt/pebble/v2/db"
	"github.com/letsencrypt/pebble/v2/va"
	"github.com/letsencrypt/pebble/v2/wfe"
	"github.com/miekg/dns"
)

// Authority is a running Pebble, for which every name is 127.0.0.1.
type Authority struct {
	// Directory is for --acme-directory.
	Directory string
	// Roots vouch for the certificates that it issues.
	Roots *x509.CertPool
	// RootsFile holds the same, and the certificate of the directory itself.
	RootsFile string
}

// Start starts an authority that takes its TLS challenges to the port of addr.
func Start(t *testing.T, addr string) Authority {
	t.Helper()
	t.Setenv("PEBBLE_VA_NOSLEEP", "1")
	quiet, records := log.New(io.Discard, "", 0), db.NewMemoryStore()
	issuer := ca.New(quiet, records, "", "ecdsa", 0, 1, map[string]ca.Profile{"default": {}})
	validator := va.New(quiet, 0, int(netip.MustParseAddrPort(addr).Port()), false, startResolver(t), records)
	frontEnd := wfe.New(quiet, records, validator, issuer, []string{"pebble.test"}, false, false, 1, 1)
	server := httptest.NewTLSServer(frontEnd.Handler())
	t.Cleanup(server.Close)

	root := issuer.GetRootCert(0)
	a := Authority{Directory: server.URL + wfe.DirectoryPath, Roots: x509.NewCertPool(), RootsFile: filepath.Join(t.TempDir(), "roots.pem")}
	a.Roots.AddCert(root.Cert)
	directory := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	if err := os.WriteFile(a.RootsFile, append(root.PEM(), directory...), 0o600); err != nil {
		t.Fatal(err)
	}
	return a
}

func startResolver(t *testing.T) (addr string) {
	t.Helper()
	loopback := net.IPv4(127, 0, 0, 1)
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: loopback})
	if err != nil {
		t.Fatal(err)
	}
	server := &dns.Server{Listener: listener, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		if question := query.Question[0]; question.Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: loopback}}
		}
		_ = w.WriteMsg(reply) // Pebble reports a lost answer
	})}
	go func() { _ = server.ActivateAndServe() }() // ends with the listener
	t.Cleanup(func() { _ = listener.Close() })
	return listener.Addr().String()
}
