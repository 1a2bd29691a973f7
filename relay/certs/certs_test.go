package certs

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/device-relay/device-relay/test/harness"
)

func TestUnsafeOrBrokenSetUpsAreRefused(t *testing.T) {
	t.Parallel()
	one, two := harness.NewSelfSigned(t), harness.NewSelfSigned(t)
	for _, c := range []struct {
		config Config
		want   string
	}{
		{Config{Listen: "127.0.0.1:4310"}, ""},
		{Config{Listen: "[::1]:4310"}, ""},
		{Config{Listen: "localhost:4310"}, ""},
		{Config{Listen: ":4310", AllowInsecure: true}, ""},
		{Config{Listen: ":4310", CertFile: one.CertFile, KeyFile: one.KeyFile}, ""},
		{Config{Listen: ":4310"}, "--allow-insecure"},
		{Config{Listen: "0.0.0.0:4310"}, "--allow-insecure"},
		{Config{Listen: "192.0.2.1:4310"}, "--allow-insecure"},
		{Config{Listen: "4310"}, "--listen"},
		{Config{CertFile: one.CertFile}, "pass both"},
		{Config{CertFile: one.CertFile, KeyFile: two.KeyFile}, "does not match"},
		{Config{CertFile: one.CertFile, KeyFile: one.KeyFile, ACMEDomains: []string{"relay.test"}}, "not both"},
		{Config{ACMEDomains: []string{"https://relay.test"}}, "not a public DNS name"},
		{Config{ACMEDomains: []string{"*.relay.test"}}, "not a public DNS name"},
		{Config{ACMEDomains: []string{"localhost"}}, "not a public DNS name"},
		{Config{ACMEDomains: []string{"192.0.2.1"}}, "not a public DNS name"},
	} {
		if _, err := New(c.config); (err == nil) != (c.want == "") || (err != nil && !strings.Contains(err.Error(), c.want)) {
			t.Errorf("%+v gives %v, want %q", c.config, err, c.want)
		}
	}
}

func TestFilesAreReloadedOnceBothAreWritten(t *testing.T) {
	t.Parallel()
	served, next := harness.NewSelfSigned(t, "old.test"), harness.NewSelfSigned(t, "new.test")
	settings, err := New(Config{CertFile: served.CertFile, KeyFile: served.KeyFile})
	harness.Check(t, err)
	name := func() string {
		certificate, err := settings.Listener.GetCertificate(&tls.ClientHelloInfo{})
		harness.Check(t, err)
		return certificate.Leaf.DNSNames[0]
	}
	harness.Check(t, os.Rename(next.CertFile, served.CertFile))
	time.Sleep(rereadInterval)
	if name() != "old.test" {
		t.Error("a certificate without its key is served")
	}
	harness.Check(t, os.Rename(next.KeyFile, served.KeyFile))
	harness.Eventually(t, "the new certificate", func() bool { return name() == "new.test" })
}

// newCertificate is self-signed if issuer is nil, and an authority if name is empty.
func newCertificate(t *testing.T, name string, issuer *tls.Certificate) *tls.Certificate {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	harness.Check(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test " + name}, NotAfter: time.Now().Add(time.Hour), IsCA: name == "", BasicConstraintsValid: true,
	}
	if name != "" {
		template.DNSNames = []string{name}
	}
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	harness.Check(t, err)
	leaf, err := x509.ParseCertificate(der)
	harness.Check(t, err)
	return &tls.Certificate{Certificate: append([][]byte{der}, issuer.Certificate...), PrivateKey: key, Leaf: leaf}
}

func TestReplicasVerifyEachOtherWhateverTheAddress(t *testing.T) {
	t.Parallel()
	authority, other := newCertificate(t, "", nil), newCertificate(t, "", nil)
	issued, selfSigned := newCertificate(t, "relay.test", authority), newCertificate(t, "relay.test", nil)
	for name, c := range map[string]struct {
		own, peer *tls.Certificate
		accepted  bool
	}{
		"the same self-signed one": {selfSigned, selfSigned, true},
		"a renewed one":            {issued, newCertificate(t, "relay.test", authority), true},
		"a renewed wildcard":       {newCertificate(t, "*.relay.test", authority), newCertificate(t, "*.relay.test", authority), true},
		"another self-signed one":  {selfSigned, newCertificate(t, "relay.test", nil), false},
		"another name":             {issued, newCertificate(t, "other.test", authority), false},
		"another authority":        {issued, newCertificate(t, "relay.test", other), false},
	} {
		showing := func(certificate *tls.Certificate) TLS {
			return newTLS(func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate, nil })
		}
		if err := handshake(t, showing(c.own).Peer, showing(c.peer).Listener); (err == nil) != c.accepted {
			t.Errorf("%s gives %v", name, err)
		}
	}
}

func handshake(t *testing.T, client, server *tls.Config) error {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	harness.Check(t, err)
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_ = tls.Server(conn, server).HandshakeContext(t.Context()) // the client's verdict is what counts
			_ = conn.Close()
		}
	}()
	conn, err := (&tls.Dialer{Config: client}).DialContext(t.Context(), "tcp", listener.Addr().String())
	if err == nil {
		_ = conn.Close()
	}
	return err
}
