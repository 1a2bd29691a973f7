package e2e

import (
	"io"
	"slices"
	"testing"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/harness"
)

func TestAnUploadThatNamesNoLease(t *testing.T) {
	t.Parallel()
	relay := harness.StartRelay(t, harness.RelayConfig{Flags: []string{"--trusted-proxy", "127.0.0.1"}})
	host := relay.StartHosts(t, harness.HostConfig{}, harness.MacConfig{Android: 2}).Hosts[0]
	here := withHeaders(relay.Client(t, "acme"), "x-forwarded-for", "192.0.2.1")
	elsewhere, colleague := withHeaders(here, "x-forwarded-for", "192.0.2.2"), here
	colleague.Token = relay.NewToken(t, "--tenant", "acme")

	expiries := func() (byAge []time.Time) {
		for _, lease := range harness.AdminJSON[[]protocol.LeaseInfo](t, relay, "leases", "list") {
			byAge = append(byAge, lease.ExpiresAt)
		}
		return byAge
	}
	// held leaves an upload half sent, and reports for each lease, oldest first, whether
	// its expiry moves meanwhile. Each upload has its own size, by which it is found.
	half := 1000
	held := func(sender harness.Client) (moved []bool) {
		half++
		u := newRawUpload(t, "com.example.unnamed", int64(2*half))
		u.preflight(t, sender)
		body, feed := io.Pipe()
		defer feed.Close()
		answered := make(chan harness.Reply, 1)
		go func() {
			reply, _ := sender.Send(t.Context(), "PUT", "/upload/direct/"+u.id, body)
			answered <- reply
		}()
		_, _ = feed.Write(u.data[:half])
		harness.Eventually(t, "the relay to have the first half", func() bool { return hasFileOfSize(relay.DataDir, int64(half)) })
		before := expiries()
		for i, after := range expiries() {
			moved = append(moved, after.After(before[i]))
		}
		if slices.Contains(moved, true) {
			harness.Eventually(t, "the host to have the first half", func() bool { return hasFileOfSize(host.StateDir, int64(half)) })
		}
		_, _ = feed.Write(u.data[half:])
		_ = feed.Close()
		(<-answered).OK(t)
		return moved
	}
	want := func(what string, sender harness.Client, moved ...bool) {
		t.Helper()
		if got := held(sender); !slices.Equal(got, moved) {
			t.Errorf("%s holds %v, want %v", what, got, moved)
		}
	}

	here.Call(t, "command", harness.Params{"command": "appstate", "flags": harness.Params{"platform": "android"}}).OK(t)
	want("the sandbox with the implicit lease", here, true)
	want("another token", colleague, false)
	want("a sandbox with the same token and no lease", elsewhere, false)
	elsewhere.Allocate(t, nil)
	want("that sandbox, once it has allocated", elsewhere, false, true)
	want("a sandbox that could have either lease", here, false, false)
}
