package devices_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/device-relay/device-relay/hostagent/devices"
	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

const (
	iPhone    = "iphone-16-ios-18.2"
	oldIPhone = "iphone-15-ios-17.5"
	iPad      = "ipad-air-ios-18.2"
	pixel     = "android-35-google_apis"
)

func (m *machine) awaitNoneCreated(t *testing.T) {
	t.Helper()
	harness.Eventually(t, "every created device and record to go", func() bool {
		records, _ := filepath.Glob(filepath.Join(m.stateDir, "devices", "*.json"))
		avds, _ := filepath.Glob(filepath.Join(m.stateDir, "devices", "avd", "*"))
		return len(m.created(standin.IOS))+len(m.created(standin.Android))+len(records)+len(avds) == 0
	})
}

func TestEachLeaseGetsANewDevice(t *testing.T) {
	m := newMachine(t)
	log := filepath.Join(m.Dir, "reset.log")
	r := m.start(t, devices.Config{Capacity: 4, ResetCommand: `echo $DEVICE_PLATFORM >>` + log})
	want := []string{iPhone, "iphone-16-pro-ios-18.2", iPad, oldIPhone, pixel, "android-33-google_apis_playstore"}
	if !slices.Equal(r.ids(), want) {
		t.Fatalf("offers %q, want %q", r.ids(), want)
	}
	for _, id := range []string{iPhone, pixel} {
		r.awaitWarm(t, id)
		platform := standin.Platform(r.offer(id).Platform)
		warm := m.created(platform)[0]
		first, second := r.acquire(t, "first", id), r.acquire(t, "second", id)
		if first.Device.ID != warm.ID() || first.CreatedName != warm.Name() || first.Device.Name != r.offer(id).Name || second.Device.ID == warm.ID() {
			t.Errorf("leased %+v and %+v, and %s was warm", first, second, warm.ID())
		}
		warm.Install(tenantsApp, "")
		r.release(t, "first")
		r.release(t, "second")
		r.awaitWarm(t, id)
		if left := m.created(platform); len(left) != 1 || slices.Contains(left[0].Apps(), tenantsApp) || left[0].Name() == first.CreatedName {
			t.Errorf("after the leases there is %v", left)
		}
	}
	r.stop()
	m.awaitNoneCreated(t)
	m.checkOwnersUntouched(t)
	if got, _ := os.ReadFile(log); string(got) != "ios\nios\nandroid\nandroid\n" {
		t.Errorf("the reset command ran for %q", got)
	}
}

func TestWarmDevicesMakeWayAndFollowDemand(t *testing.T) {
	m := newMachine(t)
	r := m.start(t, devices.Config{Capacity: 1})
	r.awaitWarm(t, iPhone)
	for _, step := range [][2]string{{oldIPhone, oldIPhone}, {oldIPhone, iPhone}, {iPad, iPhone}, {pixel, pixel}} {
		r.acquire(t, "lease", step[0])
		_, err := r.Acquire(t.Context(), "extra", iPhone)
		wantError(t, err, "already runs its 1")
		harness.Eventually(t, "only the leased device to run", func() bool {
			return len(m.created(standin.IOS))+len(m.created(standin.Android)) == 1
		})
		r.release(t, "lease")
		r.awaitWarm(t, step[1])
	}
	r.SetDraining(true)
	m.awaitNoneCreated(t)
	r.SetDraining(false)
	r.awaitWarm(t, iPhone)
}

func TestIdleDevicesAreDiscarded(t *testing.T) {
	m := newMachine(t)
	r := m.start(t, devices.Config{Capacity: 2, IdleTimeout: time.Second})
	harness.Eventually(t, "a warm simulator to be deleted", func() bool { return len(m.Calls("simctl delete")) > 0 })
	m.awaitNoneCreated(t)
	if r.offer(iPhone).Booted {
		t.Error("a discarded device is offered as booted")
	}
	r.acquire(t, "lease", iPhone)
	r.release(t, "lease")
}

func TestStuckBootBlocksNoOtherLease(t *testing.T) {
	for stuck, other := range map[string]string{iPhone: pixel, pixel: iPhone} {
		t.Run(stuck, func(t *testing.T) {
			m := newMachine(t)
			platform := map[string]standin.Platform{iPhone: standin.IOS, pixel: standin.Android}[stuck]
			m.HoldBoots(platform)
			r := m.start(t, devices.Config{Capacity: 2})
			ctx, cancel := context.WithCancel(t.Context())
			result := make(chan error)
			go func() {
				_, err := r.Acquire(ctx, "stuck", stuck)
				result <- err
			}()
			harness.Eventually(t, "the boot to begin", func() bool { return len(m.created(platform)) > 0 })
			r.acquire(t, "other", other)
			if r.offer(stuck).Booted {
				t.Error("a booting device is offered as booted")
			}
			cancel()
			wantError(t, <-result, "canceled")
			r.release(t, "stuck")
			r.release(t, "other")
			r.stop()
			m.awaitNoneCreated(t)
		})
	}
}

func TestEveryFailedStepGivesCapacityBack(t *testing.T) {
	m := newMachine(t)
	r := m.start(t, devices.Config{Capacity: 1})
	r.SetDraining(true)
	for call, id := range map[string]string{"simctl create": iPhone, "simctl bootstatus": iPhone, "create avd": pixel, "-no-window": pixel} {
		m.awaitNoneCreated(t)
		m.Refuse(call, "no space left in "+m.Home+"/Library")
		_, err := r.Acquire(t.Context(), "lease", id)
		wantError(t, err, "no space left in ~/Library")
		r.release(t, "lease")
		m.Allow(call)
	}
	r.acquire(t, "lease", pixel)
	r.release(t, "lease")
	m.checkOwnersUntouched(t)
}

func TestBootTimeout(t *testing.T) {
	m := newMachine(t)
	m.HoldBoots(standin.IOS)
	r := m.start(t, devices.Config{Capacity: 1, BootTimeout: 500 * time.Millisecond})
	_, err := r.Acquire(t.Context(), "lease", iPad)
	wantError(t, err, "did not boot within 500ms")
	r.release(t, "lease")
	r.stop()
	m.awaitNoneCreated(t)
}

func TestWarmDeviceThatVanishedIsReplaced(t *testing.T) {
	m := newMachine(t)
	r := m.start(t, devices.Config{Capacity: 2})
	for id, platform := range map[string]standin.Platform{iPhone: standin.IOS, pixel: standin.Android} {
		r.awaitWarm(t, id)
		gone := m.created(platform)[0]
		name := gone.Name()
		gone.Unplug()
		if leased := r.acquire(t, "lease", id); leased.CreatedName == name {
			t.Errorf("leased %+v, which is gone", leased)
		}
		r.release(t, "lease")
	}
}

func TestFailedDeletionTakesCapacityUntilItWorks(t *testing.T) {
	m := newMachine(t)
	r := m.start(t, devices.Config{Capacity: 2})
	r.SetDraining(true)
	m.awaitNoneCreated(t)
	r.acquire(t, "first", iPhone)
	r.acquire(t, "second", iPad)
	m.Refuse("simctl delete", "CoreSimulatorService connection became invalid")
	wantError(t, r.Release(t.Context(), "first"), "became invalid")
	if _, capacity, problem := r.Offers(); capacity != 1 || problem != "" || r.offer(iPhone).Problem == "" {
		t.Errorf("capacity %d, problem %q, offer %+v", capacity, problem, r.offer(iPhone))
	}
	wantError(t, r.Release(t.Context(), "second"), "became invalid")
	wantText(t, r.problem(), "all of its capacity", "became invalid")
	m.Allow("simctl delete")
	m.awaitNoneCreated(t)
	harness.Eventually(t, "the capacity to return", func() bool {
		_, capacity, problem := r.Offers()
		return capacity == 2 && problem == ""
	})
}

func TestRestartDeletesWhatIsRecordedAndNothingElse(t *testing.T) {
	m := newMachine(t)
	lost := m.start(t, devices.Config{Capacity: 1})
	orphan, _ := m.Find(standin.IOS, lost.acquire(t, "lost", iPhone).Device.ID)
	lost.stop()
	harness.Check(t, os.RemoveAll(m.stateDir))

	crashed := m.start(t, devices.Config{Capacity: 1})
	crashed.acquire(t, "lease", iPhone)
	crashed.stop()
	// A crash between "simctl create" and its answer leaves a record with only the name.
	const name = "device-relay-abcdefghijklmnop"
	m.Add(standin.IOS, "0000000A-0000-4000-8000-000000000009", name)
	harness.Check(t, os.WriteFile(filepath.Join(m.stateDir, "devices", name+".json"),
		[]byte(`{"name":"`+name+`","offer":{"id":"`+iPhone+`","platform":"ios","onDemand":true}}`), 0o600))

	// Even a host that now shares cleans up what it created.
	r := m.start(t, sharing("R58M"))
	if !slices.Equal(r.Claims(), []string{"lease"}) {
		t.Fatalf("claims %q", r.Claims())
	}
	r.release(t, "lease")
	harness.Eventually(t, "only the unrecorded simulator to be left", func() bool {
		return slices.Equal(m.created(standin.IOS), []standin.Device{orphan})
	})
	if !orphan.Booted() || !m.simulator.Booted() || len(m.Calls("simctl", m.simulator.ID())) > 0 {
		t.Error("a simulator that was not recorded was touched")
	}
}

func TestNothingToCreateSaysWhatToInstall(t *testing.T) {
	t.Parallel()
	m := &machine{Mac: harness.NewMac(t, harness.MacConfig{Xcode: true}), stateDir: t.TempDir()}
	r := m.start(t, devices.Config{Capacity: 1})
	wantText(t, r.problem(), "xcodebuild -downloadPlatform iOS", "sdkmanager", "--share")
	m.InstallRuntime("18.2", "iPhone 16")
	r.awaitWarm(t, iPhone)
	if r.problem() != "" {
		t.Errorf("still %q", r.problem())
	}
}

// Callers take, abandon and release devices at random and at once.
func TestNoDeviceIsLeasedTwiceOrLeftBehind(t *testing.T) {
	const callers = 3
	m := newMachine(t)
	r := m.start(t, devices.Config{Capacity: callers})
	offers := r.ids()
	var used sync.Map
	var running sync.WaitGroup
	for caller := range uint64(callers) {
		running.Go(func() {
			random := rand.New(rand.NewPCG(7, caller))
			for round := range 6 {
				handle, patience := fmt.Sprint(caller, "-", round), harness.Patience
				if random.IntN(3) == 0 {
					patience = time.Duration(random.IntN(40)) * time.Millisecond
				}
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				leased, err := r.Acquire(ctx, handle, offers[random.IntN(len(offers))])
				if err == nil {
					if earlier, again := used.Swap(leased.CreatedName, handle); again {
						t.Errorf("%s and %s had the same device", earlier, handle)
					}
				} else if ctx.Err() == nil {
					t.Errorf("%s: %v", handle, err)
				}
				cancel()
				if err := r.Release(t.Context(), handle); err != nil {
					t.Errorf("%s: %v", handle, err)
				}
			}
		})
	}
	running.Wait()
	r.stop()
	m.awaitNoneCreated(t)
	m.checkOwnersUntouched(t)
}
