package devices_test

import (
	"cmp"
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/device-relay/device-relay/hostagent/devices"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

const (
	ownersApp  = "com.owner.bank"
	tenantsApp = "com.tenant.demo"
)

// machine is a Mac whose owner has a running simulator and emulator and a stopped
// AVD, each with an app, and whose SDKs can create more.
type machine struct {
	*harness.Mac
	stateDir                 string
	simulator, emulator, avd standin.Device
}

func newMachine(t *testing.T) *machine {
	t.Helper()
	t.Parallel()
	mac := harness.NewMac(t, harness.MacConfig{Android: 1, IOS: 1})
	mac.InstallRuntime("17.5", "iPhone 15")
	mac.InstallRuntime("18.2", "iPad Air", "iPhone 16 Pro", "iPhone 16")
	standin.InstallSystemImage(mac.Home, 35, "google_apis")
	m := &machine{
		Mac: mac, stateDir: filepath.Join(mac.Dir, "state"), simulator: mac.IOS[0], emulator: mac.Android[0],
		avd: standin.AddAVD(mac.Home, "Owners_Pixel", standin.InstallSystemImage(mac.Home, 33, "google_apis_playstore")),
	}
	for _, device := range []standin.Device{m.simulator, m.emulator, m.avd} {
		device.Install(ownersApp, "")
	}
	t.Cleanup(func() {
		if calls := mac.Unhandled(); len(calls) > 0 {
			t.Errorf("the tools don't know these calls: %q", calls)
		}
	})
	return m
}

// list answers as agent-device's listing does. The end-to-end tests use the real one.
func (m *machine) list(context.Context) ([]protocol.Device, error) {
	listed := []protocol.Device{{ID: "host-macos-local", Name: "mac1", Platform: "macos", Target: "desktop", Kind: "device", Booted: true}}
	add := func(id, name, platform, kind string, booted bool) {
		listed = append(listed, protocol.Device{ID: id, Name: name, Platform: platform, Target: "mobile", Kind: kind, Booted: booted})
	}
	for _, d := range m.Devices(standin.IOS) {
		add(d.ID(), d.Name(), "ios", "simulator", d.Booted())
	}
	for _, d := range m.Devices(standin.IPhone) {
		add(d.ID(), d.Name(), "ios", "device", true)
	}
	stopped := true
	for _, d := range m.Emulators() {
		kind := "device"
		if strings.HasPrefix(d.ID(), "emulator-") {
			kind = "emulator"
		}
		add(d.ID(), strings.ReplaceAll(d.Name(), "_", " "), "android", kind, true)
		stopped = stopped && d.Name() != "Owners_Pixel"
	}
	if stopped {
		add("Owners_Pixel", "Owners_Pixel", "android", "emulator", false)
	}
	return listed, nil
}

// created returns the devices of a platform that a host agent made.
func (m *machine) created(platform standin.Platform) []standin.Device {
	m.Emulators()
	return slices.DeleteFunc(m.Devices(platform), func(d standin.Device) bool { return !strings.HasPrefix(d.Name(), "device-relay-") })
}

func (m *machine) checkOwnersUntouched(t *testing.T) {
	t.Helper()
	for _, device := range []standin.Device{m.simulator, m.emulator, m.avd} {
		if !slices.Contains(device.Apps(), ownersApp) || !device.Booted() {
			t.Errorf("the owner's %s was changed", device.ID())
		}
		if calls := m.Calls(device.ID()); len(calls) > 0 {
			t.Errorf("the owner's device was called: %q", calls)
		}
	}
	if files, _ := os.ReadDir(filepath.Dir(m.avd.Dir)); len(files) != 2 {
		t.Errorf("the owner's AVD folder holds %v", files)
	}
}

// running is a manager whose Run has begun.
type running struct {
	*devices.Manager
	stop func()
}

func (m *machine) start(t *testing.T, config devices.Config) running {
	t.Helper()
	config.Logger = slog.New(slog.NewTextHandler(t.Output(), nil))
	config.StateDir, config.Env = m.stateDir, m.Env()
	if config.List == nil {
		config.List = m.list
	}
	config.RetryDelay, config.PollPeriod = 200*time.Millisecond, cmp.Or(config.PollPeriod, 200*time.Millisecond)
	manager, err := devices.New(config)
	harness.Check(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var run sync.WaitGroup
	run.Go(func() {
		if err := manager.Run(ctx); err != nil {
			t.Error(err)
		}
	})
	r := running{manager, func() { cancel(); run.Wait() }}
	t.Cleanup(r.stop)
	<-r.Scanned()
	return r
}

func (r running) problem() string {
	_, _, problem := r.Offers()
	return problem
}

func (r running) ids() (ids []string) {
	offers, _, _ := r.Offers()
	for _, offer := range offers {
		ids = append(ids, offer.ID)
	}
	return ids
}

func (r running) offer(id string) protocol.Device {
	offers, _, _ := r.Offers()
	for _, offer := range offers {
		if offer.ID == id {
			return offer
		}
	}
	return protocol.Device{Problem: "not offered"}
}

func (r running) acquire(t *testing.T, handle, offerID string) devices.Leased {
	t.Helper()
	leased, err := r.Acquire(t.Context(), handle, offerID)
	harness.Check(t, err)
	return leased
}

func (r running) release(t *testing.T, handle string) {
	t.Helper()
	harness.Check(t, r.Release(t.Context(), handle))
}

func (r running) awaitWarm(t *testing.T, id string) {
	t.Helper()
	harness.Eventually(t, id+" to be warm", func() bool { return r.offer(id).Booted })
}

func (r running) awaitInPool(t *testing.T, id string) {
	t.Helper()
	harness.Eventually(t, id+" to be in the pool", func() bool { return r.offer(id).Problem == "" })
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("want an error with %q, got %v", text, err)
	}
}

func wantText(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("want %q in %q", part, got)
		}
	}
}
