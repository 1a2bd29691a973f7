package leasing_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/device-relay/device-relay/leasing"
)

func TestMatching(t *testing.T) {
	old := emulator("emulator-5556")
	old.Name, old.APILevel, old.ImageTag, old.Booted = "Nexus 5", 28, "default", false
	for want, selectors := range map[string][]leasing.Selector{
		"a/ios-18.2-iPhone 16": {{}, ios(), {Platform: "apple"}, {OS: "18"}, {OS: ">=18"}, {Name: "iphone_16"}},
		"a/ios-17.5-iPhone 15": {{OS: "17.5"}, {OS: ">=17 <18"}, {Name: "iPhone 15"}},
		"a/emulator-5554":      {android(), {Platform: "android", OS: "34"}, {Name: "Pixel_8"}, {ImageTag: "google_apis"}, {Platform: "android", PreferID: "gone"}},
		"a/emulator-5556":      {{Platform: "android", OS: "<30"}, {ID: "emulator-5556"}, {ImageTag: "default"}, {PreferID: "emulator-5556"}},
		"b/R5CW":               {{Physical: true}, {HostLabels: "site=lab"}, {ID: "R5CW"}},
	} {
		for _, selector := range selectors {
			w := newWorld(t)
			w.addDevices("a", old, emulator("emulator-5554"), simulators("iPhone 16", "18.2"), simulators("iPhone 15", "17.5"))
			w.addHost("b", leasing.Inventory{Labels: map[string]string{"site": "lab"}, Devices: []leasing.Device{phone("R5CW")}})
			if got := w.where(w.ask("acme", selector)); got != want {
				t.Errorf("%+v got %s, want %s", selector, got, want)
			}
		}
	}
}

func TestHopelessRequestsFailAtOnce(t *testing.T) {
	w := newWorld(t, func(l *leasing.Limits) { l.MaxTenantWaiters = 1 })
	w.addDevices("a", emulator("emulator-5554"))
	_, err := w.request("acme", leasing.Selector{Platform: "android", OS: "14"})
	if noMatch, ok := errors.AsType[*leasing.NoMatchError](err); !ok || !slices.Equal(noMatch.Offered, []string{"android emulator Pixel 8 (API 34 google_apis)"}) {
		t.Errorf("an API level that nobody has: %#v", err)
	}
	if _, err := w.request("acme", leasing.Selector{OS: "newest"}); !isA[*leasing.SelectorError](err) {
		t.Errorf("a bad range: %v", err)
	}
	w.ask("acme", android())
	w.ask("acme", android())
	if _, err := w.request("acme", android()); !errors.Is(err, leasing.ErrQueueFull) {
		t.Errorf("past the tenant's part of the queue: %v", err)
	}
	w.expect(w.ask("beta", android()), "waiting")
}

func isA[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

func TestPrefersBootedThenLastBuildThenLeastLoaded(t *testing.T) {
	w := newWorld(t)
	stopped := emulator("avd")
	stopped.Booted = false
	w.addDevices("a", stopped)
	w.addDevices("b", emulator("1"), emulator("2"), emulator("3"))
	w.addDevices("c", emulator("1"), emulator("2"), emulator("3"))
	w.expect(w.ask("beta", android()), "b/1")
	first := w.ask("acme", android())
	w.expect(first, "c/1")
	_, err := w.Renew(w.Lease(first).Handle, leasing.Renewal{Installed: true})
	w.check(err)
	for _, want := range []string{"c/2", "c/3", "b/2", "b/3", "a/avd"} {
		w.expect(w.ask("acme", android()), want)
	}
}

func TestBlockedRequestBlocksNoOther(t *testing.T) {
	w := newWorld(t)
	w.addDevices("a", emulator("1"), emulator("2"))
	holder := w.ask("acme", leasing.Selector{ID: "1"})
	first, second := w.ask("acme", leasing.Selector{ID: "1"}), w.ask("acme", leasing.Selector{Platform: "android", ID: "1"})
	w.expect(w.ask("acme", android()), "a/2")
	w.release(holder)
	w.expect(first, "a/1")
	w.expect(second, "waiting")
}

// turnOver releases the oldest active lease again and again, and counts who is granted next.
func (w *world) turnOver(rounds int, selector leasing.Selector) map[string]int {
	grants := map[string]int{}
	for range rounds {
		w.now = w.now.Add(10 * time.Second)
		active := slices.DeleteFunc(w.Leases(), func(l *leasing.Lease) bool { return l.State != leasing.Active })
		oldest := slices.MinFunc(active, func(a, b *leasing.Lease) int { return a.GrantedAt.Compare(b.GrantedAt) })
		grants[oldest.Tenant]++
		w.ask(oldest.Tenant, selector)
		w.release(oldest.ID)
	}
	return grants
}

func TestSharesFollowWeights(t *testing.T) {
	for _, serials := range []string{"1", "1 2 3 4 5 6 7 8"} {
		w := newWorld(t)
		for serial := range strings.FieldsSeq(serials) {
			w.addDevices(serial, emulator(serial))
		}
		w.setTenant("heavy", leasing.Tenant{Weight: 3})
		for _, tenant := range []string{"light", "heavy"} {
			for range 20 {
				w.ask(tenant, android())
			}
		}
		w.turnOver(20, android())
		if grants := w.turnOver(200, android()); grants["heavy"] < 145 || grants["heavy"] > 155 {
			t.Errorf("devices %s, weights 3 and 1: %v", serials, grants)
		}
	}
}

func TestTenantWithManyLeasesIsNotStarved(t *testing.T) {
	w := newWorld(t)
	w.addDevices("a", emulator("1"), emulator("2"), emulator("3"), phone("P"))
	for range 3 {
		w.ask("big", android())
	}
	physical := leasing.Selector{Physical: true}
	holder := w.ask("small", physical)
	waiter := w.ask("big", physical)
	for round := 0; w.where(waiter) == "waiting"; round++ {
		if round > 10 {
			t.Fatal("passed over without end")
		}
		next := w.ask("small", physical)
		w.release(holder)
		holder = next
	}
}

func TestSimulatorHostServesOneTenantAtATime(t *testing.T) {
	w := newWorld(t)
	w.addHost("a", leasing.Inventory{Capacity: 3, Devices: []leasing.Device{simulators("iPhone 16", "18.2"), emulator("1")}})
	w.ask("acme", ios())
	w.ask("acme", ios())
	waiter := w.ask("beta", android())
	if why := w.Explain(w.Lease(waiter).Handle); !strings.Contains(why, "one tenant at a time") || strings.Contains(why, "acme") {
		t.Errorf("the waiter is told %q", why)
	}
	// acme's leases overlap, so the host would never be empty by itself.
	if grants := w.turnOver(6, ios()); grants["beta"] == 0 {
		t.Errorf("beta had no turn: %v", grants)
	}

	mixed := newWorld(t)
	mixed.addHost("a", leasing.Inventory{MixedTenants: true, Devices: []leasing.Device{simulators("iPhone 16", "18.2")}})
	mixed.ask("acme", ios())
	mixed.expect(mixed.ask("beta", ios()), "a/ios-18.2-iPhone 16")
}

func TestLimitsAndReservations(t *testing.T) {
	w := newWorld(t, func(l *leasing.Limits) { l.MaxVirtual = 2 })
	w.addDevices("a", emulator("1"), emulator("2"), emulator("3"), phone("P"))
	reserved := w.addHost("b", leasing.Inventory{Labels: map[string]string{"team": "vip"}, Devices: []leasing.Device{phone("Q")}})
	w.check(w.Reserve(w.now, reserved, "vip", "test"))
	w.setTenant("acme", leasing.Tenant{MaxLeases: 1})
	w.setTenant("vip", leasing.Tenant{HostLabels: map[string]string{"team": "vip"}})

	first := w.ask("acme", android())
	overQuota := w.ask("acme", android())
	w.expect(w.ask("beta", android()), "a/2")
	w.expect(w.ask("beta", android()), "a/P")
	overCap := w.ask("beta", android())
	w.expect(w.ask("vip", android()), "b/Q")
	for id, why := range map[string]string{overQuota: "tenant is at its limit", overCap: "pool is at its limit"} {
		if got := w.Explain(w.Lease(id).Handle); !strings.Contains(got, why) {
			t.Errorf("told %q, want %q", got, why)
		}
	}
	w.release(first)
	w.expect(overQuota, "a/3")
	w.expect(overCap, "waiting")
}

func TestFullQueueStillGrantsAFreeDevice(t *testing.T) {
	w := newWorld(t, func(l *leasing.Limits) { l.MaxWaiters = 1 })
	w.addDevices("a", emulator("1"), phone("P"))
	w.ask("acme", leasing.Selector{ID: "1"})
	w.ask("acme", leasing.Selector{ID: "1"})
	w.expect(w.ask("beta", android()), "a/P")
	if _, err := w.request("beta", android()); !errors.Is(err, leasing.ErrQueueFull) {
		t.Errorf("with nothing free: %v", err)
	}
}

func TestAskingInALoopIsBounded(t *testing.T) {
	w := newWorld(t, func(l *leasing.Limits) { l.MaxTenantWaiters = 1 })
	w.addDevices("a", emulator("1"))
	w.ask("beta", android())
	for range 25 {
		w.release(w.ask("acme", android()))
	}
	if _, err := w.request("acme", android()); !errors.Is(err, leasing.ErrTooManyWaits) {
		t.Errorf("the next request: %v", err)
	}
	w.addDevices("b", emulator("1"))
	w.expect(w.ask("acme", android()), "b/1")
	w.expect(w.ask("beta", android()), "waiting")
	w.Forget(w.now.Add(2 * time.Hour))
	w.expect(w.ask("acme", android()), "waiting")
}
