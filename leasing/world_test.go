package leasing_test

import (
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/device-relay/device-relay/leasing"
)

const replica = "replica"

// world is a pool with a clock, and hosts that do at once what they are asked.
type world struct {
	*leasing.Pool
	t      *testing.T
	limits leasing.Limits
	now    time.Time
	runs   int
}

func newWorld(t *testing.T, adjust ...func(*leasing.Limits)) *world {
	w := &world{t: t, limits: leasing.DefaultLimits(), now: time.Unix(1_800_000_000, 0).UTC()}
	for _, change := range adjust {
		change(&w.limits)
	}
	w.Pool = leasing.NewPool(w.limits, rand.NewChaCha8([32]byte{}))
	return w
}

func emulator(serial string) leasing.Device {
	return leasing.Device{
		ID: serial, Name: "Pixel 8", Platform: leasing.PlatformAndroid, Target: "mobile", Kind: leasing.KindEmulator,
		Model: "sdk_gphone64", OSVersion: "14", APILevel: 34, ImageTag: "google_apis", Booted: true,
	}
}

func simulators(name, version string) leasing.Device {
	return leasing.Device{
		ID: "ios-" + version + "-" + name, Name: name, Platform: leasing.PlatformIOS, Target: "mobile",
		Kind: leasing.KindSimulator, Model: name, OSVersion: version, OnDemand: true,
	}
}

func phone(serial string) leasing.Device {
	d := emulator(serial)
	d.Kind, d.Name, d.ImageTag = leasing.KindPhysical, "Galaxy S24", ""
	return d
}

func android() leasing.Selector { return leasing.Selector{Platform: leasing.PlatformAndroid} }
func ios() leasing.Selector     { return leasing.Selector{Platform: leasing.PlatformIOS} }

func (w *world) addHost(name string, inventory leasing.Inventory) string {
	id := w.Enrol(w.now, name, "test").ID
	w.connect(id, &inventory)
	return id
}

func (w *world) addDevices(name string, devices ...leasing.Device) string {
	return w.addHost(name, leasing.Inventory{Devices: devices})
}

func (w *world) connect(id string, inventory *leasing.Inventory, reports ...leasing.LeaseReport) {
	epoch, err := w.Connect(w.now, id, "instance", replica, 0)
	w.check(err)
	w.Report(w.now, id, epoch, inventory, reports)
}

func (w *world) host(id string) *leasing.Host {
	host, _ := w.Host(id)
	return host
}

func (w *world) disconnect(id string) { w.Disconnect(w.now, id, w.host(id).Epoch, "cut") }

func (w *world) report(lease *leasing.Lease, phase leasing.Phase, failure string) {
	w.Report(w.now, lease.HostID, w.host(lease.HostID).Epoch, nil,
		[]leasing.LeaseReport{{Handle: lease.Handle, Phase: phase, Failure: failure}})
}

func (w *world) request(tenant string, selector leasing.Selector) (*leasing.Lease, error) {
	w.runs++
	w.now = w.now.Add(time.Millisecond)
	lease, _, err := w.Request(w.now, leasing.Request{
		Holder: leasing.Holder{Tenant: tenant, Run: strconv.Itoa(w.runs), TokenID: tenant}, Selector: selector,
	}, replica)
	return lease, err
}

// ask queues a request, lets the pool settle, and returns the lease's id.
func (w *world) ask(tenant string, selector leasing.Selector) string {
	w.t.Helper()
	lease, err := w.request(tenant, selector)
	w.check(err)
	w.settle()
	return lease.ID
}

func (w *world) release(id string) {
	_, err := w.End(w.now, w.Lease(id).Handle, leasing.CauseReleased, "test")
	w.check(err)
	w.settle()
}

func (w *world) settle() {
	for moved := true; moved; {
		moved = false
		w.Schedule(w.now)
		for _, lease := range w.Leases() {
			phase, due := map[leasing.State]leasing.Phase{leasing.Reserving: leasing.PhaseReady, leasing.Cleaning: leasing.PhaseDone}[lease.State]
			if due && w.host(lease.HostID).Online() {
				w.report(lease, phase, "")
				moved = true
			}
		}
	}
	w.Collect(func(string) bool { return true })
}

func (w *world) sweepAfter(d time.Duration) {
	w.now = w.now.Add(d)
	w.Sweep(w.now, calmFacts())
}

func calmFacts() leasing.Facts {
	return leasing.Facts{
		ReplicaLives: func(string) bool { return true },
		Awaited:      func(*leasing.Lease) bool { return true },
		TokenRevoked: func(string) bool { return false },
	}
}

func (w *world) setTenant(name string, settings leasing.Tenant) {
	w.SetTenant(w.now, name, func(t *leasing.Tenant) { *t = settings }, "test")
}

// where is "host/device" for an active lease, and otherwise its state.
func (w *world) where(id string) string {
	lease := w.Lease(id)
	if lease.State != leasing.Active {
		return string(lease.State)
	}
	return w.host(lease.HostID).Name + "/" + lease.Offer.ID
}

func (w *world) expect(id, where string) {
	w.t.Helper()
	if got := w.where(id); got != where {
		w.t.Fatalf("the lease is at %q, want %q (%s)", got, where, w.Explain(w.Lease(id).Handle))
	}
}

func (w *world) check(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}
