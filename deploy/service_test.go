package deploy_test

import (
	"context"
	"encoding/xml"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/deploy"
	"github.com/device-relay/device-relay/test/harness"
)

// awkward has every character that XML, systemd or a shell gives a meaning.
const awkward = "a b\t\"c\" 'd' \\e $HOME ${f} %h 100% ; </string> & é #g\nExecStartPre=/bin/false\r"

func service(home string) deploy.Service {
	return deploy.Service{
		Command: []string{"/bin/sh", "hostagent", "run", "--reset-command=" + awkward},
		Env:     map[string]string{"HTTPS_PROXY": awkward},
		Dir:     home, StopSeconds: 180,
	}
}

// standIn puts scripts alone on PATH, and returns what reads their calls.
func standIn(t *testing.T, scripts map[string]string) (calls func() string) {
	t.Helper()
	dir := t.TempDir()
	for name, script := range scripts {
		text := "#!/bin/sh\ncd " + dir + "\necho " + name + " \"$*\" >>calls\n" + script
		harness.Check(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o755))
	}
	t.Setenv("PATH", dir)
	t.Setenv("XDG_CONFIG_HOME", "")
	return func() string {
		text, _ := os.ReadFile(filepath.Join(dir, "calls"))
		return string(text)
	}
}

// launchctl unloads a job only some time after bootout, and refuses to load it twice.
const launchctl = `read -r state <state
case $1-$state in
print-loaded) echo "state = running" ;;
print-leaving) echo gone >state ;;
print-*) echo "Could not find service" >&2; exit 113 ;;
bootout-loaded) echo leaving >state; echo "Boot-out failed: 36: Operation now in progress" >&2; exit 36 ;;
bootstrap-loaded|bootstrap-leaving) echo "Bootstrap failed: 5: Input/output error" >&2; exit 5 ;;
bootstrap-*) echo loaded >state ;;
esac`

func TestLaunchAgent(t *testing.T) {
	calls, home := standIn(t, map[string]string{"launchctl": launchctl}), t.TempDir()
	m, s := deploy.NewManager("darwin", home, 501), service(home)
	harness.Check(t, m.Install(t.Context(), s))
	harness.Check(t, m.Install(t.Context(), s))
	if want := "launchctl bootstrap gui/501 " + home + "/Library/LaunchAgents/"; strings.Count(calls(), want) != 2 || !m.Running(t.Context()) {
		t.Errorf("want a running agent after two of %q in\n%s", want, calls())
	}
	var plist struct {
		Arguments []string `xml:"dict>array>string"`
		Values    []string `xml:"dict>dict>string"`
	}
	text, err := os.ReadFile(m.File)
	harness.Check(t, err)
	harness.Check(t, xml.Unmarshal(text, &plist))
	want := slices.Concat([]string{"/usr/bin/caffeinate", "-is"}, s.Command, []string{"--rotate-log=" + home + "/Library/Logs/device-relay/hostagent.log"})
	if !slices.Equal(plist.Arguments, want) || !slices.Equal(plist.Values, []string{awkward}) {
		t.Errorf("the property list reads as %q", plist)
	}
	if info, _ := os.Stat(m.File); info.Mode().Perm() != 0o600 {
		t.Errorf("its mode is %v", info.Mode())
	}
	harness.Check(t, m.Uninstall(t.Context()))
	if m.Installed() || m.Running(t.Context()) {
		t.Errorf("still there after\n%s", calls())
	}
	if err := deploy.NewManager("darwin", home, 0).Check(s); err == nil {
		t.Error("root may install a LaunchAgent")
	}
}

func TestALongLogIsRotatedUnderItsWriter(t *testing.T) {
	path := filepath.Join(t.TempDir(), "hostagent.log")
	log, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	harness.Check(t, err)
	defer log.Close()
	once, cancel := context.WithCancel(t.Context())
	cancel()
	long := strings.Repeat("old\n", 5<<20)
	for _, text := range []string{long, "new\n"} {
		_, err = log.WriteString(text)
		harness.Check(t, err)
		deploy.RotateLog(once, slog.New(slog.NewTextHandler(t.Output(), nil)), path)
	}
	current, _ := os.ReadFile(path)
	if previous, _ := os.ReadFile(path + ".1"); string(current) != "new\n" || string(previous) != long {
		t.Errorf("the log has %d bytes and its copy %d", len(current), len(previous))
	}
}

func TestSystemdUnit(t *testing.T) {
	analyze := harness.Need(t, "systemd-analyze")
	calls, home := standIn(t, map[string]string{"systemctl": "", "loginctl": ""}), t.TempDir()
	m := deploy.NewManager("linux", home, 1000)
	harness.Check(t, m.Install(t.Context(), service(home)))

	if output, err := exec.Command(analyze, "verify", "--man=no", m.File).CombinedOutput(); err != nil || strings.Contains(string(output), filepath.Base(m.File)) {
		t.Errorf("systemd-analyze: %v\n%s", err, output)
	}
	// At this level systemd prints the unit as it has understood it.
	dump := exec.Command(analyze, "verify", "--man=no", m.File)
	dump.Env = []string{"SYSTEMD_LOG_LEVEL=debug"}
	output, _ := dump.Output()
	if !strings.Contains(string(output), "Environment: HTTPS_PROXY="+awkward) || strings.Contains(string(output), "-> ExecStartPre") ||
		!strings.Contains(string(output), "%h 100% ; </string>") {
		t.Errorf("systemd reads the unit as\n%s", output)
	}

	harness.Check(t, m.Uninstall(t.Context()))
	want := `loginctl enable-linger 1000
systemctl --user daemon-reload
systemctl --user enable device-relay-hostagent.service
systemctl --user restart device-relay-hostagent.service
systemctl --user disable --now device-relay-hostagent.service
systemctl --user daemon-reload
`
	if calls() != want || m.Installed() {
		t.Errorf("ran\n%swant\n%s", calls(), want)
	}
}

func TestFailuresSayWhatToDo(t *testing.T) {
	standIn(t, map[string]string{"loginctl": "echo Access denied; exit 1", "launchctl": "echo Domain does not support specified action; exit 125"})
	home := t.TempDir()
	for goos, want := range map[string]string{"linux": "Access denied. Run 'sudo loginctl enable-linger 501'", "darwin": "logs in at the Mac's screen"} {
		if err := deploy.NewManager(goos, home, 501).Install(t.Context(), service(home)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: want %q, got %v", goos, want, err)
		}
	}
	unwritable := service(home)
	unwritable.Env["LANG"] = "a\x1b"
	if err := deploy.NewManager("darwin", home, 501).Check(unwritable); err == nil {
		t.Error("a control character was accepted")
	}
}
