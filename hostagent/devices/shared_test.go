package devices_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/device-relay/device-relay/hostagent/devices"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

func sharing(words ...string) devices.Config { return devices.Config{Share: words} }

func TestShareAllOffersPhonesOnly(t *testing.T) {
	m := newMachine(t)
	m.Add(standin.IOS, "0000000A-0000-4000-8000-000000000009", "device-relay-abcdefghijklmnop")
	r := m.start(t, sharing("all"))
	if want := []string{m.simulator.ID(), "emulator-5554", "Owners_Pixel"}; !slices.Equal(r.ids(), want) {
		t.Errorf("offers %q, want %q", r.ids(), want)
	}
	if got := r.offer("emulator-5554"); got.APILevel != 34 {
		t.Errorf("the running emulator is %+v", got)
	}
	if got := r.offer("Owners_Pixel"); got.APILevel != 33 || got.ImageTag != "google_apis_playstore" || got.Booted {
		t.Errorf("the stopped AVD is %+v", got)
	}
	if calls := m.Calls("create"); len(calls) > 0 {
		t.Errorf("a sharing host created %q", calls)
	}
}

func TestShareSaysWhatMatchesNothing(t *testing.T) {
	m := newMachine(t)
	wantText(t, m.start(t, sharing("emulator-5545", "host-macos-local")).problem(), "emulator-5545, host-macos-local", "it has", "emulator-5554")

	r := m.start(t, sharing(strings.ToLower(m.simulator.ID()), "R58M"))
	if want := []string{m.simulator.ID(), "R58M"}; !slices.Equal(r.ids(), want) || r.problem() != "" {
		t.Errorf("offers %q with the problem %q, want %q", r.ids(), r.problem(), want)
	}
	wantText(t, r.offer("R58M").Problem, "--share names it")
	for _, id := range []string{"R58M", "emulator-5554"} {
		if _, err := r.Acquire(t.Context(), "lease-"+id, id); err == nil {
			t.Errorf("%s was leased", id)
		}
	}
	m.Add(standin.Android, "R58M", "Galaxy")
	r.awaitInPool(t, "R58M")
}

func TestOnlyAddedAppsAreRemoved(t *testing.T) {
	m := newMachine(t)
	iPhone, phone := m.Add(standin.IPhone, "00008110-001A", "Test iPhone"), m.Add(standin.Android, "R58M", "Galaxy")
	log := filepath.Join(m.Dir, "reset.log")
	config := sharing("all")
	config.ResetCommand = `echo "$DEVICE_ID|$DEVICE_NAME|$DEVICE_PLATFORM|$DEVICE_KIND|$ANDROID_SERIAL" >>` + log
	m.simulator.ShutDown()
	r := m.start(t, config)
	for _, device := range []standin.Device{m.simulator, m.emulator, iPhone, phone} {
		device.Install(ownersApp, "")
		before := device.Apps()
		r.acquire(t, "lease", device.ID())
		_, err := r.Acquire(t.Context(), "other", device.ID())
		wantError(t, err, "still in another lease")
		device.Install(tenantsApp, "")
		harness.Check(t, r.Reverse(t.Context(), "lease", 8081))
		if android := r.offer(device.ID()).Platform == "android"; android != (device.Reversed("tcp:8081") == "tcp:8081") {
			t.Errorf("%s has port 8081 reversed to %q", device.ID(), device.Reversed("tcp:8081"))
		}
		r.release(t, "lease")
		r.release(t, "lease")
		if !slices.Equal(device.Apps(), before) || device.Reversed("tcp:8081") != "" || !device.Booted() {
			t.Errorf("%s is left with %q, and had %q", device.ID(), device.Apps(), before)
		}
	}
	got, _ := os.ReadFile(log)
	want := m.simulator.ID() + "|iPhone 16 (1)|ios|simulator|\nemulator-5554|Pixel 1|android|emulator|emulator-5554\n" +
		"00008110-001A|Test iPhone|ios|device|\nR58M|Galaxy|android|device|R58M\n"
	if string(got) != want {
		t.Errorf("the reset command saw\n%swant\n%s", got, want)
	}
}

func TestStoppedAVDKeepsItsOfferWhenItBoots(t *testing.T) {
	m := newMachine(t)
	r := m.start(t, sharing("all"))
	offers := r.ids()
	if leased := r.acquire(t, "lease", "Owners_Pixel"); leased.Device.ID != "emulator-5556" {
		t.Fatalf("leased %+v", leased.Device)
	}
	r.awaitWarm(t, "Owners_Pixel")
	if got := r.offer("Owners_Pixel"); !slices.Equal(r.ids(), offers) || got.APILevel != 33 || got.ImageTag != "google_apis_playstore" {
		t.Errorf("offers %q with %+v, want %q", r.ids(), got, offers)
	}
	m.avd.Install(tenantsApp, "")
	r.release(t, "lease")
	r.acquire(t, "next", "Owners_Pixel")
	if apps, starts := m.avd.Apps(), m.Calls("emulator -avd"); slices.Contains(apps, tenantsApp) || !slices.Contains(apps, ownersApp) || len(starts) != 1 {
		t.Errorf("the AVD has %q after the starts %q", apps, starts)
	}
}

func TestEmulatorWithoutAConsoleIsShared(t *testing.T) {
	m := newMachine(t)
	m.Refuse("emu", "error: could not connect to TCP port 5554")
	r := m.start(t, sharing("Pixel_1"))
	if leased := r.acquire(t, "lease", "Pixel_1"); leased.Device.ID != "emulator-5554" {
		t.Errorf("leased %+v", leased.Device)
	}
	r.release(t, "lease")
}

func TestCleaningFollowsTheAVDAndNotItsSerial(t *testing.T) {
	m := newMachine(t)
	first := m.start(t, sharing("Owners_Pixel"))
	serial := first.acquire(t, "lease", "Owners_Pixel").Device.ID
	m.avd.Install(tenantsApp, "")
	first.stop()

	// After a reboot the owner starts another AVD, which gets the same serial.
	harness.Exec(t, harness.Command{Args: []string{filepath.Join(m.Bin, "adb"), "-s", serial, "emu", "kill"}, Env: m.Env()})
	private := m.Add(standin.Android, serial, "Private")
	private.Install("com.owner.diary", "")

	second := m.start(t, sharing("Owners_Pixel"))
	if !slices.Equal(second.Claims(), []string{"lease"}) {
		t.Fatalf("claims %q", second.Claims())
	}
	_, err := second.Acquire(t.Context(), "early", "Owners_Pixel")
	wantError(t, err, "after a restart")
	second.release(t, "lease")
	second.awaitInPool(t, "Owners_Pixel")
	if slices.Contains(m.avd.Apps(), tenantsApp) || !slices.Contains(private.Apps(), "com.owner.diary") || len(second.Claims()) > 0 {
		t.Errorf("the shared AVD has %q, the private one %q, and claims are %q", m.avd.Apps(), private.Apps(), second.Claims())
	}
}

func TestFailedCleaningBenchesTheDeviceThroughARestart(t *testing.T) {
	m := newMachine(t)
	gate := filepath.Join(m.Home, "gate")
	config := sharing("emulator-5554")
	config.ResetCommand = "cat " + gate
	r := m.start(t, config)
	r.acquire(t, "lease", "emulator-5554")
	m.emulator.Install(tenantsApp, "")
	m.Refuse("uninstall", "Failure [DELETE_FAILED_DEVICE_POLICY_MANAGER]")
	wantError(t, r.Release(t.Context(), "lease"), "DELETE_FAILED_DEVICE_POLICY_MANAGER")
	wantText(t, r.offer("emulator-5554").Problem, "cleaning failed", tenantsApp)
	r.stop()

	r = m.start(t, config)
	_, err := r.Acquire(t.Context(), "next", "emulator-5554")
	wantError(t, err, "out of the pool")
	m.Allow("uninstall")
	harness.Eventually(t, "the reset command to fail", func() bool {
		return strings.Contains(r.offer("emulator-5554").Problem, "the reset command failed: cat: ~/gate")
	})
	harness.Check(t, os.WriteFile(gate, nil, 0o600))
	r.awaitInPool(t, "emulator-5554")
	if slices.Contains(m.emulator.Apps(), tenantsApp) || len(r.Claims()) > 0 {
		t.Errorf("the device has %q, and claims are %q", m.emulator.Apps(), r.Claims())
	}
}

func TestNoAppIsRemovedWithoutAListFromBefore(t *testing.T) {
	m := newMachine(t)
	r := m.start(t, sharing("all"))
	m.Refuse("pm list", "cmd: Can't find service: package")
	_, err := r.Acquire(t.Context(), "lease", "emulator-5554")
	wantError(t, err, "Can't find service")
	m.Allow("pm list")
	r.release(t, "lease")

	r.acquire(t, "damaged", "emulator-5554")
	r.stop()
	records, _ := filepath.Glob(filepath.Join(m.stateDir, "devices", "*.json"))
	if len(records) != 1 {
		t.Fatalf("records %q", records)
	}
	harness.Check(t, os.Truncate(records[0], 40))
	m.start(t, sharing("all")).release(t, "damaged")
	if calls := m.Calls("uninstall"); len(calls) > 0 {
		t.Errorf("ran %q", calls)
	}
}

func TestAnEmptyListOfAppsIsNotBelieved(t *testing.T) {
	m := newMachine(t)
	r := m.start(t, sharing("all"))
	m.Add(standin.Android, "R58M", "Galaxy").Install(ownersApp, "")
	r.awaitInPool(t, "R58M")
	// The SDK comes before PATH, so this adb is the one that runs.
	adb := filepath.Join(m.Home, "Library/Android/sdk/emulator/adb")
	harness.Check(t, errors.Join(os.MkdirAll(filepath.Dir(adb), 0o700), os.Symlink("/usr/bin/true", adb)))
	_, err := r.Acquire(t.Context(), "lease", "R58M")
	wantError(t, err, "list of apps could not be read")
	harness.Check(t, os.Remove(adb))
	r.release(t, "lease")
	if calls := m.Calls("uninstall"); len(calls) > 0 {
		t.Errorf("ran %q", calls)
	}
}

func TestDeviceUnpluggedInALeaseIsCleanedWhenItReturns(t *testing.T) {
	m := newMachine(t)
	phone := m.Add(standin.Android, "R58M", "Galaxy")
	r := m.start(t, sharing("all"))
	r.acquire(t, "lease", "R58M")
	phone.Install(tenantsApp, "")
	phone.Unplug()
	wantError(t, r.Release(t.Context(), "lease"), "not found")
	harness.Eventually(t, "the phone to go", func() bool { return !slices.Contains(r.ids(), "R58M") })
	phone.Plug()
	r.awaitInPool(t, "R58M")
	if slices.Contains(phone.Apps(), tenantsApp) {
		t.Error("the phone is offered with the last lease's app")
	}
}

func TestDevicesAreListedWhenTheyChangeAndNotWhileIdle(t *testing.T) {
	m := newMachine(t)
	var listings atomic.Int32
	config := sharing("all")
	config.List = func(ctx context.Context) ([]protocol.Device, error) {
		if listings.Add(1) == 1 {
			return nil, errors.New("the daemon is starting")
		}
		return m.list(ctx)
	}
	r := m.start(t, config)
	for platform, id := range map[standin.Platform]string{
		standin.Android: "R58M", standin.IOS: "0000000A-0000-4000-8000-000000000009", standin.IPhone: "00008110-001A",
	} {
		device := m.Add(platform, id, "New")
		r.awaitInPool(t, id)
		device.Unplug()
		harness.Eventually(t, id+" to go", func() bool { return !slices.Contains(r.ids(), id) })
	}
	before, probes := listings.Load(), len(m.Calls("adb devices"))
	harness.Eventually(t, "more probes", func() bool { return len(m.Calls("adb devices")) >= probes+6 })
	if idle := listings.Load() - before; idle > 3 {
		t.Errorf("%d listings during six probes that saw no change", idle)
	}
}

func TestDeviceListedForAnotherReasonGoesWhenUnplugged(t *testing.T) {
	m := newMachine(t)
	config := sharing("all")
	config.PollPeriod = 5 * time.Second // so that no periodic scan comes within the test's patience
	r := m.start(t, config)
	phone := m.Add(standin.Android, "R58M", "Galaxy")
	m.Refuse("pm list", "error: closed")
	_, err := r.Acquire(t.Context(), "lease", "emulator-5554")
	wantError(t, err, "closed")
	r.awaitInPool(t, "R58M")
	phone.Unplug()
	harness.Eventually(t, "the phone to go", func() bool { return !slices.Contains(r.ids(), "R58M") })
}
