package e2e

import (
	"bytes"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

const settingsApp = "com.android.settings"

// commandWith sends a command with flags, and with more in meta.
func commandWith(t *testing.T, lease harness.Lease, line []string, flags, meta harness.Params) harness.Reply {
	t.Helper()
	return lease.Client.Call(t, "command", commandParams(lease, line, flags, meta))
}

func commandParams(lease harness.Lease, line []string, flags, meta harness.Params) harness.Params {
	params := lease.Params(line[0], line[1:]...)
	params["flags"] = flags
	for key, value := range meta {
		params["meta"].(harness.Params)[key] = value
	}
	return params
}

func scriptBundle(entry, text string) harness.Params {
	return harness.Params{"entry": entry, "files": harness.Params{entry: text}}
}

// everyCommand has a call of each command that needs only an open app. daemonSays
// is set where the daemon itself declines, as it would without a relay.
var everyCommand = []struct {
	line       string
	input      harness.Params
	daemonSays string
}{
	{line: "snapshot"}, {line: "diff|snapshot"}, {line: "wait|1"}, {line: "alert|get"}, {line: "find|Tap me|exists"},
	{line: `click|label="Tap me"`}, {line: "longpress|10|10|1"}, {line: "press|10|10"}, {line: "focus|10|10"},
	{line: "fill|editable=true|hello"}, {line: "type|!"}, {line: `get|text|label="Tap me"`}, {line: `is|visible|label="Tap me"`},
	{line: "scroll|down"}, {line: "orientation|portrait"}, {line: "telephony|sms|5551234|hi"}, {line: "hardware-button|volume-up"},
	{line: "swipe", input: harness.Params{"from": harness.Params{"x": 100, "y": 400}, "to": harness.Params{"x": 100, "y": 100}}},
	{line: "gesture", input: harness.Params{"kind": "swipe", "preset": "left"}},
	{line: "react-native|dismiss-overlay"}, {line: "apps"}, {line: "appstate"}, {line: "boot"}, {line: "capabilities"},
	{line: "clipboard|write|copied"}, {line: "keyboard|status"}, {line: "settings|airplane|on"}, {line: "runtime|show"},
	{line: "push|" + settingsApp + `|{"action":"ping"}`}, {line: "logs|start"}, {line: "network|dump"}, {line: "logs|stop"}, {line: "perf|frames"},
	{line: "events"}, {line: "session_list"}, {line: "devices"}, {line: "artifacts"}, {line: "back"}, {line: "app-switcher"}, {line: "home"},
	{line: "trigger-app-event|ping", daemonSays: "UNSUPPORTED_OPERATION"},
	{line: "tv-remote|up", daemonSays: "UNSUPPORTED_OPERATION"},
	{line: "fold|open", daemonSays: "UNSUPPORTED_OPERATION"},
	{line: "action-button", daemonSays: "UNSUPPORTED_OPERATION"},
	{line: "prepare|ios-runner", daemonSays: "UNSUPPORTED_OPERATION"},
}

// commandsOfTheCLI are those that the CLI and the tests of confinement send.
const commandsOfTheCLI = "open close install reinstall uninstall install-from-source screenshot record trace batch replay test"

func TestEveryAllowedCommandReachesTheDaemon(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	device, lease := pool.Hosts[0].Android[0], pool.Client(t, "acme").Allocate(t, nil)
	lease.Command(t, "open", settingsApp).OK(t)
	sent := strings.Fields(commandsOfTheCLI)
	for _, c := range everyCommand {
		line := strings.Split(c.line, "|")
		params := lease.Params(line[0], line[1:]...)
		if c.input != nil {
			params["input"] = c.input
		}
		reply, said := lease.Client.Call(t, "command", params), ""
		if reply.Error != nil {
			said = reply.Error.Code
		}
		if said != c.daemonSays {
			t.Errorf("%s: %v", c.line, reply)
		}
		if text := string(reply.Body); strings.Contains(text, pool.Hosts[0].Dir) {
			t.Errorf("%s shows a path of the host: %s", c.line, text)
		}
		sent = append(sent, line[0])
	}
	for _, name := range protocol.PolicyCommands() {
		if !slices.Contains(sent, name) {
			t.Errorf("%s is allowed and not tested", name)
		}
	}
	if device.Taps() == 0 || device.Text() != "hello!" || device.Clipboard() != "copied" || device.Setting("airplane") != "enabled" {
		t.Errorf("the device has %d taps, the text %q and %q on its clipboard", device.Taps(), device.Text(), device.Clipboard())
	}
}

func TestTheCLIRunsScriptsAndFetchesTheirFiles(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	device, job, build := pool.Hosts[0].Android[0], pool.NewJob(t, harness.JobConfig{}), harness.APK(t, "com.example.demo", 1000)
	job.Connect(t, harness.Profile{Platform: "android"})
	job.Run(t, "reinstall", build.ID, build.Path)
	job.Run(t, "open", build.ID)
	job.Run(t, "batch", "--steps", `[{"command":"press","input":{"target":{"kind":"selector","selector":"label=\"Tap me\""}}},{"command":"snapshot","input":{}}]`)
	if device.Taps() != 1 {
		t.Errorf("the batch tapped %d times", device.Taps())
	}
	cliCaptures(t, job, device)

	if failure := job.Fail(t, "press", `label="No such button"`); failure.Hint == "" {
		t.Errorf("the failure has no hint: %+v", failure)
	}
	if record := textUnder(t, job.Path(".agent-device/remote-diagnostics")); !strings.Contains(record, "request_failed") {
		t.Errorf("the fetched diagnostics are %q", record)
	}
	job.Run(t, "close")

	const script = "context platform=android\nopen com.example.demo\npress \"label=\\\"Tap me\\\"\"\nscreenshot shot.png\nclose\n"
	job.Write(t, "flow.ad", script)
	job.Run(t, "replay", "flow.ad")
	job.Run(t, "test", "flow.ad", "--artifacts-dir", "results")
	if results := textUnder(t, job.Path("results")); !strings.Contains(results, script) || device.Taps() != 3 {
		t.Errorf("after %d taps, the results are %.2000q", device.Taps(), results)
	}
	job.Run(t, "uninstall", build.ID)
	if slices.Contains(device.Apps(), build.ID) {
		t.Error("the app is still installed")
	}
}

func cliCaptures(t *testing.T, job *harness.Job, device standin.Device) {
	job.Run(t, "record", "start", "clips/demo")
	if stopped := job.Run(t, "record", "stop", "--json"); gjson.Get(stopped, "data.outPath").Str != job.Path("clips/demo.mp4") {
		t.Errorf("record stop says %s", stopped)
	}
	if !bytes.Equal(job.Read(t, "clips/demo.mp4"), device.Recording()) || !gjson.ValidBytes(job.Read(t, "clips/demo.gesture-telemetry.json")) {
		t.Error("the recording is not the device's")
	}
	job.Run(t, "trace", "start", "steps.log")
	job.Run(t, "trace", "stop", "steps.log")
	job.Read(t, "steps.log")
	job.Run(t, "perf", "trace", "start", "--kind", "perfetto", "--out", "app.perfetto-trace")
	job.Run(t, "perf", "trace", "stop", "--kind", "perfetto")
	if !bytes.Equal(job.Read(t, "app.perfetto-trace"), device.Capture()) {
		t.Error("the trace is not the device's")
	}
	job.Run(t, "logs", "start")
	harness.Eventually(t, "the app's log to have its line", func() bool {
		path := gjson.Get(job.Run(t, "logs", "path", "--json"), "data.path").Str
		log, err := os.ReadFile(path)
		if err != nil || filepath.Dir(path) != job.Dir {
			t.Fatalf("the log is at %q: %v", path, err)
		}
		return strings.Contains(string(log), device.LogLine())
	})
}

// textUnder joins the contents of all files under dir.
func textUnder(t *testing.T, dir string) string {
	t.Helper()
	var all strings.Builder
	harness.Check(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(filepath.Join(dir, name))
		all.Write(content)
		return err
	}))
	return all.String()
}

func TestTakeoverPausesTheAgent(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	device, lease := pool.Hosts[0].Android[0], pool.Client(t, "acme").Allocate(t, harness.Params{"backend": "android-instance"})
	lease.Command(t, "open", settingsApp).OK(t)
	person := pool.NewJob(t, harness.JobConfig{}).Start(t, "takeover", "--tenant", "acme", "--run-id", lease.Run, "--lease-id", lease.ID, "--session-isolation", "tenant")
	holds := func() []gjson.Result { return lease.Command(t, "human_control", "list").OK(t).Get("holds").Array() }
	harness.Eventually(t, "the takeover", func() bool { return person.Exited() || len(holds()) == 1 })

	for _, reply := range []harness.Reply{lease.Command(t, "press", "10", "10"), lease.Command(t, "clipboard", "write", "x"), lease.Release(t)} {
		if reply.Refused(t, "DEVICE_IN_USE", "human_control_active"); reply.Status != http.StatusLocked {
			t.Errorf("got %v", reply)
		}
	}
	lease.Command(t, "snapshot").OK(t)
	lease.Command(t, "clipboard", "read").OK(t)
	if key := holds()[0].Get("scope.deviceKey").Str; device.Taps() != 0 || key != lease.DeviceKey {
		t.Errorf("%d taps during the takeover of %q", device.Taps(), key)
	}
	person.Stop(t)
	lease.Command(t, "press", `label="Tap me"`).OK(t)

	lease.Command(t, "human_control", "put", "h", `{"ttlMs":1}`).Refused(t, "INVALID_ARGS", "")
	if hold := lease.Command(t, "human_control", "put", "h", `{"reason":"login"}`).OK(t); hold.Get("hold.expiresAt").Int() == 0 {
		t.Errorf("a takeover without a TTL never ends: %v", hold)
	}
	for _, want := range []bool{true, false} {
		if removed := lease.Command(t, "human_control", "remove", "h").OK(t); removed.Get("released").Bool() != want {
			t.Errorf("want released %v, got %v", want, removed)
		}
	}
}
