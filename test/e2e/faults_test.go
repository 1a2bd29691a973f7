package e2e

import (
	"context"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

// faultRig is a job under way: a lease with an open app, on a host that reaches
// its relay through a link that can be broken.
type faultRig struct {
	relay  *harness.Relay
	link   *badlink.Link
	host   *harness.Host
	device standin.Device
	lease  harness.Lease
}

func startFaultRig(t *testing.T, relayFlags ...string) *faultRig {
	t.Helper()
	r := &faultRig{relay: harness.StartRelay(t, harness.RelayConfig{Flags: relayFlags})}
	r.link = harness.StartLink(t, r.relay.Addr)
	r.host = r.relay.StartHost(t, harness.NewMac(t, harness.MacConfig{Android: 1}), harness.HostConfig{URL: r.link.URL()})
	r.device = r.host.Android[0]
	r.begin(t)
	return r
}

// begin takes the device and opens an app.
func (r *faultRig) begin(t *testing.T) {
	t.Helper()
	r.lease = r.relay.Client(t, "acme").Allocate(t, nil)
	r.lease.Command(t, "open", "com.android.settings").OK(t)
}

// cli runs the real client under the rig's lease.
func (r *faultRig) cli(t *testing.T, args ...string) (*harness.Job, *harness.Process) {
	t.Helper()
	job := r.relay.NewJob(t, harness.JobConfig{})
	return job, job.Start(t, append(args,
		"--tenant", r.lease.Tenant, "--run-id", r.lease.Run, "--lease-id", r.lease.ID, "--session-isolation", "tenant")...)
}

// heldTap is a tap that has reached the device, which is not yet done with it.
type heldTap struct {
	rig *faultRig
	// before counts the taps that the device had been sent.
	before int

	done  chan struct{}
	reply harness.Reply
	err   error
}

func (r *faultRig) tapsSent() int { return len(r.host.Calls("input tap")) }

func (r *faultRig) holdTap(t *testing.T) *heldTap {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*harness.Patience)
	tap := &heldTap{rig: r, before: r.tapsSent(), done: make(chan struct{})}
	r.device.Hold()
	go func() {
		defer close(tap.done)
		defer cancel()
		tap.reply, tap.err = r.lease.Client.TryCall(ctx, "command", r.lease.Params("press", "10", "10"))
	}()
	harness.Eventually(t, "the tap to reach the device", func() bool {
		select {
		case <-tap.done:
			t.Fatalf("the tap ended early with %v: %v", tap.reply, tap.err)
		default:
		}
		return r.device.Held()
	})
	return tap
}

// wantAnswer waits for the tap to succeed, having run once.
func (tap *heldTap) wantAnswer(t *testing.T) {
	t.Helper()
	<-tap.done
	harness.Check(t, tap.err)
	tap.reply.OK(t)
	tap.wantRunOnce(t)
}

// wantNoAnswer waits for the tap to end without a result.
func (tap *heldTap) wantNoAnswer(t *testing.T) {
	t.Helper()
	if <-tap.done; tap.err == nil && tap.reply.Error == nil {
		t.Errorf("an unfinished tap was answered with %v", tap.reply)
	}
}

func (tap *heldTap) wantRunOnce(t *testing.T) {
	t.Helper()
	if sent := tap.rig.tapsSent() - tap.before; sent != 1 {
		t.Errorf("the device was sent the tap %d times", sent)
	}
}

// wantSessionAlive shows that the lease still has its device, its daemon and its session.
func (r *faultRig) wantSessionAlive(t *testing.T) {
	t.Helper()
	r.lease.Heartbeat(t).OK(t)
	// Unlike a snapshot, a press is refused without an open session.
	before := r.device.Taps()
	if r.lease.Command(t, "press", "10", "10").OK(t); r.device.Taps() != before+1 {
		t.Errorf("the device has had %d taps, want %d", r.device.Taps(), before+1)
	}
}

// wantEndTold shows that the holder hears why its lease ended before the CLI
// would be led to take another unawares.
func (r *faultRig) wantEndTold(t *testing.T, cause string) {
	t.Helper()
	for _, reason := range []string{"LEASE_ENDED", "LEASE_NOT_FOUND"} {
		if failure := r.lease.Heartbeat(t).Refused(t, "UNAUTHORIZED", reason); !strings.Contains(failure.Message, cause) {
			t.Errorf("%s says %q, want it to mention %q", reason, failure.Message, cause)
		}
	}
}
