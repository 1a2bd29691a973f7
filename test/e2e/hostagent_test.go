package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
)

// openedLease returns a lease that has used its device, and the daemon that serves it.
func openedLease(t *testing.T, pool *harness.Pool) (harness.Lease, harness.Daemon) {
	t.Helper()
	before := pool.Hosts[0].Daemons()
	lease := pool.Client(t, "acme").Allocate(t, harness.Params{"platform": "android"})
	lease.Command(t, "open", "com.android.settings").OK(t)
	added := slices.DeleteFunc(pool.Hosts[0].Daemons(), func(d harness.Daemon) bool { return slices.Contains(before, d) })
	if len(added) != 1 {
		t.Fatalf("the lease started the daemons %v", added)
	}
	return lease, added[0]
}

// wantLeaseEnded waits for the device to come back, and checks what the holder is told and what is left.
func wantLeaseEnded(t *testing.T, pool *harness.Pool, lease harness.Lease, daemon harness.Daemon, cause string) {
	t.Helper()
	pool.WaitIdle(t)
	if failure := lease.Heartbeat(t).Refused(t, "UNAUTHORIZED", "LEASE_ENDED"); !strings.Contains(failure.Message, cause) {
		t.Errorf("the holder is told %q, want %q", failure.Message, cause)
	}
	if _, err := os.Stat(filepath.Dir(daemon.StateDir)); err == nil || slices.Contains(pool.Hosts[0].Daemons(), daemon) {
		t.Error("the lease's daemon or its files are still there")
	}
}

// The steps share one host, and each leaves it ready for the next.
func TestAHostRecoversFromTheDeathOfEachOfItsParts(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	host := pool.Hosts[0]
	device := host.Android[0]

	t.Run("a lease's daemon, during a command", func(t *testing.T) {
		lease, daemon := openedLease(t, pool)
		device.Hold()
		defer device.Resume()
		answered := make(chan harness.Reply)
		go func() {
			reply, _ := lease.Client.TryCall(t.Context(), "command", lease.Params("press", "180", "270"))
			answered <- reply
		}()
		harness.Eventually(t, "the tap to begin", device.Held)
		daemon.Kill()
		// The lease's end may overtake the command's own error.
		if reply := <-answered; !strings.Contains(reply.String(), "daemon stopped") || len(host.Calls("input tap")) != 1 {
			t.Errorf("got %v after the taps %q", reply, host.Calls("input tap"))
		}
		pool.WaitIdle(t)
		if logs, _ := filepath.Glob(filepath.Join(host.StateDir, "logs", "*.log")); len(logs) != 1 {
			t.Errorf("the kept logs are %v", logs)
		}
	})
	t.Run("the listing daemon", func(t *testing.T) {
		listing := host.Daemons()[0]
		lease, _ := openedLease(t, pool)
		listing.Kill()
		harness.Eventually(t, "the reason in the history", func() bool {
			return strings.Contains(pool.Admin(t, "events"), "daemon is not answering")
		})
		host.WaitReady(t)
		lease.Command(t, "appstate").OK(t)
		lease.Release(t).OK(t)
		pool.WaitIdle(t)
	})
	t.Run("the host agent", func(t *testing.T) {
		lease, daemon := openedLease(t, pool)
		device.Install("com.example.left", "sum")
		host.Kill()
		if left := host.Daemons(); len(left) != 2 {
			t.Fatalf("the killed agent left %v", left)
		}
		host.Restart(t)
		wantLeaseEnded(t, pool, lease, daemon, "host agent was restarted")
		if len(host.Daemons()) != 1 || slices.Contains(device.Apps(), "com.example.left") {
			t.Errorf("the host runs %v, and the device has %v", host.Daemons(), device.Apps())
		}
		if hosts := harness.AdminJSON[[]harness.ListedHost](t, pool.Relay, "hosts", "list"); len(hosts) != 1 {
			t.Errorf("the join token was used again: %v", hosts)
		}
	})
	t.Run("an impatient owner", func(t *testing.T) {
		lease, daemon := openedLease(t, pool)
		host.Signal(syscall.SIGTERM)
		pool.WaitHost(t, host.Name, "draining")
		lease.Command(t, "appstate").OK(t)
		host.Signal(syscall.SIGTERM)
		host.Succeed(t)
		wantLeaseEnded(t, pool, lease, daemon, "host agent was stopped")
		if left := host.Daemons(); len(left) > 0 {
			t.Errorf("the stopped agent left %v", left)
		}
	})
}

func TestAStoppingHostWaitsForItsLeases(t *testing.T) {
	t.Parallel()
	pool := harness.StartRelay(t, harness.RelayConfig{}).
		StartHosts(t, harness.HostConfig{Flags: []string{"--drain-timeout", "1h"}}, harness.MacConfig{Android: 2})
	host := pool.Hosts[0]
	lease, _ := openedLease(t, pool)
	host.Signal(syscall.SIGTERM)
	pool.WaitHost(t, host.Name, "draining")
	other := pool.Client(t, "acme")
	other.Call(t, "lease.allocate", other.Allocation(harness.Params{"waitMs": 0})).Refused(t, "DEVICE_IN_USE", "")
	lease.Release(t).OK(t)
	host.Succeed(t)

	host.Command.Args = append(host.Command.Args, "--drain-timeout", "10ms")
	host.Restart(t)
	host.WaitReady(t)
	lease, daemon := openedLease(t, pool)
	host.Signal(syscall.SIGTERM)
	host.Succeed(t)
	wantLeaseEnded(t, pool, lease, daemon, "host agent was stopped")
}

func TestAHostSaysWhatKeepsItOutOfThePool(t *testing.T) {
	t.Parallel()
	relay, mac := harness.StartRelay(t, harness.RelayConfig{}), harness.NewMac(t, harness.MacConfig{Android: 1})
	for want, config := range map[string]harness.HostConfig{
		"tokens create --role host":   {JoinToken: "nonsense"},
		"npm install -g agent-device": {Flags: []string{"--agent-device", filepath.Join(mac.Dir, "absent")}},
		"0.19.3 is too old":           {Flags: []string{"--agent-device", harness.AgentDevice(t, harness.V0_19)}},
		"set it on the relay":         {Env: []string{"AGENT_DEVICE_LEASE_TTL_MS=60000"}},
		"must be a whole number":      {Env: []string{"AGENT_DEVICE_MAX_SIMULATOR_LEASES=two"}},
	} {
		config.NoWait = true
		if result := relay.StartHost(t, mac, config).Wait(t); result.Code == 0 || !strings.Contains(result.Stderr, want) {
			t.Errorf("want a failure with %q, got %v", want, result)
		}
	}

	token := relay.RoleToken(t, "host")
	relay.Stop(t)
	host := relay.StartHost(t, mac, harness.HostConfig{JoinToken: token, NoWait: true})
	host.WaitFor(t, `cannot reach the relay.*hostagent doctor`)
	relay.Restart(t)
	host.WaitReady(t)

	relay.Admin(t, "hosts", "remove", host.Name)
	if result := host.Wait(t); result.Code != 3 || !strings.Contains(result.Stderr, "removed from the pool") || len(mac.Daemons()) > 0 {
		t.Errorf("the removed host left %v and ended with %v", mac.Daemons(), result)
	}
	host.Restart(t)
	host.WaitReady(t)
}

func TestTheCLIReadsItsAppsLogAndItsTestResults(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	job := pool.NewJob(t, harness.JobConfig{})
	job.Connect(t, harness.Profile{Platform: "android"})
	job.Run(t, "open", "com.android.settings")
	job.Run(t, "logs", "mark", "checkout begins")
	path, _, _ := strings.Cut(job.Run(t, "logs", "path"), "\n")
	if log, err := os.ReadFile(path); filepath.Dir(path) != job.Dir || !strings.Contains(string(log), "checkout begins") {
		t.Errorf("%s holds %q, %v", path, log, err)
	}
	job.Run(t, "close")

	script := job.Write(t, "smoke.ad", "context platform=android\nopen com.android.settings\nscreenshot\nclose\n")
	job.Run(t, "test", "smoke.ad", "--artifacts-dir", "results")
	results, _ := filepath.Glob(job.Path("results/*/*/attempt-1/result.txt"))
	if len(results) != 1 {
		t.Fatalf("the results are %v", results)
	}
	if text, _ := os.ReadFile(results[0]); !strings.Contains(string(text), "file: "+script+"\n") {
		t.Errorf("the result is:\n%s", text)
	}
}
