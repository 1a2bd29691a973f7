package e2e

import (
	"bytes"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
)

// wantRedial runs a step that should cut the link, and fails if it did not.
func (r *faultRig) wantRedial(t *testing.T, step func()) {
	t.Helper()
	before := r.link.Accepted()
	if step(); r.link.Accepted() == before {
		t.Error("the host never dialled again, so the fault missed")
	}
}

// screenshotPath takes a screenshot of about size bytes, and returns where to download it.
func (r *faultRig) screenshotPath(t *testing.T, size int) string {
	t.Helper()
	r.device.SetScreenshotSize(size)
	params := r.lease.Params("screenshot", "/tmp/screen.png")
	params["meta"].(harness.Params)["clientArtifactPaths"] = harness.Params{"path": "/tmp/screen.png"}
	return "/artifacts/" + url.PathEscape(r.lease.Client.Call(t, "command", params).OK(t).Get("artifacts.0.artifactId").String())
}

func TestCutTunnelIsOnlyAPause(t *testing.T) {
	t.Parallel()
	r := startFaultRig(t)

	t.Run("during a command", func(t *testing.T) {
		tap := r.holdTap(t)
		r.wantRedial(t, func() {
			r.link.Cut()
			r.device.Resume()
			tap.wantAnswer(t)
		})
	})

	t.Run("while the answer waits on the host", func(t *testing.T) {
		tap, taps := r.holdTap(t), r.device.Taps()
		r.link.Refuse()
		r.device.Resume()
		harness.Eventually(t, "the tap to finish", func() bool { return r.device.Taps() > taps })
		r.relay.WaitHost(t, r.host.Name, "offline")
		r.lease.Heartbeat(t).OK(t)
		r.link.Restore()
		tap.wantAnswer(t)
	})

	t.Run("at each part of a request and of its answer", func(t *testing.T) {
		for _, direction := range []badlink.Direction{badlink.Down, badlink.Up} {
			for _, after := range []int64{1, 20, 120} {
				r.wantRedial(t, func() {
					r.link.CutAfter(direction, after)
					r.wantSessionAlive(t)
					r.wantSessionAlive(t)
				})
			}
		}
	})

	t.Run("during a build's transfer", func(t *testing.T) {
		const size = 8 << 20
		build, before := harness.APK(t, "com.example.demo", size), r.link.Bytes(badlink.Down)
		r.wantRedial(t, func() {
			r.link.CutAfter(badlink.Down, size*3/4)
			_, install := r.cli(t, "install", build.ID, build.Path)
			install.Succeed(t)
		})
		if installs := r.host.Calls(" install ", "demo"); r.device.Build(build.ID) != build.Sum || len(installs) != 1 {
			t.Errorf("the device has the build %q after %q", r.device.Build(build.ID), installs)
		}
		if carried := r.link.Bytes(badlink.Down) - before; carried >= size*7/4 {
			t.Errorf("the link carried %d bytes, so the transfer of %d began again", carried, size)
		}
	})

	t.Run("during a download", func(t *testing.T) {
		const size = 4 << 20
		r.device.SetScreenshotSize(size)
		r.wantRedial(t, func() {
			r.link.CutAfter(badlink.Up, size/2)
			job, screenshot := r.cli(t, "screenshot", "screen.png")
			if screenshot.Succeed(t); !bytes.Equal(job.Read(t, "screen.png"), r.device.Screenshot()) {
				t.Error("the download is not the screenshot")
			}
		})
	})

	t.Run("during a progress stream", func(t *testing.T) {
		r.lease.Command(t, "close").OK(t)
		r.lease.Command(t, "press", "10", "10").Refused(t, "SESSION_NOT_FOUND", "")
		scripts, before := harness.NewJob(t, harness.JobConfig{}), r.tapsSent()
		const start = "context platform=android\nopen com.android.settings\n"
		r.device.Hold()
		_, suite := r.cli(t, "test", scripts.Write(t, "first.ad", start), scripts.Write(t, "second.ad", start+"press 10 10\n"))
		suite.WaitFor(t, `first\.ad`) // while the command is still running
		harness.Eventually(t, "the second script's tap", r.device.Held)
		r.link.Cut()
		r.device.Resume()
		suite.Succeed(t)
		output := suite.Wait(t).Output()
		if strings.Count(output, "first.ad") != 1 || strings.Count(output, "second.ad") != 1 || r.tapsSent() != before+1 {
			t.Errorf("want each script once, got %d taps and:\n%s", r.tapsSent()-before, output)
		}
	})
}

func TestSilentLinkIsNoticedAndTheCommandAnswered(t *testing.T) {
	t.Parallel()
	for name, silence := range map[string]func(*badlink.Link){
		"packets dropped": (*badlink.Link).BlackHole,
		// What the stall held back arrives after all, on a tunnel that has been given up.
		"packets held back": (*badlink.Link).Stall,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := startFaultRig(t)
			tap, dials := r.holdTap(t), r.link.Accepted()
			silence(r.link)
			r.device.Resume()
			r.relay.WaitHost(t, r.host.Name, "offline")
			harness.Eventually(t, "the host to notice too", func() bool { return r.link.Accepted() > dials })
			r.link.Restore()
			tap.wantAnswer(t)
			r.wantSessionAlive(t)
		})
	}
}

func TestSlowLinkWithAFullQueueIsNotDropped(t *testing.T) {
	t.Parallel()
	const (
		bytesPerSecond = 1_000_000 / 8
		// Longer than it takes to give up on a silent link.
		seconds = 18
	)
	r := startFaultRig(t)
	path := r.screenshotPath(t, seconds*bytesPerSecond)
	dials := r.link.Accepted()
	r.link.SetShape(badlink.Shape{Delay: 20 * time.Millisecond, BitsPerSecond: 8 * bytesPerSecond, Queue: 2 * bytesPerSecond})
	if download := r.lease.Client.Do(t, http.MethodGet, path, "").OK(t); !bytes.Equal(download.Body, r.device.Screenshot()) {
		t.Error("the download is not the screenshot")
	}
	if redials := r.link.Accepted() - dials; redials > 0 {
		t.Errorf("the host dialled again %d times", redials)
	}
}

func TestStalledCallerHoldsUpNobody(t *testing.T) {
	t.Parallel()
	const size = 48 << 20
	r := startFaultRig(t)
	path := r.screenshotPath(t, size)
	stalled, err := r.lease.Client.Open(t.Context(), http.MethodGet, path, nil)
	harness.Check(t, err)
	defer stalled.Body.Close()
	_, err = io.CopyN(io.Discard, stalled.Body, 1<<20)
	harness.Check(t, err)

	r.wantSessionAlive(t)
	if download := r.lease.Client.Do(t, http.MethodGet, path, "").OK(t); !bytes.Equal(download.Body, r.device.Screenshot()) {
		t.Error("the second download is not the screenshot")
	}
	if carried := r.link.Bytes(badlink.Up); carried >= 2*size {
		t.Errorf("the link carried %d bytes, so the relay took in all of the download that nobody reads", carried)
	}
}
