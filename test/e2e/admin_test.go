package e2e

import (
	"context"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/harness"
)

// adminShows waits until an admin command prints a line that matches pattern.
func adminShows(t *testing.T, relay *harness.Relay, pattern string, args ...string) {
	t.Helper()
	harness.Eventually(t, strings.Join(args, " ")+" to show "+pattern, func() bool {
		return regexp.MustCompile(pattern).MatchString(relay.Admin(t, args...))
	})
}

// allocateLater sends an allocate that will wait. Its result waits for the grant.
func allocateLater(t *testing.T, client harness.Client, run string) func() harness.Lease {
	ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
	t.Cleanup(cancel)
	replies := make(chan harness.Reply, 1)
	go func() {
		reply, _ := client.TryCall(ctx, "lease.allocate", client.Allocation(harness.Params{"runId": run})) // no reply is no lease
		replies <- reply
	}()
	return func() harness.Lease { t.Helper(); return client.LeaseIn(t, <-replies) }
}

func TestAdminCommands(t *testing.T) {
	t.Parallel()
	pool := harness.StartRelay(t, harness.RelayConfig{}).StartHosts(t,
		harness.HostConfig{Flags: []string{"--label", "rack=b"}}, harness.MacConfig{Android: 1})
	following := harness.Start(t, pool.AdminCommand(t, "events", "--follow", "--json"))
	following.WaitFor(t, `"host.online"`)

	for _, step := range []struct {
		name string
		run  func(*testing.T, *harness.Pool)
	}{
		{"who holds what, and who waits why", adminSeesAndReleases},
		{"a profile from a tenant's token", adminProfileWorks},
		{"reservations and limits", adminReservesAndLimits},
		{"a drain waits, and outlasts restarts", adminDrains},
		{"exit codes", adminExitCodes},
		{"a frozen host and a dead tunnel read differently", adminTellsFailuresApart},
	} {
		if !t.Run(step.name, func(t *testing.T) { step.run(t, pool) }) {
			return
		}
	}

	following.WaitFor(t, `"host.removed"`)
	history := harness.AdminJSON[[]protocol.EventInfo](t, pool.Relay, "events", "--limit", "0")
	lines := strings.Split(strings.TrimSpace(following.Stop(t).Stdout), "\n")
	for i, line := range lines[:min(len(lines), len(history))] {
		var event protocol.EventInfo
		if err := json.Unmarshal([]byte(line), &event); err != nil || event != history[i] {
			t.Fatalf("through a restart, events --follow printed %s where the history has %+v", line, history[i])
		}
	}
}

func adminSeesAndReleases(t *testing.T, pool *harness.Pool) {
	const typed = "correct-horse-battery"
	token, lease := pool.Token(t, "acme"), pool.Client(t, "acme").Allocate(t, nil)
	lease.Command(t, "open", "com.android.settings").OK(t)
	lease.Command(t, "type", typed)
	granted := allocateLater(t, pool.Client(t, "globex"), "second")
	adminShows(t, pool.Relay, `globex +second .* every matching device is in use`, "queue", "list")
	adminShows(t, pool.Relay, `(?s)1 ready.*1 leased.*1 active.*1 waiting.*globex +second`, "status")
	adminShows(t, pool.Relay, `acme +`+lease.Run+` +mac1 +emulator-5554 +active +\w+ +\w+ +type`, "leases", "list")
	adminShows(t, pool.Relay, `mac1 +emulator-5554 .* leased +acme`, "devices", "list")
	adminShows(t, pool.Relay, `mac1 +ready +1 +0 .* 0\.21\.36 +rack=b`, "hosts", "list")

	pool.Admin(t, "leases", "release", pool.Leases(t)[0].ID)
	lease.Command(t, "snapshot").Refused(t, "UNAUTHORIZED", "LEASE_ENDED")
	granted().Release(t).OK(t)
	pool.WaitIdle(t)
	adminShows(t, pool.Relay, `lease.ended +local +tenant=acme .*reason=admin`, "events")
	adminShows(t, pool.Relay, `reason=LEASE_ENDED`, "events", "--kind", "request.refused", "--since", "1h")
	adminShows(t, pool.Relay, `,acme,1,\d+\.\d+,`, "usage", "--csv")
	adminShows(t, pool.Relay, `globex +1 `, "usage", "--tenant", "globex")

	scrape := harness.Client{URL: pool.URL, Token: pool.RoleToken(t, "viewer")}.Do(t, http.MethodGet, "/metrics", "")
	for _, series := range []string{
		`hosts{state="ready"} 1`, `lease_wait_seconds_count 2`, `lease_ends_total{cause="admin"} 1`, `host_connects_total 1`,
		`command_duration_seconds_count{command="open"} 1`, `refusals_total{reason="LEASE_ENDED"} 1`,
	} {
		if !strings.Contains(string(scrape.Body), "device_relay_"+series+"\n") {
			t.Errorf("the metrics lack %s", series)
		}
	}
	shown := pool.Admin(t, "events", "--json") + pool.Admin(t, "tokens", "list", "--json") + string(scrape.Body)
	for _, secret := range []string{typed, token, lease.ID} {
		if strings.Contains(shown, secret) {
			t.Errorf("admins are shown %.12s...", secret)
		}
	}
}

func adminProfileWorks(t *testing.T, pool *harness.Pool) {
	job := pool.NewJob(t, harness.JobConfig{})
	profile := func(args ...string) harness.Result {
		return harness.Exec(t, harness.Command{Args: append([]string{harness.Binary(t), "profile"}, args...), Env: job.Env, Dir: job.Dir})
	}
	if result := profile("--run-id", "from-profile"); result.Code != 0 {
		t.Fatalf("profile: %s", result)
	}
	written := string(job.Read(t, "agent-device.remote.json"))
	if strings.Contains(written, pool.Token(t, "acme")) {
		t.Error("the profile holds the token")
	}
	if result := profile("--metro"); result.Code != 1 || string(job.Read(t, "agent-device.remote.json")) != written {
		t.Errorf("another profile replaced the first without --force: %s", result)
	}
	job.Run(t, "connect", "--remote-config", "agent-device.remote.json")
	job.Run(t, "open", "com.android.settings")
	adminShows(t, pool.Relay, `acme +from-profile +mac1`, "leases", "list")
	job.Run(t, "disconnect")
	pool.WaitIdle(t)
	adminShows(t, pool.Relay, `"platform": "android",\s+"metroProxyBaseUrl": "`+pool.URL+`"`, "profile", "--tenant", "acme", "--metro", "--out", "-")
}

func adminReservesAndLimits(t *testing.T, pool *harness.Pool) {
	acme := pool.Client(t, "acme")
	refused := func(why string) {
		t.Helper()
		if reply := acme.Call(t, "lease.allocate", acme.Allocation(nil)); reply.Error == nil {
			t.Fatalf("acme got a device on a host that %s", why)
		}
	}
	pool.Admin(t, "hosts", "reserve", "mac1", "globex")
	adminShows(t, pool.Relay, `reserved for globex`, "hosts", "list")
	refused("is reserved for globex")
	pool.Admin(t, "hosts", "unreserve", "mac1")
	pool.Admin(t, "tenants", "set", "acme", "--hosts", "rack=a", "--weight", "3")
	refused("lacks its label")

	pool.Admin(t, "tenants", "set", "acme", "--hosts", "rack=b", "--max-leases", "1")
	first := acme.Allocate(t, nil)
	granted := allocateLater(t, acme, "over-quota")
	adminShows(t, pool.Relay, `over-quota .* at its limit`, "queue", "list")
	adminShows(t, pool.Relay, `acme +1 +1 +1 +3 +no limit +rack=b`, "tenants", "list")
	first.Release(t).OK(t)
	granted()
	pool.Admin(t, "tenants", "set", "acme", "--longest-lease", "1s")
	adminShows(t, pool.Relay, `run=over-quota .*reason=too-long`, "events", "--tenant", "acme")
	adminShows(t, pool.Relay, `no limit +3 +no limit +any`, "tenants", "set", "acme", "--max-leases", "0", "--hosts", "", "--longest-lease", "0")
	pool.WaitIdle(t)
}

func adminDrains(t *testing.T, pool *harness.Pool) {
	lease := pool.Client(t, "acme").Allocate(t, nil)
	if result := pool.TryAdmin(t, "hosts", "drain", "mac1", "--wait", "--timeout", "100ms"); result.Code != 4 {
		t.Errorf("a wait that runs out: %s", result)
	}
	drain := harness.Start(t, pool.AdminCommand(t, "hosts", "drain", "--wait", "mac1"))
	drain.WaitFor(t, `Waiting for 1 lease on mac1`)
	pool.Restart(t)
	lease.Command(t, "open", "com.android.settings").OK(t)
	if drain.Exited() {
		t.Fatalf("drain --wait ended while the lease lives: %s", drain.Logs())
	}
	lease.Release(t).OK(t)
	if out := drain.Succeed(t); !strings.Contains(out, "drained and idle") || len(pool.Leases(t)) > 0 {
		t.Errorf("drain --wait said %q before the device was clean", out)
	}

	pool.Hosts[0].Stop(t)
	pool.WaitHost(t, "mac1", "offline")
	pool.Hosts[0].Restart(t)
	pool.WaitHost(t, "mac1", "draining")
	granted := allocateLater(t, pool.Client(t, "acme"), "after-drain")
	adminShows(t, pool.Relay, `after-drain .* are draining`, "queue", "list")
	pool.Admin(t, "hosts", "undrain", "mac1")
	granted().Release(t).OK(t)
	pool.WaitIdle(t)
}

func adminExitCodes(t *testing.T, pool *harness.Pool) {
	if result := pool.TryAdmin(t, "hosts", "reserve", "mac1", ""); result.Code != 2 {
		t.Errorf("a reservation for nobody: %s", result)
	}
	tokenFile := filepath.Join(t.TempDir(), "viewer")
	harness.Check(t, os.WriteFile(tokenFile, []byte(pool.RoleToken(t, "viewer")+"\r\n"), 0o600))
	viewer := " --relay " + pool.URL + "/ --token-file " + tokenFile
	for line, want := range map[string]int{
		"status" + viewer: 0, "tokens list" + viewer: 0,
		"hosts drain absent": 1, "tenants set acme --weight 0": 1, "usage --from yesterday": 1, "hosts list --state up": 1,
		"tenants set acme": 2, "tokens create": 2, "hosts list --token-file " + tokenFile: 2, "profile --platform web": 2,
		"hosts drain mac1" + viewer: 3, "tokens create --role admin" + viewer: 3, "status --relay " + pool.URL: 3,
		"status --data-dir " + t.TempDir(): 4, "tokens list --data-dir " + t.TempDir(): 4,
	} {
		if result := pool.TryAdmin(t, strings.Fields(line)...); result.Code != want || (want != 0) != (result.Stdout == "") {
			t.Errorf("%s: want exit code %d, got %s", line, want, result)
		}
	}
}

func adminTellsFailuresApart(t *testing.T, pool *harness.Pool) {
	host := pool.Hosts[0]
	reasonOnceOffline := func() string {
		pool.WaitHost(t, "mac1", "offline")
		return harness.AdminJSON[[]protocol.HostInfo](t, pool.Relay, "hosts", "list")[0].Reason
	}
	host.Signal(syscall.SIGSTOP)
	frozen := reasonOnceOffline()
	host.Signal(syscall.SIGCONT)
	pool.WaitHost(t, "mac1", "ready")
	host.Kill()
	if closed := reasonOnceOffline(); !strings.Contains(frozen, "silent") || closed == "" || frozen == closed {
		t.Errorf("a frozen host reads %q, and a killed one %q", frozen, closed)
	}
	pool.Admin(t, "hosts", "remove", "mac1")
	adminShows(t, pool.Relay, `^\[\]\n$`, "hosts", "list", "--json")
}

func TestTokenCommandsFindThePool(t *testing.T) {
	t.Parallel()
	for name, databaseURL := range map[string]func(*testing.T) string{
		"sqlite":   func(*testing.T) string { return "" },
		"postgres": func(t *testing.T) string { return storetest.StartPostgres(t).URL },
	} {
		t.Run(name, func(t *testing.T) {
			relay := harness.StartRelay(t, harness.RelayConfig{DatabaseURL: databaseURL(t)})
			// While the relay runs, its data directory is enough.
			whileUp := relay.NewToken(t, "--role", "viewer", "--database-url", "")
			relay.Kill()
			whileDown := relay.NewToken(t, "--role", "viewer")
			revoked := relay.NewToken(t, "--role", "viewer", "--note", "short-lived")
			tokens := harness.AdminJSON[[]protocol.TokenInfo](t, relay, "tokens", "list")
			relay.Admin(t, "tokens", "revoke", tokens[slices.IndexFunc(tokens, func(t protocol.TokenInfo) bool { return t.Note != "" })].ID)
			relay.Restart(t)
			for token, want := range map[string]int{whileUp: 0, whileDown: 0, revoked: 3} {
				if result := relay.TryAdmin(t, "status", "--relay", relay.URL, "--token", token); result.Code != want {
					t.Errorf("want exit code %d, got %s", want, result)
				}
			}
		})
	}
}
