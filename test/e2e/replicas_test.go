package e2e

import (
	"bytes"
	"database/sql"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/harness"
)

// replicaSet is relays on one database, behind a balancer.
type replicaSet struct {
	relays []*harness.Relay
	url    string
}

// startReplicaSet starts a replica for each URL, all of which lead to one database.
func startReplicaSet(t *testing.T, databaseURLs ...string) replicaSet {
	t.Helper()
	var set replicaSet
	var addrs []string
	for i, databaseURL := range databaseURLs {
		relay := harness.StartRelay(t, harness.RelayConfig{Name: fmt.Sprint("replica ", i), DatabaseURL: databaseURL})
		set.relays, addrs = append(set.relays, relay), append(addrs, relay.Addr)
	}
	set.url = harness.StartBalancer(t, addrs...)
	return set
}

// holder returns the replica that was the last to take a host's tunnel.
func (s replicaSet) holder(t *testing.T) *harness.Relay {
	t.Helper()
	at := slices.IndexFunc(s.relays, func(r *harness.Relay) bool {
		return !r.Exited() && strings.Count(r.Logs(), "host.online") > strings.Count(r.Logs(), "host.offline")
	})
	if at < 0 {
		t.Fatal("no replica has the tunnel")
	}
	return s.relays[at]
}

func (s replicaSet) other(than *harness.Relay) *harness.Relay {
	return s.relays[slices.IndexFunc(s.relays, func(r *harness.Relay) bool { return r != than })]
}

func through(lease harness.Lease, baseURL string) harness.Lease {
	lease.Client.URL = baseURL
	return lease
}

// screenshotInFlight starts a screenshot and returns once the device is in the middle of it.
func screenshotInFlight(t *testing.T, lease harness.Lease, host *harness.Host) (finish func()) {
	t.Helper()
	device, before, replies := host.Android[0], len(host.Calls("screencap")), make(chan harness.Reply, 1)
	device.Hold()
	go func() {
		reply, err := lease.Client.TryCall(t.Context(), "command", lease.Params("screenshot", "shot.png"))
		if err != nil {
			t.Error(err)
		}
		replies <- reply
	}()
	harness.Eventually(t, "the screenshot to begin", device.Held)
	return func() {
		t.Helper()
		device.Resume()
		(<-replies).OK(t)
		if taken := len(host.Calls("screencap")) - before; taken != 1 {
			t.Errorf("the device took %d screenshots", taken)
		}
	}
}

func TestReplicasServeOnePool(t *testing.T) {
	t.Parallel()
	postgres := storetest.StartPostgres(t)
	set := startReplicaSet(t, postgres.URL, postgres.URL, postgres.URL)
	host := set.relays[0].StartHost(t, harness.NewMac(t, harness.MacConfig{Android: 1}), harness.HostConfig{URL: set.url})
	client := set.relays[1].Client(t, harness.DefaultTenant)
	client.URL = set.url

	t.Run("a whole job, each request on the next replica", func(t *testing.T) {
		job, build := set.relays[2].NewJob(t, harness.JobConfig{URL: set.url}), harness.APK(t, "com.example.demo", 1<<20)
		job.ConnectProxy(t)
		job.Run(t, "install", build.ID, build.Path, "--platform", "android")
		job.Run(t, "open", build.ID)
		job.Run(t, "screenshot", "shot.png")
		if device := host.Android[0]; device.Build(build.ID) != build.Sum || !bytes.Equal(job.Read(t, "shot.png"), device.Screenshot()) {
			t.Error("the build or the screenshot did not arrive whole")
		}
		job.Run(t, "close")
	})

	lease := client.Allocate(t, nil)
	lease.Command(t, "open", "com.android.settings").OK(t)

	t.Run("a command outlives the replica that had its host", func(t *testing.T) {
		holder := set.holder(t)
		finish := screenshotInFlight(t, through(lease, set.other(holder).URL), host)
		holder.Kill()
		finish()
		holder.Restart(t)
	})

	t.Run("a rolling restart fails no command", func(t *testing.T) {
		for _, relay := range set.relays {
			finish := screenshotInFlight(t, through(lease, relay.URL), host)
			relay.Signal(syscall.SIGTERM)
			relay.WaitFor(t, "stopping")
			lease.Command(t, "session_list").OK(t)
			finish()
			if result := relay.Wait(t); result.Code != 0 {
				t.Errorf("the replica ended with %v", result)
			}
			relay.Restart(t)
		}
	})

	t.Run("live leases work while PostgreSQL is away", func(t *testing.T) {
		postgres.Stop()
		for _, relay := range set.relays {
			refusal := through(lease, relay.URL).Client.Call(t, "lease.allocate", client.Allocation(nil)).Refused(t, "COMMAND_FAILED", "STORE_UNAVAILABLE")
			if !refusal.Retriable {
				t.Errorf("not retriable: %+v", refusal)
			}
			through(lease, relay.URL).Command(t, "appstate").OK(t)
			through(lease, relay.URL).Client.Do(t, http.MethodGet, "/readyz", "").OK(t)
		}
		postgres.Start()
		harness.Eventually(t, "the release to be stored", func() bool { return lease.Release(t).Error == nil })
	})

	t.Run("a release and a revocation hold everywhere", func(t *testing.T) {
		for _, relay := range set.relays {
			harness.Eventually(t, "the lease to be refused", func() bool {
				failure := through(lease, relay.URL).Heartbeat(t).Error
				return failure != nil && failure.Code == "UNAUTHORIZED"
			})
		}
		next := client.Allocate(t, nil)
		for _, token := range harness.AdminJSON[[]protocol.TokenInfo](t, set.relays[0], "tokens", "list") {
			if token.Tenant == harness.DefaultTenant {
				set.relays[0].Admin(t, "tokens", "revoke", token.ID)
			}
		}
		for _, relay := range set.relays {
			relay.WaitIdle(t)
			harness.Eventually(t, "the token to be refused", func() bool {
				failure := through(next, relay.URL).Heartbeat(t).Error
				return failure != nil && failure.Details.Reason == "TOKEN_REVOKED"
			})
		}
	})

	t.Run("the hop takes no caller's token", func(t *testing.T) {
		client.Token = set.relays[0].RoleToken(t, "admin")
		if reply := client.Do(t, http.MethodGet, protocol.RoutePeer+"tunnel", ""); reply.Status != http.StatusUnauthorized && reply.Status != http.StatusForbidden {
			t.Errorf("got %s", reply)
		}
	})
}

func TestReplicaCutOffFromPostgresHandsOverItsHosts(t *testing.T) {
	t.Parallel()
	postgres := storetest.StartPostgres(t)
	address, err := url.Parse(postgres.URL)
	harness.Check(t, err)
	toDatabase := harness.StartLink(t, address.Host)
	set := startReplicaSet(t, strings.Replace(postgres.URL, address.Host, toDatabase.Addr(), 1), postgres.URL)
	unlucky, healthy := set.relays[0], set.relays[1]

	// The host can reach only the unlucky replica at first.
	healthy.Kill()
	host := unlucky.StartHost(t, harness.NewMac(t, harness.MacConfig{Android: 1}), harness.HostConfig{URL: set.url})
	healthy.Restart(t)
	lease := through(unlucky.Client(t, harness.DefaultTenant).Allocate(t, nil), healthy.URL)
	lease.Command(t, "open", "com.android.settings").OK(t)

	toDatabase.BlackHole()
	healthy.WaitFor(t, "host.online")
	lease.Command(t, "press", "10", "10").OK(t)
	if taps := host.Android[0].Taps(); taps != 1 {
		t.Errorf("%d taps", taps)
	}
	if reply := through(lease, unlucky.URL).Client.Do(t, http.MethodGet, "/readyz", ""); reply.Status != http.StatusServiceUnavailable {
		t.Errorf("the replica that is cut off is ready: %s", reply)
	}
	toDatabase.Restore()
	harness.Eventually(t, "the replica to serve again", func() bool { return through(lease, unlucky.URL).Command(t, "appstate").Error == nil })
}

func TestPoolIsRestoredAndMovedToPostgres(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	lease := pool.Client(t, harness.DefaultTenant).Allocate(t, nil)
	lease.Command(t, "open", "com.android.settings").OK(t)
	pool.Admin(t, "tenants", "set", "beta", "--max-leases", "7")
	expectSamePool := func(relay *harness.Relay) {
		t.Helper()
		lease.Command(t, "snapshot").OK(t)
		if history := relay.Admin(t, "events"); !strings.Contains(history, "lease.granted") || !strings.Contains(history, "max leases 7") {
			t.Errorf("the history is not whole:\n%s", history)
		}
	}

	backup, restoredDir := filepath.Join(t.TempDir(), "monday.db"), t.TempDir()
	pool.Admin(t, "database", "backup", backup)
	pool.Kill()
	harness.Check(t, os.Rename(backup, filepath.Join(restoredDir, "relay.db")))
	restored := harness.StartRelay(t, harness.RelayConfig{DataDir: restoredDir, Listen: pool.Addr})
	expectSamePool(restored)

	postgres := storetest.StartPostgres(t)
	if result := restored.TryAdmin(t, "database", "move", "--database-url", postgres.URL); !strings.Contains(result.Stderr, "another relay is running") {
		t.Errorf("a move under a running relay: %v", result)
	}
	restored.Stop(t)
	restored.Admin(t, "database", "move", "--database-url", postgres.URL)
	moved := harness.StartRelay(t, harness.RelayConfig{DatabaseURL: postgres.URL, Listen: pool.Addr})
	expectSamePool(moved)
	lease.Release(t).OK(t)
	moved.WaitIdle(t)

	moved.Stop(t)
	db, err := sql.Open("pgx", postgres.URL)
	harness.Check(t, err)
	defer db.Close()
	_, err = db.ExecContext(t.Context(), `INSERT INTO migrations (version) VALUES (9999)`)
	harness.Check(t, err)
	if result := harness.Exec(t, moved.Command); result.Code == 0 || !strings.Contains(result.Stderr, "upgrade device-relay") {
		t.Errorf("a newer schema: %v", result)
	}
}

func TestDamagedDatabaseIsReported(t *testing.T) {
	t.Parallel()
	relay := harness.StartRelay(t, harness.RelayConfig{})
	relay.Stop(t)
	path := filepath.Join(relay.DataDir, "relay.db")
	stored, err := os.ReadFile(path)
	harness.Check(t, err)
	const pageSize = 4096
	copy(stored[pageSize:], bytes.Repeat([]byte("damage"), len(stored)))
	harness.Check(t, os.WriteFile(path, stored, 0o600))
	if result := harness.Exec(t, relay.Command); result.Code == 0 || !strings.Contains(result.Stderr, path) || !strings.Contains(result.Stderr, "malformed") {
		t.Errorf("got %v", result)
	}
}
