package standin_test

import (
	"bytes"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
)

// The stand-ins are right if the real client and daemon are content with them.
func TestRealClientAndDaemonDriveTheStandIns(t *testing.T) {
	t.Parallel()
	mac := harness.NewMac(t, harness.MacConfig{Android: 1, IOS: 1})
	daemon := mac.StartDaemon(t)
	for platform, build := range map[string]harness.Build{
		"android": harness.APK(t, "com.example.demo", 1000),
		"ios":     harness.AppBundle(t, "com.example.demo", 1000),
	} {
		t.Run(platform, func(t *testing.T) {
			job := harness.NewJob(t, harness.JobConfig{URL: daemon.URL, Token: daemon.Token, Session: platform})
			job.Connect(t, harness.Profile{Platform: platform})
			job.Run(t, "install", build.ID, build.Path)
			job.Run(t, "open", build.ID)
			job.Run(t, "screenshot", "screen.png")
			device := mac.IOS[0]
			if platform == "android" {
				device = mac.Android[0]
				job.Run(t, "press", `label="Tap me"`)
				if screen := job.Run(t, "snapshot"); !strings.Contains(screen, "Taps: 1") || !strings.Contains(screen, device.Label()) {
					t.Errorf("the screen shows:\n%s", screen)
				}
			}
			if device.Build(build.ID) != build.Sum || device.Foreground() != build.ID {
				t.Errorf("the device has %v, with %q in front", device.Apps(), device.Foreground())
			}
			if !bytes.Equal(job.Read(t, "screen.png"), device.Screenshot()) {
				t.Error("the screenshot is not the device's")
			}
		})
	}
	if len(mac.Daemons()) != 1 {
		t.Errorf("the Mac runs %v, want one daemon", mac.Daemons())
	}
	if unhandled := mac.Unhandled(); len(unhandled) > 0 {
		t.Errorf("calls without an answer: %q", unhandled)
	}
}

func TestAndroidKeepsWhatItIsTold(t *testing.T) {
	t.Parallel()
	mac := harness.NewMac(t, harness.MacConfig{Android: 1})
	device, lease := mac.Android[0], mac.StartDaemon(t).Allocate(t, nil)
	open := lease.Params("open", "com.android.settings")
	open["flags"] = harness.Params{"platform": "android"}
	lease.Client.Call(t, "command", open).OK(t)

	const text = `it's "a; b" && \c`
	lease.Command(t, "clipboard", "write", text).OK(t)
	lease.Command(t, "settings", "airplane", "on").OK(t)
	if device.Clipboard() != text || device.Setting("airplane") != "enabled" {
		t.Errorf("the clipboard has %q and airplane mode is %q", device.Clipboard(), device.Setting("airplane"))
	}

	device.Hold()
	tapped := make(chan error)
	go func() {
		_, err := lease.Client.TryCall(t.Context(), "command", lease.Params("press", "10", "10"))
		tapped <- err
	}()
	harness.Eventually(t, "the tap to be held", device.Held)
	before := device.Taps()
	device.Resume()
	if err := <-tapped; err != nil || before != 0 || device.Taps() != 1 {
		t.Errorf("%d taps while held and %d after: %v", before, device.Taps(), err)
	}

	device.Unplug()
	if reply := lease.Command(t, "clipboard", "read"); reply.Error == nil {
		t.Errorf("an unplugged device answered: %v", reply)
	}
	device.Plug()
	if got := lease.Command(t, "clipboard", "read").OK(t).Get("text").String(); got != text {
		t.Errorf("the clipboard reads %q", got)
	}
}
