package e2e

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

// beginWholeJob installs and opens a new build, and returns the one device that has it.
func beginWholeJob(t *testing.T, pool *harness.Pool, job *harness.Job, platform standin.Platform) standin.Device {
	t.Helper()
	fixture := harness.APK
	if platform == standin.IOS {
		fixture = harness.AppBundle
	}
	build := fixture(t, "com.example.demo", 2<<20)
	job.Run(t, "install", build.ID, build.Path, "--platform", string(platform))
	job.Run(t, "open", build.ID, "--platform", string(platform))
	var devices []standin.Device
	for _, host := range pool.Hosts {
		devices = append(devices, host.Devices(platform)...)
	}
	devices = slices.DeleteFunc(devices, func(d standin.Device) bool { return d.Build(build.ID) != build.Sum })
	if len(devices) != 1 || devices[0].Foreground() != build.ID {
		t.Fatalf("the build is on %v, want it open on one device", devices)
	}
	return devices[0]
}

// tapWholeJob presses the button, and reads the result off the screen.
func tapWholeJob(t *testing.T, job *harness.Job, device standin.Device) {
	t.Helper()
	job.Run(t, "press", `label="Tap me"`)
	if screen := job.Run(t, "snapshot"); !strings.Contains(screen, device.Label()) || !strings.Contains(screen, "Taps: 1") {
		t.Errorf("want one tap on %s, but the screen shows:\n%s", device.Label(), screen)
	}
}

// endWholeJob takes a screenshot and leaves.
func endWholeJob(t *testing.T, job *harness.Job, device standin.Device) {
	t.Helper()
	job.Run(t, "screenshot", "screen.png")
	if !bytes.Equal(job.Read(t, "screen.png"), device.Screenshot()) {
		t.Errorf("the screenshot is not that of %s", device.Label())
	}
	job.Run(t, "close")
	job.Run(t, "disconnect")
	harness.Eventually(t, "the job's app to be removed", func() bool { return device.Build("com.example.demo") == "" })
}

func TestJobsRunSideBySideOnTwoHosts(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1}, harness.MacConfig{Android: 1, IOS: 1})
	byProfile, byProxy := pool.NewJob(t, harness.JobConfig{}), pool.NewJob(t, harness.JobConfig{Tenant: "beta"})
	byProfile.Connect(t, harness.Profile{Platform: "android"})
	byProxy.ConnectProxy(t)
	first, second := beginWholeJob(t, pool, byProfile, standin.Android), beginWholeJob(t, pool, byProxy, standin.Android)
	if leases := pool.Leases(t); first == second || len(leases) != 2 {
		t.Fatalf("the jobs are on %s and %s, with the leases %+v", first.Label(), second.Label(), leases)
	}
	tapWholeJob(t, byProfile, first)
	tapWholeJob(t, byProxy, second)
	endWholeJob(t, byProfile, first)
	endWholeJob(t, byProxy, second)

	onIOS := pool.NewJob(t, harness.JobConfig{})
	onIOS.Connect(t, harness.Profile{Platform: "ios"})
	endWholeJob(t, onIOS, beginWholeJob(t, pool, onIOS, standin.IOS))
	pool.WaitIdle(t)
}
