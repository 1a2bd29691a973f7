package harness

import (
	"cmp"
	_ "embed"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/device-relay/device-relay/test/standin"
)

//go:embed preload.mjs
var preload []byte

// MacConfig says what a [Mac] has.
type MacConfig struct {
	// Name defaults to "mac1"; in a pool, to mac1, mac2 and so on.
	Name string
	// Android counts running emulators: emulator-5554 (Pixel_1), emulator-5556 and so on.
	Android int
	// IOS counts booted simulators: "iPhone 16 (1)" and so on.
	IOS int
	// Xcode gives a Mac without simulators Apple's tools. Its daemons, like those
	// of a Mac with simulators, believe that they run on macOS.
	Xcode bool
}

// Mac is a machine with stand-in devices, and a HOME and PATH of its own.
type Mac struct {
	standin.Mac
	Name string
	Home string
	// Bin is first on the Mac's PATH. It has agent-device and the stand-in tools.
	Bin string
	// Android and IOS are the devices that it began with.
	Android, IOS []standin.Device

	toolEnv []string
}

// NewMac makes a Mac. Nothing runs on it yet, and no daemon on it outlives t.
func NewMac(t T, config MacConfig) *Mac {
	t.Helper()
	dir, name := TempDir(t), cmp.Or(config.Name, "mac1")
	m := &Mac{Mac: standin.NewMac(dir, name), Name: name, Home: filepath.Join(dir, "home"), Bin: filepath.Join(dir, "bin")}
	for _, sub := range []string{"home", "bin", "daemons"} {
		Check(t, os.Mkdir(filepath.Join(dir, sub), 0o755))
	}
	tools := standin.Tools(standin.Android)
	if config.Xcode || config.IOS > 0 {
		tools = append(tools, standin.Tools(standin.IOS)...)
	}
	for _, tool := range tools {
		Check(t, os.Symlink(get(t, standins), filepath.Join(m.Bin, tool)))
	}
	Check(t, os.Symlink(AgentDevice(t, Current), m.AgentDevice()))
	Check(t, os.WriteFile(filepath.Join(dir, "owner"), fmt.Append(nil, os.Getpid()), 0o644))
	Check(t, os.WriteFile(filepath.Join(dir, "preload.mjs"), preload, 0o644))
	m.toolEnv = append(nodeEnv(t, m.Bin),
		standin.EnvDir+"="+dir,
		"NODE_OPTIONS=--import="+filepath.Join(dir, "preload.mjs"),
		// The stand-in answers "am instrument", and not the helper's forwarded socket.
		"AGENT_DEVICE_ANDROID_SNAPSHOT_HELPER_SESSION=0",
	)
	for i := range config.Android {
		m.Android = append(m.Android, m.Add(standin.Android, fmt.Sprint("emulator-", 5554+2*i), fmt.Sprint("Pixel_", i+1)))
	}
	for i := range config.IOS {
		udid := fmt.Sprintf("%08X-0000-4000-8000-%012d", crc32.ChecksumIEEE([]byte(name)), i+1)
		m.IOS = append(m.IOS, m.Add(standin.IOS, udid, fmt.Sprintf("iPhone 16 (%d)", i+1)))
	}
	t.Cleanup(func() {
		for _, daemon := range m.Daemons() {
			daemon.Kill()
		}
		if unhandled := m.Unhandled(); t.Failed() && len(unhandled) > 0 {
			t.Logf("--- calls that the stand-ins of %s could not answer\n%s", name, tail(strings.Join(unhandled, "\n")))
		}
	})
	return m
}

// AgentDevice is the path of the Mac's agent-device, for --agent-device.
func (m *Mac) AgentDevice() string { return filepath.Join(m.Bin, "agent-device") }

// DaemonEnv is what a daemon needs to find the stand-ins, for --daemon-env. It
// includes the Mac's HOME, where daemons claim devices: every Mac has an emulator-5554.
func (m *Mac) DaemonEnv() []string { return append(slices.Clone(m.toolEnv), "HOME="+m.Home) }

// Env is the whole environment of a program that runs on the Mac.
func (m *Mac) Env() []string {
	return append(m.DaemonEnv(), "TMPDIR="+m.Home, "AGENT_DEVICE_NO_UPDATE_NOTIFIER=1", "GORACE=atexit_sleep_ms=0")
}

// Daemon is a running agent-device daemon.
type Daemon struct {
	PID      int
	StateDir string
}

// Kill is kill -9.
func (d Daemon) Kill() { _ = syscall.Kill(d.PID, syscall.SIGKILL) }

// Daemons returns the daemons that are running on the Mac, the one that lists
// devices among them.
func (m *Mac) Daemons() []Daemon {
	var running []Daemon
	files, _ := filepath.Glob(filepath.Join(m.Dir, "daemons", "*")) // the pattern is well formed
	for _, file := range files {
		pid, _ := strconv.Atoi(filepath.Base(file))
		stateDir, err := os.ReadFile(file)
		if err == nil && m.runs(pid) {
			running = append(running, Daemon{PID: pid, StateDir: string(stateDir)})
		}
	}
	return running
}

// runs tells a process of this Mac from a dead one, and from a stranger that
// has been given its id since.
func (m *Mac) runs(pid int) bool {
	if pid <= 0 || syscall.Kill(pid, 0) != nil {
		return false
	}
	environment, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	description := string(environment)
	if err != nil { // macOS has no /proc
		description, _ = output("", "ps", "eww", "-p", strconv.Itoa(pid))
	}
	return strings.Contains(description, standin.EnvDir+"="+m.Dir)
}
