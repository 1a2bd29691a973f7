package forward_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"log/slog"
	"maps"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/hostagent/builds"
	"github.com/device-relay/device-relay/hostagent/daemon"
	"github.com/device-relay/device-relay/hostagent/forward"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/harness"
)

const handle = "0123456789abcdef"

// lease is a Forwarder in front of a real daemon.
type lease struct {
	*forward.Forwarder
	mac    *harness.Mac
	daemon *daemon.Daemon
	cache  *builds.Cache
	// private is what no answer may hold.
	private []string
}

func startLease(t *testing.T, platform string) *lease {
	t.Helper()
	config := harness.MacConfig{Android: 1}
	if platform == protocol.PlatformIOS {
		config = harness.MacConfig{IOS: 1}
	}
	l := &lease{mac: harness.NewMac(t, config)}
	install := daemon.Install{Node: harness.Node(t), Package: filepath.Join(harness.NodeModules(t), "agent-device")}
	launcher, err := daemon.NewLauncher(daemon.Config{
		Logger: slog.New(slog.DiscardHandler), Install: install, Env: l.mac.DaemonEnv(), StateDir: filepath.Join(l.mac.Dir, "agent"),
	})
	harness.Check(t, err)
	device := protocol.Device{ID: append(l.mac.Android, l.mac.IOS...)[0].ID(), Platform: platform}
	l.daemon, err = launcher.StartLease(t.Context(), handle, device, nil)
	harness.Check(t, err)
	t.Cleanup(l.daemon.Stop)
	l.cache, err = builds.Open(t.TempDir(), 1<<20)
	harness.Check(t, err)
	l.Forwarder, err = forward.New(handle, l.daemon, l.cache)
	harness.Check(t, err)
	t.Cleanup(l.Close)
	registration, err := os.ReadFile(filepath.Join(l.daemon.Dir(), "state", "daemon.json"))
	harness.Check(t, err)
	l.private = []string{l.daemon.Dir(), l.mac.Dir, install.Package, gjson.GetBytes(registration, "token").Str, "t" + handle + ":"}
	return l
}

type request struct {
	command     string
	positionals []string
	flags, meta harness.Params
	build       *protocol.BuildRef
}

type answer struct {
	bytes.Buffer
	stream bool
}

func (a *answer) Start(_ int, stream bool) { a.stream = stream }

func (l *lease) try(ctx context.Context, r request) (*answer, error) {
	scope := protocol.DaemonScopeOf(handle)
	meta := harness.Params{"tenantId": scope.Tenant, "runId": scope.Run, "leaseId": scope.LeaseID, "sessionIsolation": "tenant"}
	maps.Copy(meta, r.meta)
	flags := harness.Params{"platform": "android"}
	maps.Copy(flags, r.flags)
	body := harness.Envelope("command", harness.Params{
		"command": r.command, "positionals": append([]string{}, r.positionals...), "flags": flags, "meta": meta,
	})
	var out answer
	return &out, l.Call(ctx, &protocol.Call{Command: r.command, Build: r.build, Body: []byte(body)}, &out)
}

// call returns the JSON-RPC envelope of an answer that holds nothing private.
func (l *lease) call(t *testing.T, r request) gjson.Result {
	t.Helper()
	out, err := l.try(t.Context(), r)
	harness.Check(t, err)
	l.wantMasked(t, out.String())
	if !out.stream {
		return gjson.Parse(out.String())
	}
	lines := strings.Split(strings.TrimSpace(out.String()), "\n")
	return gjson.Get(lines[len(lines)-1], "response")
}

func (l *lease) run(t *testing.T, r request) gjson.Result {
	t.Helper()
	envelope := l.call(t, r)
	if !envelope.Get("result.ok").Bool() {
		t.Fatalf("%s failed: %s", r.command, envelope)
	}
	return envelope.Get("result.data")
}

func (l *lease) wantMasked(t *testing.T, text string) {
	t.Helper()
	for _, private := range l.private {
		if strings.Contains(text, private) {
			t.Errorf("%q shows in:\n%s", private, text)
		}
	}
}

func (l *lease) download(t *testing.T, download protocol.Download) []byte {
	t.Helper()
	file, err := l.Open(t.Context(), download)
	harness.Check(t, err)
	defer file.Close()
	content, err := io.ReadAll(file)
	if err != nil || int64(len(content)) != file.Size-download.Offset {
		t.Fatalf("read %d bytes of %d from %d: %v", len(content), file.Size, download.Offset, err)
	}
	return content
}

// artifact downloads the first artifact of a result, and then its second half again.
func (l *lease) artifact(t *testing.T, data gjson.Result) []byte {
	t.Helper()
	id := data.Get("artifacts.0.artifactId").Str
	whole := l.download(t, protocol.Download{ArtifactID: id})
	if half := len(whole) / 2; !bytes.Equal(l.download(t, protocol.Download{ArtifactID: id, Offset: int64(half)}), whole[half:]) {
		t.Error("a resumed download differs from the first")
	}
	return whole
}

// results unpacks a test run's archive, by base name.
func (l *lease) results(t *testing.T, data gjson.Result) map[string]string {
	t.Helper()
	unzipped, err := gzip.NewReader(bytes.NewReader(l.artifact(t, data)))
	harness.Check(t, err)
	files := map[string]string{}
	for archive := tar.NewReader(unzipped); ; {
		header, err := archive.Next()
		if err == io.EOF {
			return files
		}
		harness.Check(t, err)
		content, _ := io.ReadAll(archive)
		l.wantMasked(t, header.Name+"\n"+string(content))
		if header.Uname != "" {
			t.Errorf("%s names its owner, %s", header.Name, header.Uname)
		}
		files[path.Base(header.Name)] = string(content)
	}
}

func (l *lease) cached(t *testing.T, content []byte, name, artifactType string) *protocol.BuildRef {
	t.Helper()
	sum := sha256.Sum256(content)
	digest := hex.EncodeToString(sum[:])
	offer := protocol.BuildOffer{Key: digest, SHA256: digest, Size: int64(len(content))}
	harness.Check(t, l.cache.Receive(offer, io.NopCloser(bytes.NewReader(content)), func(int64) error { return nil }))
	return &protocol.BuildRef{Key: digest, FileName: name, ArtifactType: artifactType}
}

func wantError(t *testing.T, err error, code protocol.Code, reason string) {
	t.Helper()
	if known, ok := errors.AsType[*protocol.Error](err); !ok || known.Code != code || known.Reason != reason || known.Hint == "" {
		t.Errorf("got %#v, want %s %s with a hint", err, code, reason)
	}
}

func sources(entry string, files map[string]string) harness.Params {
	return harness.Params{"replayScriptSources": []any{harness.Params{"entry": entry, "files": files}}}
}

func testRun(flags harness.Params) request {
	return request{command: "test", positionals: []string{"suite"}, flags: flags, meta: harness.Params{
		"requestProgress": "replay-test", "clientArtifactPaths": harness.Params{"artifactsDir": "/sandbox/results"},
	}}
}

func TestCommandsAndFiles(t *testing.T) {
	t.Parallel()
	l := startLease(t, protocol.PlatformAndroid)
	device, app := l.mac.Android[0], harness.APK(t, "com.example.demo", 1000)

	t.Run("a cached build is installed", func(t *testing.T) {
		apk, _ := os.ReadFile(app.Path)
		install := request{command: "install", positionals: []string{app.ID, "/sandbox/demo.apk"}, build: l.cached(t, apk, "demo.apk", "file")}
		if l.run(t, install); device.Build(app.ID) != app.Sum {
			t.Errorf("the device has %v", device.Apps())
		}
		install.build = &protocol.BuildRef{Key: strings.Repeat("0", 64)}
		_, err := l.try(t.Context(), install)
		wantError(t, err, protocol.CodeCommandFailed, "RESOURCE_EXPIRED")
	})
	t.Run("a session has the caller's name", func(t *testing.T) {
		if data := l.run(t, request{command: "open", positionals: []string{app.ID}}); data.Get("session").Str != "default" {
			t.Errorf("open gave %s", data)
		}
		l.run(t, request{command: "session_list"})
		l.run(t, request{command: "events"})
	})
	t.Run("an artifact can be fetched again", func(t *testing.T) {
		data := l.run(t, request{command: "screenshot"})
		if !bytes.Equal(l.artifact(t, data), device.Screenshot()) {
			t.Error("the screenshot is not the device's")
		}
		id := data.Get("artifacts.0.artifactId").Str
		if listing := l.download(t, protocol.Download{Listing: true}); !bytes.Contains(listing, []byte(id)) {
			t.Errorf("the listing is %s", listing)
		}
		_, err := l.Open(t.Context(), protocol.Download{ArtifactID: id, Offset: 1 << 30})
		wantError(t, err, protocol.CodeInvalidArgs, "")
		for _, id := range []string{"unknown", "log-unknown", "policy.json"} {
			_, err = l.Open(t.Context(), protocol.Download{ArtifactID: id})
			wantError(t, err, protocol.CodeCommandFailed, "RESOURCE_EXPIRED")
		}
	})
	t.Run("a failure's diagnostics are served", func(t *testing.T) {
		record := l.call(t, request{command: "press", positionals: []string{`label="Nowhere"`}}).Get("error.data.diagnosticsRecord")
		of := protocol.Diagnostics{Session: record.Get("session").Str, RequestID: record.Get("requestId").Str}
		text := string(l.download(t, protocol.Download{Diagnostics: &of}))
		if l.wantMasked(t, text); !strings.Contains(text, "press") {
			t.Errorf("the record is %s", text)
		}
	})
	t.Run("a trace is masked", func(t *testing.T) {
		l.run(t, request{command: "trace", positionals: []string{"start"}})
		l.run(t, request{command: "screenshot", meta: harness.Params{"debug": true}})
		text := string(l.artifact(t, l.run(t, request{command: "trace", positionals: []string{"stop"}})))
		if l.wantMasked(t, text); !strings.Contains(text, "screenshot") {
			t.Errorf("the trace is %s", text)
		}
	})
	t.Run("the app's log is published", func(t *testing.T) {
		if log := l.artifact(t, l.run(t, request{command: "logs"})); len(log) > 0 {
			t.Errorf("before anything was logged, the log is %q", log)
		}
		l.run(t, request{command: "logs", positionals: []string{"mark", "checkout begins"}})
		data := l.run(t, request{command: "logs", positionals: []string{"path"}, meta: harness.Params{"requestProgress": "command"}})
		if log := l.artifact(t, data); !bytes.Contains(log, []byte("checkout begins")) {
			t.Errorf("the log is %q", log)
		}
		for range 20 {
			l.run(t, request{command: "logs"})
		}
		if copies, _ := filepath.Glob(filepath.Join(l.daemon.Dir(), "log-*")); len(copies) != 8 {
			t.Errorf("%d copies of the log are kept", len(copies))
		}
	})
	t.Run("hanging up cancels the command", func(t *testing.T) {
		ctx, hangUp := context.WithCancel(t.Context())
		before, ended := len(l.mac.Calls("am instrument")), make(chan error)
		go func() {
			_, err := l.try(ctx, request{command: "wait", positionals: []string{"text", "never", "600000"}})
			ended <- err
		}()
		harness.Eventually(t, "the wait to begin", func() bool { return len(l.mac.Calls("am instrument")) > before })
		hangUp()
		if err := <-ended; err == nil {
			t.Error("the cancelled command succeeded")
		}
		// The session takes one command at a time.
		l.run(t, request{command: "close"})
	})
}

func TestABundleKeepsItsName(t *testing.T) {
	t.Parallel()
	l := startLease(t, protocol.PlatformIOS)
	for _, name := range []string{"My Demo.app", "デモ.app"} {
		app := harness.AppBundle(t, "com.example.demo", 1000)
		dir := filepath.Dir(app.Path)
		harness.Check(t, os.Rename(app.Path, filepath.Join(dir, name)))
		archive := filepath.Join(t.TempDir(), "app.tgz")
		harness.Start(t, harness.Command{Name: "tar", Args: []string{harness.Need(t, "tar"), "czf", archive, "-C", dir, name}, Env: os.Environ()}).Succeed(t)
		content, _ := os.ReadFile(archive)
		l.run(t, request{
			command: "install", positionals: []string{app.ID, "/sandbox/" + name},
			flags: harness.Params{"platform": "ios"}, build: l.cached(t, content, name, "app-bundle"),
		})
		if l.mac.IOS[0].Build(app.ID) != app.Sum {
			t.Errorf("%s was not installed", name)
		}
	}
	_, err := l.try(t.Context(), request{command: "install", build: l.cached(t, []byte("no archive"), "Demo.app", "app-bundle")})
	if known := protocol.AsError(err); known.Reason == "INTERNAL" || known.Hint == "" {
		t.Errorf("a broken bundle gave %#v", known)
	}
	l.wantMasked(t, err.Error())
}

func TestTestsRunFromTheTextThatWasSent(t *testing.T) {
	t.Parallel()
	l := startLease(t, protocol.PlatformAndroid)
	const script = "context platform=android\nopen com.android.settings\nscreenshot\nclose\n"
	// The same path on the host holds something else.
	entry := filepath.Join(l.mac.Home, "suite.ad")
	harness.Check(t, os.WriteFile(entry, []byte("the owner's own file"), 0o600))
	l.private[1] = "the owner's own file"

	t.Run("alone", func(t *testing.T) {
		data := l.run(t, testRun(sources(entry, map[string]string{entry: script})))
		files := l.results(t, data)
		if data.Get("passed").Int() != 1 || data.Get("tests.0.file").Str != entry {
			t.Errorf("the run gave %s", data)
		}
		if files["replay.ad"] != script || !strings.Contains(files["result.txt"], "file: "+entry+"\n") {
			t.Errorf("the results are %q", files)
		}
	})
	t.Run("as a step of a batch", func(t *testing.T) {
		step := harness.Params{"command": "test", "positionals": []string{"suite"}, "flags": sources(entry, map[string]string{entry: script})}
		batch := testRun(harness.Params{"batchSteps": []any{step}})
		batch.command, batch.positionals = "batch", nil
		if files := l.results(t, l.run(t, batch).Get("results.0.data")); files["replay.ad"] != script {
			t.Errorf("the results are %q", files)
		}
	})
	t.Run("failing", func(t *testing.T) {
		data := l.run(t, testRun(sources("/sandbox/a.ad", map[string]string{"/sandbox/a.ad": "context platform=android\nopen com.android.settings\npress label=Nowhere\n"})))
		if files := l.results(t, data); data.Get("failed").Int() != 1 || !strings.Contains(files["failure.txt"], "file: /sandbox/a.ad\n") {
			t.Errorf("the run gave %s and %q", data, files)
		}
	})
	t.Run("with includes", func(t *testing.T) {
		const head = "appId: com.android.settings\n---\n"
		flags := sources("/sandbox/flows/main.yaml", map[string]string{
			"/sandbox/flows/main.yaml": head + "- runFlow: ../launch.yaml\n- runFlow: /sandbox/tap.yaml\n",
			"/sandbox/launch.yaml":     head + "- launchApp\n",
			"/sandbox/tap.yaml":        head + "- tapOn: Tap me\n",
		})
		flags["replayBackend"] = "maestro"
		if data := l.run(t, testRun(flags)); data.Get("passed").Int() != 1 || l.mac.Android[0].Taps() != 1 {
			t.Errorf("the run gave %s", data)
		}
	})
	t.Run("bad scripts are refused", func(t *testing.T) {
		for _, flags := range []harness.Params{
			sources("/sandbox/../a.ad", map[string]string{"/sandbox/../a.ad": script}),
			sources("/", map[string]string{"/": script}),
			sources("/a\x00.ad", map[string]string{"/a\x00.ad": script}),
			sources(entry, map[string]string{"/other.ad": script}),
			sources("/a.ad", map[string]string{"/a.ad": strings.Repeat("#", 1<<20)}),
			{"replayScriptSources": "a.ad"},
		} {
			_, err := l.try(t.Context(), testRun(flags))
			wantError(t, err, protocol.CodeInvalidArgs, "")
		}
	})
	if _, err := os.Stat(filepath.Join(l.daemon.Dir(), "scripts")); err == nil {
		t.Error("the scripts outlast their runs")
	}
}
