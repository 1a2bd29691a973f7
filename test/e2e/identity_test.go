package e2e

import (
	"bytes"
	"context"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/device-relay/device-relay/hostagent"
	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/harness"
)

func idOfToken(t *testing.T, token string) string {
	t.Helper()
	var claims jwt.RegisteredClaims
	_, _, err := jwt.NewParser().ParseUnverified(token, &claims)
	harness.Check(t, err)
	return claims.ID
}

// clientWith returns a client of the default tenant with this token.
func clientWith(t *testing.T, relay *harness.Relay, token string) harness.Client {
	t.Helper()
	client := relay.Client(t, harness.DefaultTenant)
	client.Token = token
	return client
}

func listDevicesAs(t *testing.T, client harness.Client) harness.Reply {
	t.Helper()
	return client.Call(t, "command", harness.Params{"command": "devices"})
}

// The host, the caller and the admin are each on a replica that has to hear from another.
func TestRevocationAndRemovalHoldOnEveryReplica(t *testing.T) {
	t.Parallel()
	// The certificate does not name localhost, at which the first replica dials the second.
	certificate := harness.NewSelfSigned(t, "relay.test")
	config := harness.RelayConfig{DatabaseURL: storetest.StartPostgres(t).URL, Flags: certificate.Flags(), HTTP: certificate.HTTP}
	front := harness.StartRelay(t, config)
	config.Name, config.Listen = "back", harness.FreeAddr(t)
	config.Flags = append(config.Flags, "--advertise-url", "https://"+strings.Replace(config.Listen, "127.0.0.1", "localhost", 1))
	pool := harness.StartRelay(t, config).StartHosts(t, harness.HostConfig{Flags: []string{"--ca-file", certificate.CertFile}}, harness.MacConfig{Android: 2})
	front.WaitHost(t, "mac1", "ready")

	spared := front.Client(t, harness.DefaultTenant).Allocate(t, nil)
	doomed := clientWith(t, front, pool.NewToken(t, "--tenant", harness.DefaultTenant))
	lease := doomed.Allocate(t, nil)
	lease.Command(t, "open", "com.android.settings").OK(t)
	device := pool.DeviceOf(t, lease.Run)
	device.Hold()
	replies := make(chan harness.Reply, 2)
	send := func(method string, params harness.Params) {
		ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
		defer cancel()
		reply, _ := doomed.TryCall(ctx, method, params) // no reply is no refusal either
		replies <- reply
	}
	go send("command", lease.Params("press", "10", "10"))
	go send("lease.allocate", doomed.Allocation(nil))
	harness.Eventually(t, "a command and an allocate in flight", func() bool {
		return device.Held() && len(harness.AdminJSON[[]struct{}](t, front, "queue", "list")) == 1
	})

	pool.Admin(t, "tokens", "revoke", idOfToken(t, doomed.Token))
	revoked := time.Now()
	for range 2 {
		(<-replies).Refused(t, "UNAUTHORIZED", "")
	}
	t.Logf("the requests ended %v after the revocation", time.Since(revoked))
	device.Resume()
	// This replica may hear of the lease's end a moment before it hears of the revocation.
	harness.Eventually(t, "the token itself to be refused", func() bool {
		return lease.Heartbeat(t).Refused(t, "UNAUTHORIZED", "").Details.Reason == "TOKEN_REVOKED"
	})
	lease.Client = spared.Client
	harness.Eventually(t, "the lease to end", func() bool { return lease.Heartbeat(t).Error != nil })
	t.Logf("the lease ended %v after the revocation", time.Since(revoked))
	spared.Command(t, "open", "com.android.settings").OK(t)

	front.Admin(t, "hosts", "remove", "mac1")
	pool.Hosts[0].WaitFor(t, `(?i)removed|no longer in the pool`)
	harness.Eventually(t, "the removed host's lease to end", func() bool { return spared.Heartbeat(t).Error != nil })
	if hosts := harness.AdminJSON[[]harness.ListedHost](t, pool.Relay, "hosts", "list"); len(hosts) != 0 {
		t.Errorf("after the removal the hosts are %+v", hosts)
	}
}

func TestKeyRotationAndRetirement(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	old := pool.Client(t, harness.DefaultTenant)
	lease := old.Allocate(t, nil)

	pool.Admin(t, "keys", "rotate")
	fresh := clientWith(t, pool.Relay, pool.NewToken(t, "--tenant", harness.DefaultTenant))
	listDevicesAs(t, fresh).OK(t)
	lease.Command(t, "open", "com.android.settings").OK(t)

	// The host shows its old credential on this connect, and is given one under the new key.
	stored := func() []byte {
		text, err := os.ReadFile(filepath.Join(pool.Hosts[0].StateDir, hostagent.CredentialFile))
		harness.Check(t, err)
		return text
	}
	before := stored()
	pool.Restart(t)
	harness.Eventually(t, "the host to renew its credential", func() bool { return !bytes.Equal(stored(), before) })
	lease.Heartbeat(t).OK(t)

	pool.Admin(t, "keys", "retire")
	pool.WaitIdle(t)
	listDevicesAs(t, old).Refused(t, "UNAUTHORIZED", "TOKEN_INVALID")
	pool.Restart(t)
	fresh.Allocate(t, nil).Command(t, "open", "com.android.settings").OK(t)

	if result := pool.TryAdmin(t, "keys", "rotate", "--data-dir", t.TempDir()); result.Code == 0 || !strings.Contains(result.Stderr, "--data-dir") {
		t.Errorf("rotating where there is no pool gave %v", result)
	}
}

func TestConnectSetsItselfUpFromTheRelay(t *testing.T) {
	t.Parallel()
	addr := harness.FreeAddr(t)
	relay := harness.StartRelay(t, harness.RelayConfig{Listen: addr, Flags: []string{"--public-url", "http://" + addr + "/pool"}})
	pool := relay.StartHosts(t, harness.HostConfig{}, harness.MacConfig{Android: 1})
	job := pool.NewJob(t, harness.JobConfig{Env: []string{"AGENT_DEVICE_CLOUD_BASE_URL=http://" + addr}})
	job.Env = slices.DeleteFunc(job.Env, func(entry string) bool { return strings.HasPrefix(entry, "AGENT_DEVICE_DAEMON_BASE_URL=") })

	job.Run(t, "connect")
	job.Run(t, "open", "com.android.settings", "--platform", "android")
	if leases := pool.Leases(t); len(leases) != 1 || leases[0].Tenant != harness.DefaultTenant || !strings.HasPrefix(leases[0].Run, "cloud-") {
		t.Errorf("the leases are %+v", leases)
	}
	job.Run(t, "screenshot", "shot.png")
	if !bytes.Equal(job.Read(t, "shot.png"), pool.Hosts[0].Android[0].Screenshot()) {
		t.Error("the screenshot is not the device's")
	}
	job.Run(t, "disconnect")
	pool.WaitIdle(t)

	if reply := clientWith(t, relay, "wrong").Do(t, http.MethodGet, "/api/control-plane/connection-profile", ""); reply.Status != http.StatusUnauthorized {
		t.Errorf("a wrong token got %v", reply)
	}
}
