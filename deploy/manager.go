package deploy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

const (
	launchdLabel = "com.github.device-relay.hostagent"
	systemdUnit  = "device-relay-hostagent.service"
)

// Manager is the service manager of one user.
type Manager struct {
	// File is where the service's definition goes.
	File string

	launchd bool
	uid     string
	// logFile takes a LaunchAgent's output. systemd has the journal.
	logFile string
}

// NewManager returns launchd if goos is "darwin", and else systemd.
func NewManager(goos, home string, uid int) Manager {
	m := Manager{launchd: goos == "darwin", uid: strconv.Itoa(uid)}
	m.File = filepath.Join(cmp.Or(os.Getenv("XDG_CONFIG_HOME"), filepath.Join(home, ".config")), "systemd/user", systemdUnit)
	if m.launchd {
		m.File = filepath.Join(home, "Library/LaunchAgents", launchdLabel+".plist")
		m.logFile = filepath.Join(home, "Library/Logs/device-relay/hostagent.log")
	}
	return m
}

// Check says why the service cannot be installed, if that is known beforehand.
func (m Manager) Check(s Service) error {
	if m.launchd && m.uid == "0" {
		return errors.New("simulators need a user's login session, so run this without sudo")
	}
	return s.check()
}

// Logs says how to read the service's output.
func (m Manager) Logs() string {
	if m.launchd {
		return "tail -f " + strconv.Quote(m.logFile)
	}
	return "journalctl --user -fu " + systemdUnit
}

func (m Manager) domain() string { return "gui/" + m.uid }
func (m Manager) target() string { return m.domain() + "/" + launchdLabel }

// Install writes the service, and starts it in place of an earlier one.
func (m Manager) Install(ctx context.Context, s Service) error {
	name := "hostagent.service"
	if m.launchd {
		name = "hostagent.plist"
	}
	text, err := s.render(name, m.logFile)
	if err != nil {
		return err
	}
	// The file is private, since a proxy's URL may hold a password.
	if err := errors.Join(os.MkdirAll(filepath.Dir(m.File), 0o755), os.WriteFile(m.File, text, 0o600)); err != nil {
		return fmt.Errorf("write the service: %w", err)
	}
	if m.launchd {
		return m.startLaunchAgent(ctx)
	}
	return m.startUnit(ctx)
}

func (m Manager) startLaunchAgent(ctx context.Context) error {
	if err := os.MkdirAll(filepath.Dir(m.logFile), 0o700); err != nil {
		return err
	}
	if err := m.bootOut(ctx); err != nil {
		return err
	}
	err := runAll(ctx, []string{"launchctl", "enable", m.target()}, []string{"launchctl", "bootstrap", m.domain(), m.File})
	if err != nil {
		return fmt.Errorf("%s is written, but did not start: %w. It starts when this user next logs in at the Mac's screen", m.File, err)
	}
	return nil
}

func (m Manager) startUnit(ctx context.Context) error {
	// Lingering starts the user's services at boot, and keeps them after a logout.
	if _, err := run(ctx, "loginctl", "enable-linger", m.uid); err != nil {
		return fmt.Errorf("%s is written, but would not survive a reboot: %w. Run 'sudo loginctl enable-linger %s' and then this command again; "+
			"without systemd, have your supervisor start 'device-relay hostagent run'", m.File, err, m.uid)
	}
	err := runAll(ctx, systemctl("daemon-reload"), systemctl("enable", systemdUnit), systemctl("restart", systemdUnit))
	if err != nil {
		return fmt.Errorf("%s is written, but did not start: %w. Log in as this user, not through su or sudo, and run this command again", m.File, err)
	}
	return nil
}

// bootOut stops the LaunchAgent and waits for it, which launchctl does not.
func (m Manager) bootOut(ctx context.Context) error {
	loaded := func() bool {
		_, err := run(ctx, "launchctl", "print", m.target())
		return err == nil
	}
	if !loaded() {
		return nil
	}
	if output, err := run(ctx, "launchctl", "bootout", m.target()); err != nil && !strings.Contains(output, "in progress") {
		return err
	}
	for loaded() { // launchd kills it after its ExitTimeOut
		select {
		case <-ctx.Done():
		case <-time.After(500 * time.Millisecond):
		}
	}
	return ctx.Err()
}

// Installed reports whether the service's definition is there.
func (m Manager) Installed() bool {
	_, err := os.Stat(m.File)
	return !errors.Is(err, fs.ErrNotExist)
}

// Running reports whether the service has a process.
func (m Manager) Running(ctx context.Context) bool {
	if m.launchd {
		output, _ := run(ctx, "launchctl", "print", m.target())
		return strings.Contains(output, "state = running")
	}
	return runAll(ctx, systemctl("is-active", systemdUnit)) == nil
}

// Uninstall stops the installed service, which drains it, and deletes its definition.
func (m Manager) Uninstall(ctx context.Context) error {
	var err error
	if m.launchd {
		err = m.bootOut(ctx)
	} else {
		err = runAll(ctx, systemctl("disable", "--now", systemdUnit))
	}
	if err := os.Remove(m.File); err != nil {
		return err
	}
	if err == nil && !m.launchd {
		err = runAll(ctx, systemctl("daemon-reload"))
	}
	if err != nil {
		return fmt.Errorf("%s is deleted, but a running host agent may not have stopped: %w", m.File, err)
	}
	return nil
}

func systemctl(args ...string) []string { return append([]string{"systemctl", "--user"}, args...) }

func runAll(ctx context.Context, commands ...[]string) error {
	for _, command := range commands {
		if _, err := run(ctx, command...); err != nil {
			return err
		}
	}
	return nil
}

func run(ctx context.Context, command ...string) (string, error) {
	raw, err := exec.CommandContext(ctx, command[0], command[1:]...).CombinedOutput()
	output := strings.Join(strings.Fields(string(raw)), " ")
	if err != nil {
		return output, fmt.Errorf("'%s' failed: %s", strings.Join(command, " "), strings.TrimSuffix(cmp.Or(output, err.Error()), "."))
	}
	return output, nil
}
