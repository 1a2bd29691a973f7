package e2e

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
)

// screenshotPath takes a screenshot and returns where to fetch it.
func screenshotPath(t *testing.T, lease harness.Lease) string {
	t.Helper()
	params := lease.Params("screenshot", "/tmp/agent-device-screenshot-1.png")
	params["meta"].(harness.Params)["clientArtifactPaths"] = harness.Params{"path": "/sandbox/out.png"}
	return "/artifacts/" + url.PathEscape(lease.Client.Call(t, "command", params).OK(t).Get("artifacts.0.artifactId").Str)
}

func TestDownloads(t *testing.T) {
	t.Parallel()
	relay := harness.StartRelay(t, harness.RelayConfig{})
	host, link := linkedHost(t, relay, harness.MacConfig{Android: 2})
	acme, beta := relay.Client(t, "acme"), relay.Client(t, "beta")
	lease := acme.Allocate(t, harness.Params{"platform": "android", "serial": "emulator-5554"})
	lease.Command(t, "open", "com.android.settings").OK(t)
	device := host.Android[0]
	small, smallBytes := screenshotPath(t, lease), device.Screenshot()
	wantBytes := func(t *testing.T, c harness.Client, path string, want []byte) {
		t.Helper()
		if got := c.Do(t, "GET", path, "").OK(t); !bytes.Equal(got.Body, want) {
			t.Errorf("got %d bytes that are not the %d of the screenshot", len(got.Body), len(want))
		}
	}

	t.Run("again and again, with and without headers, under both routes", func(t *testing.T) {
		wantBytes(t, acme, small, smallBytes)
		wantBytes(t, withHeaders(acme, leaseHeader, lease.ID, "x-agent-device-tenant", "acme"), small, smallBytes)
		wantBytes(t, acme, "/agent-device"+strings.Replace(small, "artifacts", "upload", 1), smallBytes)
		wantRefusal(t, acme.Do(t, "GET", small+"x", ""), http.StatusNotFound, "")
		wantRefusal(t, acme.Do(t, "GET", "/artifacts/nonsense", ""), http.StatusNotFound, "no such artifact")
	})

	t.Run("the listing's ids can be fetched", func(t *testing.T) {
		path := screenshotPath(t, lease)
		listed := gjson.GetBytes(acme.Do(t, "GET", "/artifacts", "").OK(t).Body, `artifacts.#(id=="`+strings.TrimPrefix(path, "/artifacts/")+`")`)
		if listed.Get("sizeBytes").Int() != int64(len(smallBytes)) {
			t.Errorf("it is listed as %q", listed.Raw)
		}
		if theirs := beta.Do(t, "GET", "/artifacts", "").OK(t); string(theirs.Body) != `{"artifacts":[]}` {
			t.Errorf("a second tenant lists %v", theirs)
		}
	})

	failure := gjson.GetBytes(lease.Command(t, "press", "@e999").Body, "error.data.diagnosticsRecord")
	request := failure.Get("requestId").Str
	diagnostics := "/sessions/" + url.PathEscape(failure.Get("session").Str) + "/requests/" + request + "/diagnostics"
	unrouted := "/sessions/job/requests/" + request + "/diagnostics"

	t.Run("diagnostics", func(t *testing.T) {
		for _, path := range []string{diagnostics, unrouted} {
			if record := string(acme.Do(t, "GET", path, "").OK(t).Body); !strings.Contains(record, request) || strings.Contains(record, host.StateDir) {
				t.Errorf("%s has %s", path, record)
			}
		}
		wantRefusal(t, beta.Do(t, "GET", unrouted, ""), http.StatusNotFound, "no active lease")
	})

	t.Run("another tenant or lease gets nothing", func(t *testing.T) {
		other := acme.Allocate(t, nil)
		defer other.Release(t)
		for _, path := range []string{small, diagnostics} {
			for _, c := range []harness.Client{
				beta, withHeaders(beta, leaseHeader, lease.ID), withHeaders(beta, "x-agent-device-tenant", "acme"),
				withHeaders(acme, leaseHeader, other.ID), {URL: acme.URL},
			} {
				wantRefusal(t, c.Do(t, "GET", path, ""), http.StatusUnauthorized, "")
			}
		}
		wantRefusal(t, acme.Do(t, "GET", unrouted, ""), http.StatusBadRequest, "several leases")
		withHeaders(acme, leaseHeader, lease.ID).Do(t, "GET", unrouted, "").OK(t)
	})

	const size = 48 * megabyte
	device.SetScreenshotSize(size)
	large, largeBytes := screenshotPath(t, lease), device.Screenshot()

	t.Run("through a tunnel cut", func(t *testing.T) {
		before, dials := link.Bytes(badlink.Up), link.Accepted()
		link.CutAfter(badlink.Up, size*3/4)
		wantBytes(t, acme, large, largeBytes)
		if sent := link.Bytes(badlink.Up) - before; sent > size*3/2 || link.Accepted() == dials {
			t.Errorf("the host sent %d bytes, and dialled %d more times", sent, link.Accepted()-dials)
		}
	})

	t.Run("stalled ones are bounded, delay nothing else, and end on cancel", func(t *testing.T) {
		const tenantsShare = 8
		before := link.Bytes(badlink.Up)
		stalled, cancel := context.WithCancel(t.Context())
		defer cancel()
		for range tenantsShare {
			response, err := acme.Open(stalled, "GET", large, nil)
			harness.Check(t, err)
			defer response.Body.Close()
		}
		queued := make(chan harness.Reply, 1)
		go func() {
			reply, _ := acme.Send(t.Context(), "GET", large, nil)
			queued <- reply
		}()
		wantBytes(t, acme, small, smallBytes)
		lease.Command(t, "appstate").OK(t)
		select {
		case reply := <-queued:
			t.Fatalf("a download beyond the tenant's share got status %d", reply.Status)
		case <-time.After(2 * time.Second):
		}
		// Each holds a window of 16 MiB, beside what the client's socket has taken.
		if sent := link.Bytes(badlink.Up) - before; sent > (tenantsShare+1)*32*megabyte {
			t.Errorf("the host sent %d bytes that nobody reads", sent)
		}
		cancel()
		if reply := <-queued; !bytes.Equal(reply.Body, largeBytes) {
			t.Errorf("the queued download got status %d and %d bytes", reply.Status, len(reply.Body))
		}
	})

	t.Run("the end of the lease breaks a download off", func(t *testing.T) {
		response, err := acme.Open(t.Context(), "GET", large, nil)
		harness.Check(t, err)
		defer response.Body.Close()
		lease.Release(t).OK(t)
		relay.WaitIdle(t)
		if n, err := io.Copy(io.Discard, response.Body); err == nil {
			t.Errorf("it ended cleanly after %d bytes", n)
		}
		wantRefusal(t, acme.Do(t, "GET", small, ""), http.StatusUnauthorized, "")
	})
}
