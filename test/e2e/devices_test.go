package e2e

import (
	"bytes"
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

// startCreatingHost runs a host with no --share, on a Mac whose owner has devices too.
func startCreatingHost(t *testing.T, capacity string, prepare func(*harness.Mac)) (*harness.Pool, *harness.Host) {
	t.Helper()
	mac := harness.NewMac(t, harness.MacConfig{Android: 1, IOS: 1})
	mac.InstallRuntime("18.2", "iPad Air", "iPhone 16")
	standin.AddAVD(mac.Home, "Owners_Pixel", standin.InstallSystemImage(mac.Home, 35, "google_apis"))
	if prepare != nil {
		prepare(mac)
	}
	relay := harness.StartRelay(t, harness.RelayConfig{})
	host := relay.StartHost(t, mac, harness.HostConfig{Create: true, Env: []string{"AGENT_DEVICE_MAX_SIMULATOR_LEASES=" + capacity}})
	return &harness.Pool{Relay: relay, Hosts: []*harness.Host{host}}, host
}

func createdDevices(mac *harness.Mac) []standin.Device {
	return slices.DeleteFunc(slices.Concat(mac.Devices(standin.IOS), mac.Emulators()), func(d standin.Device) bool {
		return !strings.HasPrefix(d.Name(), "device-relay-")
	})
}

func TestJobsRunOnCreatedDevices(t *testing.T) {
	t.Parallel()
	pool, host := startCreatingHost(t, "2", nil)
	const app = "com.example.demo"
	for platform, build := range map[string]harness.Build{"ios": harness.AppBundle(t, app, 1024), "android": harness.APK(t, app, 1024)} {
		job := pool.NewJob(t, harness.JobConfig{})
		job.Connect(t, harness.Profile{Platform: platform})
		job.Run(t, "install", app, build.Path)
		opened := job.Run(t, "open", app, "--json")
		job.Run(t, "screenshot", "shot.png")
		device := pool.DeviceOf(t, job.RunID)
		name := device.Name()
		if !slices.Contains(createdDevices(host.Mac), device) || device.Build(app) != build.Sum || !bytes.Equal(job.Read(t, "shot.png"), device.Screenshot()) {
			t.Errorf("the %s job did not run on a created device, but on %s", platform, name)
		}
		if want := map[string]string{"ios": `"iPhone 16"`, "android": `"Pixel 6 API 35"`}[platform]; !strings.Contains(opened, want) {
			t.Errorf("open does not name %s: %s", want, opened)
		}
		job.Run(t, "disconnect")
		pool.WaitIdle(t)
		if slices.ContainsFunc(createdDevices(host.Mac), func(d standin.Device) bool { return d.Name() == name }) {
			t.Errorf("%s outlived its lease", name)
		}
	}

	client := pool.Client(t, "acme")
	client.Allocate(t, harness.Params{"platform": "ios", "device": "iPad Air"})
	client.Allocate(t, harness.Params{"platform": "android"})
	host.Kill()
	harness.Eventually(t, "the killed agent's emulator to end", func() bool { return len(host.Emulators()) == 1 })
	host.Restart(t)
	pool.WaitIdle(t)
	host.WaitReady(t)
	host.Stop(t)
	if left := createdDevices(host.Mac); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
	for _, owners := range []standin.Device{host.IOS[0], host.Android[0]} {
		for _, verb := range []string{"shutdown", "delete", "erase", "install", "kill"} {
			if calls := host.Calls(owners.ID(), verb); len(calls) > 0 {
				t.Errorf("the owner's device got %q", calls)
			}
		}
	}
}

func TestAndroidIsGrantedWhileIOSIsFullAndStuck(t *testing.T) {
	t.Parallel()
	pool, host := startCreatingHost(t, "1", func(mac *harness.Mac) { mac.HoldBoots(standin.IOS) })
	pool.StartHost(t, harness.NewMac(t, harness.MacConfig{Name: "linux1", Android: 1}), harness.HostConfig{})
	client := pool.Client(t, "acme")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	granted := make(chan harness.Reply, 2)
	for range 2 {
		go func() {
			reply, _ := client.TryCall(ctx, "lease.allocate", client.Allocation(harness.Params{"platform": "ios"}))
			granted <- reply
		}()
	}
	harness.Eventually(t, "one iOS request to boot and one to wait", func() bool {
		return len(harness.AdminJSON[[]struct{}](t, pool.Relay, "queue", "list")) == 1 && len(createdDevices(host.Mac)) == 1
	})
	client.Allocate(t, harness.Params{"platform": "android", "waitMs": 0}).Command(t, "open", "com.android.settings").OK(t)
	if len(granted) > 0 {
		t.Fatalf("a simulator that has not booted was granted: %v", <-granted)
	}
	host.ResumeBoots(standin.IOS)
	client.LeaseIn(t, <-granted).Release(t).OK(t)
	client.LeaseIn(t, <-granted).Release(t).OK(t)
}

func TestSharedDevicesAreCleanedBenchedAndPlugged(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	host, client := pool.Hosts[0], pool.Client(t, "acme")
	listed := func(text string) bool { return strings.Contains(pool.Admin(t, "devices", "list", "--json"), text) }

	lease := client.Allocate(t, nil)
	host.Android[0].Install("com.tenant.demo", "")
	host.Refuse("uninstall", "Failure [DELETE_FAILED_DEVICE_POLICY_MANAGER]")
	lease.Release(t).OK(t)
	harness.Eventually(t, "the failed cleaning to be listed", func() bool { return listed("DELETE_FAILED_DEVICE_POLICY_MANAGER") })
	if reply := client.Call(t, "lease.allocate", client.Allocation(harness.Params{"waitMs": 0})); reply.Error == nil {
		t.Fatalf("a device that is not clean was granted: %v", reply)
	}
	host.Allow("uninstall")
	lease = client.Allocate(t, nil)
	if slices.Contains(host.Android[0].Apps(), "com.tenant.demo") {
		t.Error("the next lease has the last one's app")
	}
	lease.Release(t).OK(t)

	phone := host.Add(standin.Android, "R58M40ABCDE", "Galaxy")
	avd := standin.AddAVD(host.Home, "Stopped_Pixel", standin.InstallSystemImage(host.Home, 33, "default"))
	harness.Eventually(t, "the new devices to be listed", func() bool { return listed(phone.ID()) && listed("Stopped_Pixel") })
	phone.Unplug()
	harness.Eventually(t, "the phone to go", func() bool { return !listed(phone.ID()) })

	lease = client.Allocate(t, harness.Params{"platform": "android", "device": "Stopped Pixel"})
	lease.Command(t, "open", "com.android.settings").OK(t)
	if booted := pool.DeviceOf(t, lease.Run); booted.Name() != "Stopped_Pixel" || booted.Foreground() != "com.android.settings" {
		t.Errorf("the lease is on %s, which shows %q", booted.Name(), booted.Foreground())
	}
	lease.Release(t).OK(t)
	pool.WaitIdle(t)
	if apps := avd.Apps(); len(apps) != 1 {
		t.Errorf("the AVD is left with %q", apps)
	}
}
