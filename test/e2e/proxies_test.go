package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

// nginxIdleTimeout stands for the usual 60 s. The relay is never silent for this long.
const nginxIdleTimeout = 15 * time.Second

// startNginxBefore runs nginx at addr with no more than any websocket service
// needs. In particular it buffers responses, as it does by default.
func startNginxBefore(t *testing.T, relay *harness.Relay, addr string, certificate harness.SelfSigned) {
	dir := harness.TempDir(t)
	harness.Check(t, os.WriteFile(filepath.Join(dir, "nginx.conf"), fmt.Appendf(nil, `
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  map $http_upgrade $connection_upgrade { default upgrade; '' close; }
  server {
    listen %s ssl; ssl_certificate %s; ssl_certificate_key %s;
    client_max_body_size 0;
    location /devices/ {
      proxy_pass %s;
      proxy_http_version 1.1;
      proxy_set_header Host $http_host;
      proxy_set_header Upgrade $http_upgrade;
      proxy_set_header Connection $connection_upgrade;
      proxy_read_timeout %v;
    }
  }
}`, addr, certificate.CertFile, certificate.KeyFile, relay.URL, nginxIdleTimeout), 0o644))
	harness.Start(t, harness.Command{Args: []string{harness.Need(t, "nginx"), "-p", dir, "-c", "nginx.conf", "-e", "stderr"}})
	harness.Eventually(t, "nginx to listen", func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
}

func TestJobThroughNginx(t *testing.T) {
	t.Parallel()
	addr, certificate := harness.FreeAddr(t), harness.NewSelfSigned(t)
	publicURL := "https://" + addr + "/devices"
	relay := harness.StartRelay(t, harness.RelayConfig{Flags: []string{"--public-url", publicURL}})
	startNginxBefore(t, relay, addr, certificate)
	link := harness.StartLink(t, addr)
	pool := relay.StartHosts(t, harness.HostConfig{
		URL: "https://" + link.Addr() + "/devices", Flags: []string{"--ca-file", certificate.CertFile},
	}, harness.MacConfig{Android: 1})
	job := pool.NewJob(t, harness.JobConfig{URL: publicURL, Env: []string{"NODE_EXTRA_CA_CERTS=" + certificate.CertFile}})
	job.Connect(t, harness.Profile{Platform: "android"})
	device := beginWholeJob(t, pool, job, standin.Android)

	// With --json the reply is one JSON document, and without it a stream of lines.
	dials, silence := link.Accepted(), fmt.Sprint((nginxIdleTimeout + 2*time.Second).Milliseconds())
	for _, wait := range []*harness.Process{job.Start(t, "wait", silence), job.Start(t, "wait", silence, "--json")} {
		wait.Succeed(t)
	}
	if redials := link.Accepted() - dials; redials > 0 {
		t.Errorf("the idle tunnels were dropped %d times", redials)
	}
	endWholeJob(t, job, device)
}

func TestHostBehindAConnectProxy(t *testing.T) {
	t.Parallel()
	certificate := harness.NewSelfSigned(t, "relay.test")
	relay := harness.StartRelay(t, harness.RelayConfig{Flags: certificate.Flags(), HTTP: certificate.HTTP})
	// Only the proxy knows where this name leads.
	proxy := harness.StartConnectProxy(t, map[string]string{"relay.test:443": relay.Addr})
	pool := relay.StartHosts(t, harness.HostConfig{
		URL: "https://relay.test", Flags: []string{"--ca-file", certificate.CertFile}, Env: []string{"HTTPS_PROXY=" + proxy.URL},
	}, harness.MacConfig{Android: 1})
	job := pool.NewJob(t, harness.JobConfig{Env: []string{"NODE_EXTRA_CA_CERTS=" + certificate.CertFile}})
	job.ConnectProxy(t)
	endWholeJob(t, job, beginWholeJob(t, pool, job, standin.Android))
	if proxy.Tunnels() < 2 {
		t.Errorf("the proxy carried %d connections, want both tunnels", proxy.Tunnels())
	}
}
