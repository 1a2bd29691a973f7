package e2e

import (
	"net/http"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
)

// What a newcomer gets wrong is answered with its cause and the next step.
func TestFirstMistakes(t *testing.T) {
	t.Parallel()
	relay := harness.StartRelay(t, harness.RelayConfig{})
	client := relay.Client(t, "acme")
	wantAdvice := func(t *testing.T, failure harness.Failure, cause, nextStep string) {
		t.Helper()
		if !regexp.MustCompile(cause).MatchString(failure.Message) || !regexp.MustCompile(nextStep).MatchString(failure.Hint) {
			t.Errorf("got %+v, want a message like %s and a hint like %s", failure, cause, nextStep)
		}
	}

	t.Run("a bad token", func(t *testing.T) {
		failure := relay.NewJob(t, harness.JobConfig{Token: "not-a-token"}).Fail(t, "devices")
		if failure.Code != "UNAUTHORIZED" {
			t.Errorf("the code is %s", failure.Code)
		}
		wantAdvice(t, failure, `token`, `tokens create|AGENT_DEVICE_DAEMON_AUTH_TOKEN`)
	})

	t.Run("broken JSON", func(t *testing.T) {
		reply := client.Do(t, http.MethodPost, "/rpc", `{"jsonrpc":"2.0",`)
		if reply.Status != http.StatusBadRequest || reply.RPCCode != -32700 {
			t.Fatalf("got %v", reply)
		}
		wantAdvice(t, *reply.Error, `Parse error`, `JSON`)
	})

	t.Run("an unknown method", func(t *testing.T) {
		reply := client.Call(t, "lease.steal", harness.Params{})
		if reply.Status != http.StatusNotFound || reply.RPCCode != -32601 {
			t.Fatalf("got %v", reply)
		}
		wantAdvice(t, *reply.Error, `(?i)method`, `lease\.allocate`)
	})

	t.Run("an empty pool", func(t *testing.T) {
		failure := relay.NewJob(t, harness.JobConfig{}).Fail(t, "open", "com.android.settings", "--platform", "android")
		wantAdvice(t, failure, `(?i)no (host|device)`, `hostagent`)
	})

	for _, mistake := range []struct{ name, agentDevice, want string }{
		{"missing", filepath.Join(harness.TempDir(t), "agent-device"), `agent-device(?s:.*)npm install`},
		{"old", harness.AgentDevice(t, harness.V0_19), `0\.19\.3.*0\.21\.36(?s:.*)npm install`},
	} {
		t.Run("agent-device is "+mistake.name, func(t *testing.T) {
			relay.StartHost(t, harness.NewMac(t, harness.MacConfig{Name: mistake.name, Android: 1}), harness.HostConfig{
				Flags: []string{"--agent-device", mistake.agentDevice}, NoWait: true,
			}).WaitFor(t, mistake.want)
		})
	}

	t.Run("an unreachable relay", func(t *testing.T) {
		link := harness.StartLink(t, relay.Addr)
		link.Refuse()
		const advice = `(?is)(reach|connect).*check`
		listing := relay.TryAdmin(t, "hosts", "list", "--relay", link.URL(), "--token", relay.RoleToken(t, "admin"))
		if listing.Code == 0 || !regexp.MustCompile(advice).MatchString(listing.Stderr) {
			t.Errorf("hosts list: %v", listing)
		}
		host := relay.StartHost(t, harness.NewMac(t, harness.MacConfig{Android: 1}), harness.HostConfig{URL: link.URL(), NoWait: true})
		host.WaitFor(t, advice)
		link.Restore()
		host.WaitReady(t)
	})
}
