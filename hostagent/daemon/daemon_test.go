package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/harness"
)

const handle = "0123456789abcdef"

func newLauncher(t *testing.T, mac *harness.Mac, config Config) *Launcher {
	t.Helper()
	install, _ := packageOf(mac.AgentDevice())
	install.Node = harness.Node(t)
	config.Logger, config.Install, config.Env = slog.New(slog.DiscardHandler), install, mac.DaemonEnv()
	config.StateDir = filepath.Join(mac.Dir, "agent")
	l, err := NewLauncher(config)
	harness.Check(t, err)
	return l
}

func startLease(t *testing.T, l *Launcher) *Daemon {
	t.Helper()
	d, err := l.StartLease(t.Context(), handle, protocol.Device{ID: "emulator-5554", Platform: protocol.PlatformAndroid}, nil)
	harness.Check(t, err)
	return d
}

func command(ctx context.Context, d *Daemon, name string, positionals ...string) (string, error) {
	reply, err := d.Post(ctx, []byte(harness.Envelope("command", harness.Params{
		"command": name, "positionals": append([]string{}, positionals...), "flags": harness.Params{"platform": "android"},
		"meta": harness.Params{"tenantId": d.scope.Tenant, "runId": d.scope.Run, "leaseId": d.scope.LeaseID, "sessionIsolation": "tenant"},
	})))
	if err != nil {
		return "", err
	}
	defer reply.Close()
	text, err := io.ReadAll(reply)
	return string(text), err
}

func mustRun(t *testing.T, d *Daemon, name string, positionals ...string) {
	t.Helper()
	if text, err := command(t.Context(), d, name, positionals...); err != nil || !strings.Contains(text, `"ok":true`) {
		t.Fatalf("%s: %s, %v", name, text, err)
	}
}

func wantGone(t *testing.T, d *Daemon) {
	t.Helper()
	records, _ := os.ReadDir(d.launcher.recordPath(""))
	if _, err := os.Stat(d.dir); err == nil || birthOf(d.pid) != "" || len(records) > 0 {
		t.Errorf("something is left of the daemon: directory %v, process %q, records %v", err == nil, birthOf(d.pid), records)
	}
}

func TestALeasesDaemonIsConfinedAndLeavesOnlyItsLogs(t *testing.T) {
	t.Parallel()
	mac := harness.NewMac(t, harness.MacConfig{Android: 2})
	d := startLease(t, newLauncher(t, mac, Config{}))
	if devices, err := d.Devices(t.Context()); err != nil || len(devices) != 1 || devices[0].ID != "emulator-5554" {
		t.Errorf("the daemon sees %v, %v", devices, err)
	}
	for refused, want := range map[string]string{"doctor": "DAEMON_POLICY_DENIED", "install app /etc/hostname": "REMOTE_HOST_INPUT_DENIED"} {
		words := strings.Fields(refused)
		if text, _ := command(t.Context(), d, words[0], words[1:]...); !strings.Contains(text, want) {
			t.Errorf("%s gave %s", refused, text)
		}
	}
	mustRun(t, d, "open", "com.android.settings")
	mustRun(t, d, "close")
	mustRun(t, d, "open", "com.android.settings")
	harness.Check(t, os.WriteFile(filepath.Join(d.dir, stateDir, "daemon.log"), []byte("token "+d.registration.Token+"\n"), 0o600))
	readOnly := filepath.Join(d.dir, tempDir, "Demo.app")
	harness.Check(t, errors.Join(os.MkdirAll(filepath.Join(readOnly, "Frameworks"), 0o700), os.Chmod(readOnly, 0o500)))

	d.Stop()
	wantGone(t, d)
	kept, _ := filepath.Glob(filepath.Join(d.launcher.logs.dir, "*"+handle+".log"))
	if len(kept) != 1 {
		t.Fatalf("kept logs: %v", kept)
	}
	text, _ := os.ReadFile(kept[0])
	info, _ := os.Stat(kept[0])
	if !strings.Contains(string(text), "token [redacted]") || !strings.Contains(string(text), "doctor") || info.Mode() != 0o600 {
		t.Errorf("the kept log has mode %v and holds:\n%s", info.Mode(), text)
	}
}

func TestTheListingDaemonSeesEveryDeviceButNotTheDesktop(t *testing.T) {
	t.Parallel()
	mac := harness.NewMac(t, harness.MacConfig{Android: 1, IOS: 1})
	d, err := newLauncher(t, mac, Config{}).StartListing(t.Context())
	harness.Check(t, err)
	defer d.Stop()
	devices, err := d.Devices(t.Context())
	harness.Check(t, err)
	var got []string
	for _, device := range devices {
		got = append(got, fmt.Sprint(device.Platform, " ", device.Kind, " ", device.ID, " ", device.Booted))
	}
	slices.Sort(got)
	if want := []string{"android emulator emulator-5554 true", "ios simulator " + mac.IOS[0].ID() + " true"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

// Node closes a connection after 5 to 6 idle seconds, and does so before it reads
// a request that came while it was stalled.
func TestNoCommandIsLostToTheKeepAliveTimeout(t *testing.T) {
	t.Parallel()
	mac := harness.NewMac(t, harness.MacConfig{Android: 1})
	d := startLease(t, newLauncher(t, mac, Config{ProbeEvery: time.Hour}))
	defer d.Stop()
	mustRun(t, d, "open", "com.android.settings")
	time.Sleep(100 * time.Millisecond)
	harness.Check(t, syscall.Kill(d.pid, syscall.SIGSTOP))
	time.AfterFunc(keepAliveTimeout+2*time.Second, func() { _ = syscall.Kill(d.pid, syscall.SIGCONT) })
	mustRun(t, d, "press", "180", "270")
	time.Sleep(keepAliveTimeout + 2*time.Second)
	mustRun(t, d, "press", "180", "270")
	if taps := mac.Calls("input tap"); len(taps) != 2 {
		t.Errorf("two presses gave %q", taps)
	}
}

func TestACommandIsNotSentAgainWhenItsDaemonDies(t *testing.T) {
	t.Parallel()
	mac := harness.NewMac(t, harness.MacConfig{Android: 1})
	d := startLease(t, newLauncher(t, mac, Config{}))
	mustRun(t, d, "open", "com.android.settings")
	mac.Android[0].Hold()
	failed := make(chan error)
	go func() { _, err := command(t.Context(), d, "press", "180", "270"); failed <- err }()
	harness.Eventually(t, "the tap to begin", mac.Android[0].Held)
	harness.Check(t, syscall.Kill(d.pid, syscall.SIGKILL))
	if err := <-failed; err == nil {
		t.Error("the command succeeded")
	}
	<-d.Done()
	if !strings.Contains(d.Err().Error(), "killed") || len(mac.Calls("input tap")) != 1 {
		t.Errorf("ended with %q after %q", d.Err(), mac.Calls("input tap"))
	}
	d.Stop()
	wantGone(t, d)
}

// fakeDaemon registers itself as a daemon would, and then never answers.
func fakeDaemon(registration string) string {
	return `sleep 600 & echo $! > child; echo '` + registration + `' > "$AGENT_DEVICE_STATE_DIR/daemon.json"; wait`
}

const goodRegistration = `{"httpPort":%d,"token":"x","version":"0.22.0","policyDigest":"x"}`

func startFake(t *testing.T, mac *harness.Mac, config Config) (d *Daemon, child int) {
	t.Helper()
	// The port is ours, and nothing that connects to it is answered.
	silent, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	harness.Check(t, err)
	t.Cleanup(func() { _ = silent.Close() })
	config.Command = fakeDaemon(fmt.Sprintf(goodRegistration, silent.Addr().(*net.TCPAddr).Port))
	d, err = newLauncher(t, mac, config).StartListing(t.Context())
	harness.Check(t, err)
	t.Cleanup(d.Stop)
	text, _ := os.ReadFile(filepath.Join(d.dir, workDir, "child"))
	if child, _ = strconv.Atoi(strings.TrimSpace(string(text))); birthOf(child) == "" {
		t.Fatal("the fake daemon has no child")
	}
	return d, child
}

func TestAFrozenDaemonIsGivenUpWithItsChildren(t *testing.T) {
	t.Parallel()
	d, child := startFake(t, harness.NewMac(t, harness.MacConfig{}), Config{ProbeEvery: 20 * time.Millisecond})
	<-d.Done()
	if !strings.Contains(d.Err().Error(), "did not answer") {
		t.Errorf("ended with %q", d.Err())
	}
	d.Stop()
	wantGone(t, d)
	harness.Eventually(t, "the child to go", func() bool { return birthOf(child) == "" })
}

func TestTheNextRunStopsLeftoversButNoStranger(t *testing.T) {
	t.Parallel()
	mac := harness.NewMac(t, harness.MacConfig{})
	d, child := startFake(t, mac, Config{ProbeEvery: time.Hour})
	stranger := exec.Command("sleep", "600")
	stranger.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	harness.Check(t, stranger.Start())
	defer func() { _, _ = stranger.Process.Kill(), stranger.Wait() }()
	harness.Check(t, d.launcher.writeRecord("recycled", record{Dir: mac.Home, PID: stranger.Process.Pid, Birth: birthOf(os.Getpid()) + "0"}))
	harness.Check(t, os.WriteFile(d.launcher.recordPath("damaged"), []byte(`{"dir":`), 0o600))

	newLauncher(t, mac, Config{})
	wantGone(t, d)
	harness.Eventually(t, "the child to go", func() bool { return birthOf(child) == "" })
	if _, err := os.Stat(mac.Home); err != nil || birthOf(stranger.Process.Pid) == "" {
		t.Error("a process or directory that was not a daemon's is gone")
	}
}

func TestAnUnfitDaemonIsRefusedAndClearedAway(t *testing.T) {
	t.Parallel()
	mac := harness.NewMac(t, harness.MacConfig{})
	for command, want := range map[string]string{
		fakeDaemon(`{"httpPort":1,"version":"0.21.36"}`):                   "did not load its policy",
		fakeDaemon(`{"httpPort":1,"version":"0.19.3","policyDigest":"x"}`): "0.19.3 is too old",
		"echo no such VM; exit 3":                                          "(exit status 3) while starting: no such VM",
	} {
		l := newLauncher(t, mac, Config{Command: command})
		_, err := l.StartListing(t.Context())
		if records, _ := os.ReadDir(l.recordPath("")); err == nil || !strings.Contains(err.Error(), want) || len(records) > 0 {
			t.Errorf("got %v and records %v, want %q", err, records, want)
		}
	}
}

func TestKeptLogsAreBoundedInSizeAndAge(t *testing.T) {
	t.Parallel()
	keeper, dir := &logKeeper{dir: t.TempDir()}, t.TempDir()
	for i := range 8 {
		path := filepath.Join(dir, "state", "sessions", strconv.Itoa(i), "runner.log")
		harness.Check(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, nil, 0o600), os.Truncate(path, 3<<20)))
	}
	old := filepath.Join(keeper.dir, "20200101T000000Z-large.log")
	harness.Check(t, errors.Join(os.WriteFile(old, nil, 0o600), os.Truncate(old, maxLogsSize)))
	harness.Check(t, keeper.keep(handle, dir, ""))
	kept, _ := os.ReadDir(keeper.dir)
	if info, _ := kept[0].Info(); len(kept) != 1 || info.Size() < maxDaemonLog || info.Size() > maxDaemonLog+1000 {
		t.Fatalf("kept %v, the first of %d bytes", kept, info.Size())
	}
	keeper.prune(time.Now().Add(maxLogAge + time.Hour))
	if kept, _ = os.ReadDir(keeper.dir); len(kept) > 0 {
		t.Errorf("%v did not expire", kept)
	}
}
