package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/hostagent/mask"
	"github.com/device-relay/device-relay/protocol"
)

const (
	startTimeout = time.Minute
	// stopTimeout is how long a daemon gets to end its sessions and captures.
	stopTimeout = 10 * time.Second
)

// Daemon is one running daemon with a private directory.
type Daemon struct {
	launcher *Launcher
	name     string
	dir      string
	env      []string
	pid      int
	// scope is set once the daemon has allocated it.
	scope        protocol.DaemonScope
	registration registration
	address      string
	client       *http.Client
	rpc          rpcClient

	// life ends, with the cause, when the daemon dies, freezes or is stopped.
	life context.Context
	end  context.CancelCauseFunc
	// exited is closed when the process and its group are gone.
	exited chan struct{}
	// watched is closed when the health probes have stopped.
	watched chan struct{}
}

// registration is the daemon.json that a daemon writes once it listens.
type registration struct {
	HTTPPort     int    `json:"httpPort"`
	Token        string `json:"token"`
	Version      string `json:"version"`
	PolicyDigest string `json:"policyDigest"`
}

func readRegistration(dir string) (r registration, ok bool) {
	text, _ := os.ReadFile(filepath.Join(dir, stateDir, "daemon.json"))
	err := json.Unmarshal(text, &r)
	return r, err == nil && r.HTTPPort != 0
}

func (l *Launcher) start(ctx context.Context, name string, p policy, env []string, patience int) (*Daemon, error) {
	dir, err := l.makeDir(name, p)
	d := &Daemon{
		launcher: l, name: name, dir: dir, env: slices.Concat(l.config.Env, env, privateEnvironment(dir)),
		exited: make(chan struct{}), watched: make(chan struct{}),
	}
	if err == nil {
		err = d.spawn()
	}
	if err != nil {
		l.discard(name, dir, "")
		return nil, fmt.Errorf("start a daemon: %w", err)
	}
	if err := d.awaitRegistration(ctx); err != nil {
		close(d.watched)
		d.Stop()
		return nil, err
	}
	d.address = "127.0.0.1:" + strconv.Itoa(d.registration.HTTPPort)
	// A fresh connection for each request, since only a reused one is ever retried.
	d.client = &http.Client{Transport: &http.Transport{DisableKeepAlives: true, DisableCompression: true, WriteBufferSize: 256 << 10}}
	d.rpc.init(d.address, d.registration.Token, l.config.Command == "")
	go d.watch(patience)
	return d, nil
}

// spawn starts the process in a group of its own. A shell holds it at a gate
// until its record is written, so that no crash can leave an unrecorded daemon.
func (d *Daemon) spawn() error {
	const gate = "read -r _ || exit\n"
	config := d.launcher.config
	cmd := exec.Command("/bin/sh", "-c", gate+`exec "$@"`, "sh", config.Install.Node, config.Install.entry())
	if config.Command != "" {
		// With the trap, the shell outlasts a command that is shutting down.
		cmd = exec.Command("/bin/sh", "-c", gate+"trap : TERM\n"+config.Command)
	}
	output, err := os.OpenFile(filepath.Join(d.dir, outputFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer output.Close()
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = filepath.Join(d.dir, workDir), d.env, output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	d.pid = cmd.Process.Pid
	if err = d.launcher.writeRecord(d.name, record{Dir: d.dir, PID: d.pid, Birth: birthOf(d.pid)}); err == nil {
		_, err = io.WriteString(stdin, "\n")
	}
	_ = stdin.Close()
	if err != nil {
		_ = cmd.Wait()
		return err
	}
	d.life, d.end = context.WithCancelCause(context.Background())
	go func() {
		_ = cmd.Wait()
		signalGroup(d.pid, syscall.SIGKILL)
		d.end(fmt.Errorf("the daemon stopped (%s)", cmd.ProcessState))
		close(d.exited)
	}()
	return nil
}

func (d *Daemon) awaitRegistration(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, startTimeout, fmt.Errorf("the daemon did not start within %v", startTimeout))
	defer cancel()
	poll := time.NewTicker(5 * time.Millisecond)
	defer poll.Stop()
	for ready := false; !ready; d.registration, ready = readRegistration(d.dir) {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-d.exited:
			return fmt.Errorf("%w while starting: %s", d.Err(), d.lastOutput())
		case <-poll.C:
		}
	}
	if err := checkVersion(d.registration.Version); err != nil {
		return err
	}
	if d.registration.PolicyDigest == "" {
		return errors.New("the daemon did not load its policy file; --daemon-command must pass AGENT_DEVICE_DAEMON_POLICY on")
	}
	return nil
}

// lastOutput is the end of what the daemon printed, on one line.
func (d *Daemon) lastOutput() string {
	text, _ := readTail(filepath.Join(d.dir, outputFile), 400)
	return strings.Join(strings.Fields(string(text)), " ")
}

// watch ends the life of a daemon that stops answering. It counts probes rather
// than time, so that a Mac's sleep costs at most one.
func (d *Daemon) watch(patience int) {
	defer close(d.watched)
	every := d.launcher.config.ProbeEvery
	tick := time.NewTicker(every)
	defer tick.Stop()
	for missed := 0; missed < patience; {
		select {
		case <-d.life.Done():
			return
		case <-tick.C:
		}
		ctx, cancel := context.WithTimeout(d.life, every)
		if response, err := d.request(ctx, http.MethodGet, "/health", nil, 0, nil); err == nil {
			missed = 0
			_ = response.Body.Close()
		} else {
			missed++
		}
		cancel()
	}
	d.end(fmt.Errorf("the daemon did not answer for %v", time.Duration(patience)*every))
}

// Done is closed when the daemon has died, frozen or been stopped.
func (d *Daemon) Done() <-chan struct{} { return d.life.Done() }

// Err says why Done is closed.
func (d *Daemon) Err() error { return context.Cause(d.life) }

// Version is the daemon's release of agent-device.
func (d *Daemon) Version() string { return d.registration.Version }

// Dir is the private directory, which is deleted with the daemon.
func (d *Daemon) Dir() string { return d.dir }

// Stop ends the daemon and its children, keeps its logs and deletes its files.
// It must be called once, also after Done.
func (d *Daemon) Stop() {
	if d.Err() == nil {
		ctx, cancel := context.WithTimeout(d.life, stopTimeout)
		defer cancel()
		if d.scope.LeaseID != "" {
			// A refusal changes nothing: the daemon also ends its sessions on SIGTERM.
			_ = d.release(ctx)
		}
		d.signal(syscall.SIGTERM)
		<-ctx.Done()
	}
	d.signal(syscall.SIGKILL)
	<-d.exited
	<-d.watched
	d.rpc.close()
	d.launcher.discard(d.name, d.dir, d.registration.Token)
}

func (d *Daemon) signal(signal syscall.Signal) {
	select {
	case <-d.exited: // its pid may be another's by now
	default:
		signalGroup(d.pid, signal)
	}
}

// Masks hide what only this daemon knows: its token, its directory, and the
// tenant that it puts before session names.
func (d *Daemon) Masks() []mask.Rule {
	return []mask.Rule{
		{Old: d.registration.Token, New: "[redacted]"},
		{Old: d.dir, New: "/lease"},
		{Old: d.scope.Tenant + ":"},
		{Old: d.scope.Tenant + "_"},
	}
}

// HostMasks hide the directories that all of a host's daemons share.
func (d *Daemon) HostMasks() []mask.Rule {
	var rules []mask.Rule
	add := func(dir, name string) {
		resolved, _ := filepath.EvalSymlinks(dir)
		for _, spelling := range slices.Compact([]string{filepath.Clean(dir), resolved}) {
			// A name such as /root gives nothing away, and is likely in an app's own text.
			if filepath.IsAbs(spelling) && strings.Count(spelling, "/") > 1 {
				rules = append(rules, mask.Rule{Old: spelling + "/", New: name + "/"})
			}
		}
	}
	config := d.launcher.config
	add(config.StateDir, "/host")
	add(config.Install.Package, "/agent-device")
	add(filepath.Dir(config.Install.Node), "/node")
	for _, pair := range [][2]string{{"HOME", "~"}, {"ANDROID_HOME", "/android"}, {"ANDROID_SDK_ROOT", "/android"}, {"DEVELOPER_DIR", "/xcode"}} {
		dir, _ := variable(d.env, pair[0])
		add(dir, pair[1])
	}
	return rules
}
