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
