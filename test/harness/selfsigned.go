package harness

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"
)

// SelfSigned is a server's certificate that is its own authority.
type SelfSigned struct {
	// CertFile serves as --tls-cert, --ca-file and NODE_EXTRA_CA_CERTS.
	CertFile, KeyFile string
	// HTTP trusts it.
	HTTP *http.Client
}

// NewSelfSigned makes a certificate for 127.0.0.1 and for names.
func NewSelfSigned(t T, names ...string) SelfSigned {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Check(t, err)
	template := &x509.Certificate{
		DNSNames: names, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(0, 3, 0),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
	}
	template.Subject.CommonName = "device-relay test"
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	Check(t, err)
	keyBytes, err := x509.MarshalPKCS8PrivateKey(key)
	Check(t, err)

	dir := TempDir(t)
	s := SelfSigned{CertFile: filepath.Join(dir, "cert.pem"), KeyFile: filepath.Join(dir, "key.pem")}
	certificatePEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})
	Check(t, os.WriteFile(s.CertFile, certificatePEM, 0o644))
	Check(t, os.WriteFile(s.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyBytes}), 0o600))
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(certificatePEM)
	s.HTTP = &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
	t.Cleanup(s.HTTP.CloseIdleConnections)
	return s
}

// Flags are those of a relay that serves it.
func (s SelfSigned) Flags() []string {
	return []string{"--tls-cert", s.CertFile, "--tls-key", s.KeyFile}
}
