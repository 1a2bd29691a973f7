package e2e

import (
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/device-relay/device-relay/test/harness"
)

func TestKilledRelayForgetsNothingThatItAcknowledged(t *testing.T) {
	t.Parallel()
	const grace = 5 * time.Second
	r := startFaultRig(t, "--host-grace", grace.String())
	type listedToken struct {
		ID string `json:"id"`
	}
	tokens := func() []listedToken { return harness.AdminJSON[[]listedToken](t, r.relay, "tokens", "list") }
	older, revoked := tokens(), r.lease.Client
	revoked.Token = r.relay.NewToken(t, "--tenant", "acme")
	added := slices.DeleteFunc(tokens(), func(token listedToken) bool { return slices.Contains(older, token) })
	tap := r.holdTap(t)
	r.relay.Admin(t, "tokens", "revoke", added[0].ID)
	r.relay.Admin(t, "hosts", "drain", r.host.Name)

	r.relay.Kill()
	tap.wantNoAnswer(t)
	r.device.Resume()
	time.Sleep(grace + time.Second) // the relay's own absence must not count against the host
	r.relay.Restart(t)

	r.relay.WaitHost(t, r.host.Name, "draining")
	tap.wantRunOnce(t)
	r.wantSessionAlive(t)
	revoked.Call(t, "lease.heartbeat", harness.Params{"leaseId": r.lease.ID}).Refused(t, "UNAUTHORIZED", "")

	r.lease.Release(t).OK(t)
	r.relay.Kill()
	r.relay.Restart(t)
	r.lease.Heartbeat(t).Refused(t, "UNAUTHORIZED", "LEASE_NOT_FOUND")
	r.relay.WaitIdle(t)
}

func TestStoppingRelay(t *testing.T) {
	t.Parallel()
	r := startFaultRig(t, "--shutdown-grace", harness.Patience.String())
	wantCleanExit := func(t *testing.T, result harness.Result) {
		t.Helper()
		if result.Code != 0 {
			t.Errorf("the relay ended with %v", result)
		}
	}

	t.Run("finishes the commands in flight", func(t *testing.T) {
		tap := r.holdTap(t)
		r.relay.Signal(syscall.SIGTERM)
		harness.Eventually(t, "the relay to turn new callers away", func() bool {
			reply, err := r.lease.Client.Send(t.Context(), http.MethodGet, "/readyz", nil)
			return err != nil || reply.Status != http.StatusOK
		})
		r.device.Resume()
		tap.wantAnswer(t)
		wantCleanExit(t, r.relay.Wait(t))
	})

	r.relay.Command.Args = append(r.relay.Command.Args, "--shutdown-grace", "500ms")
	r.relay.Restart(t)
	r.wantSessionAlive(t)

	t.Run("waits neither for a long command nor for a frozen host", func(t *testing.T) {
		tap := r.holdTap(t)
		r.host.Signal(syscall.SIGSTOP)
		wantCleanExit(t, r.relay.Stop(t))
		tap.wantNoAnswer(t)
		r.host.Signal(syscall.SIGCONT)
		r.device.Resume()
		r.relay.Restart(t)
		r.host.WaitReady(t)
		tap.wantRunOnce(t)
		r.wantSessionAlive(t)
	})

	t.Run("is not joined by a second on its directory", func(t *testing.T) {
		second := r.relay.TryAdmin(t, "serve", "--listen", "127.0.0.1:0")
		if second.Code == 0 || !strings.Contains(second.Stderr, r.relay.DataDir) {
			t.Errorf("want a refusal that names the directory, got %v", second)
		}
		r.wantSessionAlive(t)
	})
}

func TestLossOnTheHostEndsTheLeaseAndReturnsTheDevice(t *testing.T) {
	t.Parallel()
	r := startFaultRig(t)

	t.Run("the daemon dies", func(t *testing.T) {
		tap := r.holdTap(t)
		for _, daemon := range r.host.Daemons() {
			daemon.Kill()
		}
		tap.wantNoAnswer(t)
		r.device.Resume()
		r.relay.WaitIdle(t)
		if tap.reply.Error == nil || tap.reply.Error.Retriable {
			t.Errorf("a command whose outcome is unknown must not invite a retry: %v", tap.reply)
		} else if tap.reply.Error.Details.Reason != "LEASE_ENDED" {
			r.wantEndTold(t, "daemon")
		}
		tap.wantRunOnce(t)
		r.begin(t)
	})

	t.Run("the host agent dies and comes back", func(t *testing.T) {
		r.device.Install("com.example.leftover", "sum")
		orphans := r.host.Daemons()
		r.host.Kill()
		r.host.Restart(t)
		r.relay.WaitIdle(t)
		r.wantEndTold(t, "host")
		harness.Eventually(t, "the old daemons to be stopped", func() bool {
			return !slices.ContainsFunc(r.host.Daemons(), func(d harness.Daemon) bool { return slices.Contains(orphans, d) })
		})
		if r.begin(t); r.device.Build("com.example.leftover") != "" {
			t.Error("the next lease found the last one's app")
		}
	})

	t.Run("the host stays away past the grace", func(t *testing.T) {
		r.device.Install("com.example.leftover", "sum")
		r.relay.Command.Args = append(r.relay.Command.Args, "--host-grace", "5s")
		r.relay.Restart(t)
		tap := r.holdTap(t)
		r.link.Refuse()
		tap.wantNoAnswer(t)
		tap.reply.Refused(t, "UNAUTHORIZED", "LEASE_ENDED")
		r.device.Resume()
		r.link.Restore()
		r.host.WaitReady(t)
		if r.begin(t); r.device.Build("com.example.leftover") != "" {
			t.Error("the next lease found the last one's app")
		}
		tap.wantRunOnce(t)
	})
}
