package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/test/harness"
)

// The commands of agent-device's guide to remote tenancy, typed as it gives them.
func TestRemoteTenancyGuide(t *testing.T) {
	t.Parallel()
	curlPath := harness.Need(t, "curl")
	pool := harness.StartPool(t, harness.MacConfig{Android: 1, IOS: 1})
	mac, token := pool.Hosts[0], pool.Token(t, "acme")
	curl := func(t *testing.T, method, params string) gjson.Result {
		t.Helper()
		return gjson.Parse(harness.Exec(t, harness.Command{Env: harness.Env(t, mac.Home), Args: []string{
			curlPath, "-sS", pool.URL + "/rpc", "-H", "content-type: application/json", "-H", "Authorization: Bearer " + token,
			"-d", `{"jsonrpc":"2.0","id":"1","method":"agent_device.` + method + `","params":` + params + `}`,
		}}).Stdout)
	}
	allocate := func(t *testing.T) string {
		t.Helper()
		reply := curl(t, "lease.allocate", `{"tenantId":"acme","runId":"run-123","ttlMs":60000}`)
		if !reply.Get("result.data.lease.leaseId").Exists() {
			t.Fatalf("allocate: %s", reply.Raw)
		}
		return reply.Get("result.data.lease.leaseId").String()
	}
	release := func(t *testing.T, lease string) {
		t.Helper()
		if reply := curl(t, "lease.release", `{"leaseId":"`+lease+`"}`); !reply.Get("result.data.released").Bool() {
			t.Fatalf("release: %s", reply.Raw)
		}
	}
	lockedSnapshot := func(t *testing.T, platform, lease string) gjson.Result {
		return curl(t, "command", fmt.Sprintf(`{"session":"qa-%[1]s","command":"snapshot","positionals":[],"meta":`+
			`{"lockPolicy":"reject","lockPlatform":"%[1]s","tenantId":"acme","runId":"run-123","leaseId":"%s"}}`, platform, lease))
	}

	t.Run("lease flow", func(t *testing.T) {
		job, lease := pool.NewJob(t, harness.JobConfig{Session: harness.NoSession}), allocate(t)
		list := func(flags ...string) []string {
			return slices.Concat([]string{"--session-isolation", "tenant"}, flags, []string{"session", "list"})
		}
		whole := list("--tenant", "acme", "--run-id", "run-123", "--lease-id", lease)
		if listing := job.Run(t, append(whole, "--json")...); !gjson.Get(listing, "data.sessions").IsArray() {
			t.Errorf("session list printed %s", listing)
		}
		beat := curl(t, "lease.heartbeat", `{"leaseId":"`+lease+`","ttlMs":60000}`).Get("result.data.lease")
		if beat.Get("expiresAt").Int()-beat.Get("heartbeatAt").Int() != 60000 {
			t.Errorf("the heartbeat gave %s", beat.Raw)
		}
		wantFailure := func(code string, args []string) {
			if failure := job.Fail(t, args...); failure.Code != code || failure.Hint == "" {
				t.Errorf("%v: got %+v, want %s with a hint", args, failure, code)
			}
		}
		wantFailure("INVALID_ARGS", list("--run-id", "run-123", "--lease-id", lease))
		wantFailure("INVALID_ARGS", list("--tenant", "acme", "--lease-id", lease))
		wantFailure("INVALID_ARGS", list("--tenant", "acme", "--run-id", "run-123"))
		wantFailure("UNAUTHORIZED", list("--tenant", "acme", "--run-id", "run-456", "--lease-id", lease))
		wantFailure("UNAUTHORIZED", list("--tenant", "beta", "--run-id", "run-123", "--lease-id", lease))
		release(t, lease)
		wantFailure("UNAUTHORIZED", whole)
	})

	t.Run("session-locked snapshot on Android", func(t *testing.T) {
		lease := allocate(t)
		defer release(t, lease)
		if reply := lockedSnapshot(t, "android", lease); !strings.Contains(reply.Get("result").Raw, mac.Android[0].Label()) {
			t.Errorf("the snapshot is not of the emulator: %s", reply.Raw)
		}
	})

	// Only Xcode can take an iOS snapshot, so the proof is the daemon's own refusal.
	t.Run("session-locked snapshot on iOS reaches a simulator's daemon", func(t *testing.T) {
		lease := allocate(t)
		defer release(t, lease)
		reply := lockedSnapshot(t, "ios", lease)
		if device := pool.DeviceOf(t, "run-123"); device != mac.IOS[0] || !reply.Get("error.data.diagnosticId").Exists() {
			t.Errorf("the lease has %s, and the reply is %s", device.Label(), reply.Raw)
		}
	})

	t.Run("open with a profile", func(t *testing.T) {
		const app = "com.example.myapp"
		pool.WaitIdle(t)
		mac.Android[0].Install(app, "")
		job := pool.NewJob(t, harness.JobConfig{Session: harness.NoSession})
		job.WriteProfile(t, harness.Profile{Platform: "android"})
		job.Run(t, "open", app, "--remote-config", "./agent-device.remote.json", "--relaunch")
		if front := pool.DeviceOf(t, job.RunID).Foreground(); front != app || len(mac.Calls("am force-stop", app)) == 0 {
			t.Errorf("%q is in front, want %s relaunched", front, app)
		}
	})
}
