package e2e

import (
	"bytes"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/pebble"
)

func TestJobOverTLSOutlivesANewCertificate(t *testing.T) {
	t.Parallel()
	served, next := harness.NewSelfSigned(t), harness.NewSelfSigned(t)
	relay := harness.StartRelay(t, harness.RelayConfig{Flags: served.Flags(), HTTP: served.HTTP})
	pool := relay.StartHosts(t, harness.HostConfig{Flags: []string{"--ca-file", served.CertFile}}, harness.MacConfig{Android: 1})
	job := pool.NewJob(t, harness.JobConfig{Env: []string{"NODE_EXTRA_CA_CERTS=" + served.CertFile}})
	job.Connect(t, harness.Profile{Platform: "android"})
	app, device := harness.APK(t, "com.example.tls", 100_000), pool.Hosts[0].Android[0]
	job.Run(t, "install", app.ID, app.Path)
	job.Run(t, "open", app.ID)

	harness.Check(t, os.Rename(next.CertFile, served.CertFile))
	harness.Check(t, os.Rename(next.KeyFile, served.KeyFile))
	harness.Eventually(t, "the new certificate", func() bool {
		_, err := harness.Client{URL: relay.URL, HTTP: next.HTTP}.Send(t.Context(), http.MethodGet, "/health", nil)
		return err == nil
	})
	job.Run(t, "screenshot", "shot.png")
	if device.Build(app.ID) != app.Sum || !bytes.Equal(job.Read(t, "shot.png"), device.Screenshot()) {
		t.Error("the build or the screenshot is wrong")
	}
}

// The authority's challenges reach one replica, while the other asks for the certificate.
func TestReplicasShareOneACMECertificate(t *testing.T) { // Pebble is set up through the environment
	const domain = "relay.test"
	public := harness.FreeAddr(t)
	authority := pebble.Start(t, public)
	config := harness.RelayConfig{
		DatabaseURL: storetest.StartPostgres(t).URL,
		Flags:       []string{"--acme-domain", domain, "--acme-directory", authority.Directory, "--acme-email", "admin@relay.test"},
		Env:         []string{"SSL_CERT_FILE=" + authority.RootsFile},
	}
	verifying := &tls.Config{RootCAs: authority.Roots, ServerName: domain, MinVersion: tls.VersionTLS12}
	config.HTTP = &http.Client{Transport: &http.Transport{TLSClientConfig: verifying, DisableKeepAlives: true}}

	// StartRelay would shake hands, and so make this replica the one that asks.
	challenged := harness.Start(t, harness.Command{
		Name: "challenged",
		Args: append([]string{harness.Binary(t), "serve", "--listen", public, "--data-dir", t.TempDir(), "--database-url", config.DatabaseURL}, config.Flags...),
		Env:  append(harness.Env(t, t.TempDir()), config.Env...),
	})
	challenged.WaitFor(t, `Relay listening on`)
	asking := harness.StartRelay(t, config)

	certificateAt := func(addr string) []byte {
		ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
		defer cancel()
		conn, err := (&net.Dialer{}).DialContext(ctx, "tcp", addr)
		harness.Check(t, err)
		defer conn.Close()
		secured := tls.Client(conn, verifying)
		harness.Check(t, secured.HandshakeContext(ctx))
		return secured.ConnectionState().PeerCertificates[0].Raw
	}
	issued := certificateAt(asking.Addr)
	asking.Restart(t)
	if !bytes.Equal(certificateAt(public), issued) || !bytes.Equal(certificateAt(asking.Addr), issued) {
		t.Error("another replica, or a restart, got a certificate of its own")
	}

	// The host finds the domain through a proxy, and the command takes the hop between the replicas.
	proxy := harness.StartConnectProxy(t, map[string]string{domain + ":443": public})
	asking.StartHosts(t, harness.HostConfig{
		URL: "https://" + domain, Flags: []string{"--ca-file", authority.RootsFile}, Env: []string{"HTTPS_PROXY=" + proxy.URL},
	}, harness.MacConfig{Android: 1})
	asking.Client(t, harness.DefaultTenant).Allocate(t, nil).Command(t, "open", "com.android.settings").OK(t)
}

func TestForwardedHeadersAndFailedSignIns(t *testing.T) {
	t.Parallel()
	for proxy, trusted := range map[string]bool{"127.0.0.1": true, "192.0.2.0/24": false} {
		relay := harness.StartRelay(t, harness.RelayConfig{Flags: []string{"--trusted-proxy", proxy}})
		profile := func(token, from string) harness.Reply {
			header := http.Header{"X-Forwarded-For": {from}, "X-Forwarded-Proto": {"https"}, "X-Forwarded-Host": {"relay.test"}}
			return harness.Client{URL: relay.URL, Token: token, Header: header}.Do(t, http.MethodGet, "/api/control-plane/connection-profile", "")
		}
		for tries := 0; profile("wrong", "198.51.100.1").Status != http.StatusTooManyRequests; tries++ {
			if tries == 1000 {
				t.Fatal("failed sign-ins have no limit")
			}
		}
		reply := profile(relay.Token(t, harness.DefaultTenant), "198.51.100.1")
		want := map[bool]string{true: `"https://relay.test"`, false: "--trusted-proxy"}[trusted]
		if !strings.Contains(string(reply.Body), want) {
			t.Errorf("trusting %s, a valid token got %v", proxy, reply)
		}
		relay.Stop(t)
		if strings.Contains(relay.Logs(), "address=198.51.100.1") != trusted {
			t.Errorf("trusting %s, the log is %s", proxy, relay.Logs())
		}
	}
}

func TestPlainHTTPBeyondLoopbackIsRefused(t *testing.T) {
	t.Parallel()
	args := []string{harness.Binary(t), "serve", "--listen", "0.0.0.0:0"}
	if result := harness.Exec(t, harness.Command{Args: args, Env: harness.Env(t, t.TempDir())}); result.Code == 0 || !strings.Contains(result.Stderr, "--allow-insecure") {
		t.Errorf("got %v", result)
	}
}
