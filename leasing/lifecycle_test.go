package leasing_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/device-relay/device-relay/leasing"
)

func TestRepeatsAndProposedIDs(t *testing.T) {
	w := newWorld(t)
	w.addDevices("a", emulator("1"))
	ask := func(tenant, proposed, key string) (string, bool) {
		lease, reused, err := w.Request(w.now, leasing.Request{Holder: leasing.Holder{Tenant: tenant, Run: "r"}, ProposedID: proposed, RepeatKey: key}, replica)
		w.check(err)
		return lease.ID, reused
	}
	if id, reused := ask("acme", "abc", "key"); id != "abc" || reused {
		t.Errorf("a proposed id: %s, %v", id, reused)
	}
	for _, repeat := range [][2]string{{"abc", ""}, {"", "key"}} {
		if id, reused := ask("acme", repeat[0], repeat[1]); id != "abc" || !reused {
			t.Errorf("repeat %q: %s, %v", repeat, id, reused)
		}
	}
	if id, reused := ask("beta", "abc", "key"); id == "abc" || reused {
		t.Error("another tenant got the lease")
	}
	w.release("abc")
	if id, reused := ask("acme", "abc", "key"); id == "abc" || reused {
		t.Error("an ended lease came back")
	}
}

func TestLeaseMovesUntilItIsUsed(t *testing.T) {
	w := newWorld(t)
	w.addDevices("a", simulators("iPhone 16", "18.2"))
	w.addDevices("b", emulator("1"))
	blocker, id := w.ask("beta", android()), w.ask("acme", leasing.Selector{})
	bind := func(selector leasing.Selector) error {
		_, err := w.Bind(w.now, id, selector, replica)
		w.settle()
		return err
	}
	if err := bind(leasing.Selector{ID: "nowhere"}); !isA[*leasing.NoMatchError](err) {
		t.Fatalf("a move to nowhere: %v", err)
	}
	w.expect(id, "a/ios-18.2-iPhone 16")
	w.check(bind(android()))
	w.expect(id, "waiting")
	w.expect(w.ask("gamma", ios()), "a/ios-18.2-iPhone 16")
	w.release(blocker)
	w.check(bind(android()))
	w.expect(id, "b/1")
	if err := bind(ios()); !isA[*leasing.PinnedError](err) {
		t.Fatalf("a used lease: %v", err)
	}
}

func TestIsolateLeavesOtherTenants(t *testing.T) {
	w := newWorld(t)
	w.addDevices("a", emulator("1"), emulator("2"))
	w.ask("beta", android())
	id := w.ask("acme", android())
	w.addDevices("b", emulator("1"), emulator("2"))
	for range 2 {
		_, err := w.Isolate(w.now, id, replica)
		w.check(err)
		w.settle()
	}
	w.expect(id, "b/1")
	w.expect(w.ask("gamma", android()), "a/2")
	w.expect(w.ask("gamma", android()), "waiting")
}

func TestExpiryTakeoverAndNotice(t *testing.T) {
	w := newWorld(t)
	w.addDevices("a", emulator("1"))
	id := w.ask("acme", android())
	lease, err := w.Bind(w.now, id, android(), replica)
	w.check(err)
	_, err = w.PutHold(w.now, lease.Handle, "me", "", time.Minute)
	w.check(err)
	if _, err := w.End(w.now, lease.Handle, leasing.CauseReleased, "test"); !errors.Is(err, leasing.ErrHeld) {
		t.Errorf("a release during a takeover: %v", err)
	}
	w.sweepAfter(lease.TTL + time.Minute)
	w.expect(id, "a/1")
	w.sweepAfter(time.Millisecond)
	w.expect(id, "cleaning")
	w.settle()

	w.Forget(w.now.Add(24 * time.Hour))
	if first, second := w.Tell(lease.Handle), w.Tell(lease.Handle); !first || second || w.Lease(id).Cause != leasing.CauseExpired {
		t.Errorf("told %v and %v of %+v", first, second, w.Lease(id))
	}
	w.Forget(w.now.Add(24 * time.Hour))
	if w.Lease(id) != nil || len(w.Tenants()) != 0 {
		t.Error("an old lease is still remembered")
	}
}

func TestLongestLease(t *testing.T) {
	w := newWorld(t)
	w.addDevices("a", emulator("1"))
	w.setTenant("acme", leasing.Tenant{LongestLease: time.Minute})
	id := w.ask("acme", android())
	w.sweepAfter(time.Minute + time.Second)
	if cause := w.Lease(id).Cause; cause != leasing.CauseTooLong {
		t.Fatalf("cause %q", cause)
	}
}

func TestHostAwayKeepsLeasesForItsGrace(t *testing.T) {
	w := newWorld(t)
	host := w.addDevices("a", emulator("1"))
	id := w.ask("acme", android())
	handle, oldEpoch := w.Lease(id).Handle, w.host(host).Epoch
	w.connect(host, nil)
	w.Disconnect(w.now, host, oldEpoch, "news of an older tunnel")
	if !w.host(host).Online() {
		t.Fatal("an old tunnel's end took the host offline")
	}

	w.disconnect(host)
	w.now = w.now.Add(time.Hour) // the relay was down
	w.Resume(w.now)
	w.sweepAfter(w.limits.HostGrace)
	w.expect(id, "a/1")
	w.sweepAfter(time.Second)
	w.expect(id, "ended")

	next := w.ask("beta", android())
	w.connect(host, nil, leasing.LeaseReport{Handle: handle, Phase: leasing.PhaseReady})
	w.settle()
	w.expect(next, "waiting")
	w.report(w.LeaseByHandle(handle), leasing.PhaseDone, "")
	w.settle()
	w.expect(next, "a/1")
}

func TestFailedStartsAreRetriedAndBenched(t *testing.T) {
	w := newWorld(t)
	host := w.addDevices("a", emulator("1"))
	failStart := func(id string) {
		w.Schedule(w.now)
		w.expect(id, "reserving")
		w.report(w.Lease(id), leasing.PhaseDone, "it would not boot")
	}
	lease, err := w.request("acme", android())
	w.check(err)
	for range 3 {
		failStart(lease.ID)
	}
	if ended := w.Lease(lease.ID); ended.Cause != leasing.CauseHostFailed || !strings.Contains(ended.Detail, "would not boot") {
		t.Fatalf("after three tries: %+v", ended)
	}
	if state, reason := w.host(host).Status(); state != leasing.HostUnhealthy || !strings.Contains(reason, "would not boot") {
		t.Fatalf("the host is %s: %s", state, reason)
	}

	next := w.ask("acme", android())
	w.expect(next, "waiting")
	w.sweepAfter(30 * time.Second)
	failStart(next)
	w.sweepAfter(30 * time.Second)
	if !w.host(host).Bench.Benched() {
		t.Error("the second bench is no longer than the first")
	}
	w.addDevices("b", emulator("1"))
	w.settle()
	w.expect(next, "b/1")
}

func TestStuckStartIsRetriedElsewhere(t *testing.T) {
	w := newWorld(t)
	w.addDevices("a", emulator("1"), emulator("2"))
	w.addDevices("b", emulator("1"))
	lease, err := w.request("acme", android())
	w.check(err)
	w.Schedule(w.now)
	w.sweepAfter(w.limits.StartTimeout + time.Second)
	w.settle()
	w.expect(lease.ID, "b/1")
}

func TestHostSpeaksForItsOwnLeasesOnly(t *testing.T) {
	w := newWorld(t)
	w.addDevices("a", emulator("1"))
	id := w.ask("acme", android())
	other := w.addDevices("b")
	w.connect(other, nil, leasing.LeaseReport{Handle: w.Lease(id).Handle, Phase: leasing.PhaseDone})
	w.expect(id, "a/1")
}

func TestHostsWithOneNameOrOneCredential(t *testing.T) {
	w := newWorld(t)
	id := w.addDevices("mac")
	if name := w.host(w.addDevices("mac")).Name; name != "mac-2" {
		t.Errorf("the second is called %q", name)
	}
	_, err := w.Connect(w.now, id, "copy", replica, 0)
	w.check(err)
	if _, err := w.Connect(w.now, id, "instance", replica, 0); !errors.Is(err, leasing.ErrHostDuplicate) {
		t.Errorf("the displaced one dials: %v", err)
	}
	w.disconnect(id)
	w.connect(id, nil)
}

func TestRemovedHostEndsLeasesAndWaits(t *testing.T) {
	w := newWorld(t)
	host := w.addDevices("a", emulator("1"))
	holder, waiter := w.ask("acme", android()), w.ask("acme", android())
	w.check(w.Remove(w.now, host, "test"))
	if h, q := w.Lease(holder).Cause, w.Lease(waiter).Cause; h != leasing.CauseAdmin || q != leasing.CauseUnservable || len(w.Leases()) != 0 {
		t.Errorf("causes %q and %q, with %d unfinished", h, q, len(w.Leases()))
	}
	if name := w.host(w.addDevices("a")).Name; name != "a" {
		t.Errorf("its name was not freed: %q", name)
	}
}

func TestRunsLastDeviceIsRemembered(t *testing.T) {
	w := newWorld(t)
	w.addDevices("a", emulator("1"))
	lease := w.Lease(w.ask("acme", android()))
	known := func(tenant string) bool { return w.EndedOn(tenant, lease.Run, "android:mobile:1") != nil }
	if known("acme") {
		t.Error("a live lease counts as ended")
	}
	w.release(lease.ID)
	if !known("acme") || known("beta") {
		t.Errorf("known to its tenant: %v, to another: %v", known("acme"), known("beta"))
	}
	if w.Forget(w.now.Add(2 * time.Hour)); known("acme") {
		t.Error("it is never forgotten")
	}
}

func TestSecondDrainIsNoNews(t *testing.T) {
	w := newWorld(t)
	host := w.addDevices("a")
	w.TakeChanges()
	w.check(errors.Join(w.Drain(w.now, host, true, "test"), w.Drain(w.now, host, true, "test")))
	if _, events := w.TakeChanges(); len(events) != 1 {
		t.Errorf("the history has %v", events)
	}
}

func TestSweepEndsWaitsThatNobodyIsBehind(t *testing.T) {
	for name, adjust := range map[string]func(*leasing.Facts){
		"a revoked token": func(f *leasing.Facts) { f.TokenRevoked = func(id string) bool { return id == "beta" } },
		"a dead replica":  func(f *leasing.Facts) { f.ReplicaLives = func(string) bool { return false } },
		"a caller who left in an outage": func(f *leasing.Facts) {
			f.MayHaveOrphans, f.Awaited = true, func(*leasing.Lease) bool { return false }
		},
	} {
		w := newWorld(t)
		w.addDevices("a", emulator("1"))
		holder, waiter := w.ask("acme", android()), w.ask("beta", android())
		facts := calmFacts()
		adjust(&facts)
		w.Sweep(w.now, facts)
		if w.where(holder) != "a/1" || w.where(waiter) != "ended" {
			t.Errorf("after %s the holder is at %s and the waiter is %s", name, w.where(holder), w.where(waiter))
		}
	}
}
