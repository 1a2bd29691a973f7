package devices

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	// An emulator has an even console port and the next one. adb finds by itself
	// those up to lastScannedPort, also after its server restarts.
	firstConsolePort = 5554
	lastScannedPort  = 5584
	lastConsolePort  = 5682

	bootPollPeriod = 500 * time.Millisecond
	stopGrace      = 10 * time.Second
)

func isEmulatorSerial(id string) bool {
	port, ok := strings.CutPrefix(id, "emulator-")
	_, err := strconv.Atoi(port)
	return ok && err == nil
}

// emulator is an emulator process that this run started.
type emulator struct {
	log    string
	exited chan struct{}
	// stop ends the process and waits for it. The owner's emulators have none.
	stop func()
}

// avdEnv points the Android tools at the folder of one created AVD.
func (m *Manager) avdEnv(name string) []string {
	env := []string{"ANDROID_AVD_HOME=" + m.journal.avdHome(name)}
	if root := m.tools.sdkRoot(); root != "" {
		env = append(env, "ANDROID_HOME="+root, "ANDROID_SDK_ROOT="+root)
	}
	return env
}

func (m *Manager) createEmulator(ctx context.Context, s *slot, wanted sort) error {
	home, env := m.journal.avdHome(s.Name), m.avdEnv(s.Name)
	// avdmanager falls back to the owner's folder if this one does not exist.
	if err := os.MkdirAll(home, 0o700); err != nil {
		return errors.New(m.tools.complaint(err.Error()))
	}
	_, err := m.tools.run(ctx, invocation{
		tool: "avdmanager", env: env, timeout: m.config.BootTimeout,
		args:  []string{"create", "avd", "--name", s.Name, "--package", wanted.system, "--device", wanted.hardware},
		stdin: "no\n", // to a custom hardware profile
	})
	if err != nil {
		return err
	}
	port, err := m.reservePort(ctx, s)
	if err != nil {
		return err
	}
	s.boot.emulator, err = m.tools.startOwnEmulator(filepath.Join(home, "emulator.log"), invocation{
		tool: "emulator", env: env,
		args: []string{"-avd", s.Name, "-port", strconv.Itoa(port), "-no-window", "-no-audio", "-no-boot-anim", "-no-snapshot"},
	})
	if err != nil {
		return err
	}
	return m.tools.awaitAndroid(ctx, serialOf(port), s.Name, s.boot.emulator)
}

func serialOf(port int) string { return "emulator-" + strconv.Itoa(port) }

// reservePort gives the slot a console port, counting down since the owner's emulators count up.
func (m *Manager) reservePort(ctx context.Context, s *slot) (int, error) {
	running, err := m.tools.emulatorSerials(ctx)
	if err != nil {
		return 0, err
	}
	var ports []int
	for port := firstConsolePort; port <= lastConsolePort; port += 2 {
		ports = append(ports, port)
	}
	slices.Reverse(ports[:slices.Index(ports, lastScannedPort)+1])
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, port := range ports {
		serial := serialOf(port)
		taken := slices.Contains(running, serial) || m.find(func(s *slot) bool { return s.DeviceID == serial }) != nil
		if !taken && portIsFree(port) && portIsFree(port+1) {
			s.DeviceID = serial
			return port, nil
		}
	}
	return 0, fmt.Errorf("no port from %d to %d is free for an emulator", firstConsolePort, lastConsolePort)
}

func portIsFree(port int) bool {
	listener, err := net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(port))
	return err == nil && listener.Close() == nil
}

// startEmulator starts an emulator that writes to the file log, in the process
// group given, or in a new one if that is 0.
func (t tools) startEmulator(log string, group int, call invocation) (*emulator, error) {
	cmd, err := t.command(context.Background(), call)
	if err != nil {
		return nil, err
	}
	output, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err == nil {
		defer output.Close()
		cmd.Stdout, cmd.Stderr, cmd.SysProcAttr.Pgid = output, output, group
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start the emulator: %s", t.complaint(err.Error()))
	}
	e := &emulator{log: log, exited: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // its log says more than its exit code
		close(e.exited)
	}()
	return e, nil
}

// startOwnEmulator starts an emulator that cannot outlive the host agent. A shell
// leads its process group, and kills the group when its input ends. So no later
// run has to tell our emulator from the owner's by a process id or a serial.
func (t tools) startOwnEmulator(log string, call invocation) (*emulator, error) {
	guard := exec.Command("/bin/sh", "-c", `trap '' TERM; read -r line; kill -s KILL 0`)
	guard.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	lifeline, err := guard.StdinPipe()
	if err == nil {
		err = guard.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start the emulator: %w", err)
	}
	killGroup := func() {
		_ = lifeline.Close()
		_ = guard.Wait() // it is killed with the rest
	}
	e, err := t.startEmulator(log, guard.Process.Pid, call)
	if err != nil {
		killGroup()
		return nil, err
	}
	e.stop = sync.OnceFunc(func() {
		// The guard has not been waited for, so its id is still the group's.
		_ = syscall.Kill(-guard.Process.Pid, syscall.SIGTERM)
		select {
		case <-e.exited:
		case <-time.After(stopGrace):
		}
		_ = syscall.Kill(-guard.Process.Pid, syscall.SIGKILL)
		killGroup()
		<-e.exited
	})
	return e, nil
}

// awaitAndroid waits until the AVD has booted under serial. Another emulator may
// have taken the port first, and must not be mistaken for it.
func (t tools) awaitAndroid(ctx context.Context, serial, avd string, e *emulator) error {
	return t.await(ctx, e, func() bool {
		if !t.hasBooted(ctx, serial) {
			return false
		}
		name, _ := t.avdName(ctx, serial)
		return name == avd
	})
}

// await polls until ready, unless the emulator, which may be nil, exits first.
func (t tools) await(ctx context.Context, e *emulator, ready func() bool) error {
	var exited chan struct{}
	if e != nil {
		exited = e.exited
	}
	for !ready() {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-exited:
			output, _ := os.ReadFile(e.log)
			return fmt.Errorf("the emulator exited: %s", t.complaint(string(output)))
		case <-time.After(bootPollPeriod):
		}
	}
	return nil
}

func (t tools) hasBooted(ctx context.Context, serial string) bool {
	output, _ := t.adb(ctx, serial, "shell", "getprop", "sys.boot_completed") // adb fails until the device is up
	return firstLine(output) == "1"
}

// bringUpAVD returns the serial of one of the owner's AVDs, and starts it if it is stopped.
func (m *Manager) bringUpAVD(ctx context.Context, avd, lastSerial string) (string, error) {
	serial, err := m.tools.findAVD(ctx, avd, lastSerial)
	var started *emulator
	if err == nil && serial == "" {
		// With no snapshot loaded or saved, no removed app comes back with one.
		started, err = m.tools.startEmulator(filepath.Join(string(m.journal), slug(avd)+".log"), 0, invocation{
			tool: "emulator", args: []string{"-avd", avd, "-no-window", "-no-audio", "-no-snapshot"},
		})
	}
	if err != nil {
		return "", fmt.Errorf("the AVD %s is not running: %w", avd, err)
	}
	err = m.tools.await(ctx, started, func() bool {
		if serial == "" {
			serial, _ = m.tools.findAVD(ctx, avd, "") // tried again until ctx ends
		}
		return serial != "" && m.tools.hasBooted(ctx, serial)
	})
	return serial, err
}

// findAVD returns the serial under which an AVD runs, or "". It tries likely first.
func (t tools) findAVD(ctx context.Context, avd, likely string) (string, error) {
	serials, err := t.emulatorSerials(ctx)
	if i := slices.Index(serials, likely); i > 0 {
		serials[0], serials[i] = serials[i], serials[0]
	}
	for _, serial := range serials {
		if name, _ := t.avdName(ctx, serial); name == avd {
			return serial, nil
		}
	}
	return "", err
}

// emulatorSerials includes the emulators that are still offline.
func (t tools) emulatorSerials(ctx context.Context) ([]string, error) {
	output, err := t.probeADB(ctx)
	return slices.DeleteFunc(strings.Fields(output), func(word string) bool { return !isEmulatorSerial(word) }), err
}

// avdName is empty for another maker's emulator, which has no AVD. The console
// answers before Android does, but only on the machine that runs the emulator.
func (t tools) avdName(ctx context.Context, serial string) (string, error) {
	if name, err := t.console(ctx, serial, "name"); err == nil {
		return name, nil
	}
	name, err := t.adb(ctx, serial, "shell", "getprop", "ro.boot.qemu.avd_name")
	return firstLine(name), err
}

// console asks an emulator for the "name" or the "path" of its AVD.
func (t tools) console(ctx context.Context, serial, what string) (string, error) {
	output, err := t.adb(ctx, serial, "emu", "avd", what)
	answer := firstLine(output)
	if err == nil && (answer == "" || strings.HasPrefix(answer, "KO")) {
		return "", fmt.Errorf("the console of %s does not tell its AVD's %s: %q", serial, what, t.complaint(output))
	}
	return answer, err
}
