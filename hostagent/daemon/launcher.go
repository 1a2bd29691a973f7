package daemon

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/protocol"
)

// What a daemon's private directory holds.
const (
	stateDir   = "state"
	tempDir    = "tmp"
	workDir    = "work"
	policyFile = "policy.json"
	outputFile = "output.log"
)

// A daemon is given up after this many unanswered probes in a row. A lease's gets
// longer, since stopping it costs a job its device.
const (
	listingPatience = 2
	leasePatience   = 6
)

// Config says how a host starts its daemons.
type Config struct {
	Logger  *slog.Logger
	Install Install
	// Command, if set, is a shell command to run in place of Install's daemon.
	Command string
	// Env comes from [Environment].
	Env []string
	// StateDir is the host agent's. It holds the kept logs, and a record of each
	// running daemon.
	StateDir string
	// ProbeEvery is the time between health probes, and the time allowed for one.
	// Zero means 5 s.
	ProbeEvery time.Duration
}

// Launcher starts private daemons and clears up after them.
type Launcher struct {
	config Config
	logs   *logKeeper
}

// record lets a later run of the host agent clear up after a daemon.
type record struct {
	Dir string `json:"dir"`
	PID int    `json:"pid"`
	// Birth tells the process from a later one with the same pid.
	Birth string `json:"birth"`
}

// NewLauncher stops the daemons that an earlier run left behind, and deletes
// their files. The caller must hold the state directory's lock.
func NewLauncher(config Config) (*Launcher, error) {
	config.ProbeEvery = cmp.Or(config.ProbeEvery, 5*time.Second)
	l := &Launcher{config: config, logs: &logKeeper{dir: filepath.Join(config.StateDir, "logs")}}
	if err := errors.Join(os.MkdirAll(l.recordPath(""), 0o700), os.MkdirAll(l.logs.dir, 0o700)); err != nil {
		return nil, err
	}
	records, err := os.ReadDir(l.recordPath(""))
	var group sync.WaitGroup
	for _, entry := range records {
		group.Go(func() { l.stopLeftover(entry.Name()) })
	}
	group.Wait()
	return l, err
}

// Run expires the kept logs.
func (l *Launcher) Run(ctx context.Context) error {
	for {
		l.logs.prune(time.Now())
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(time.Hour):
		}
	}
}

func (l *Launcher) recordPath(name string) string {
	return filepath.Join(l.config.StateDir, "daemons", name)
}

func (l *Launcher) writeRecord(name string, r record) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return os.WriteFile(l.recordPath(name), text, 0o600)
}

func (l *Launcher) stopLeftover(name string) {
	var r record
	text, _ := os.ReadFile(l.recordPath(name))
	// A damaged record names nothing: its daemon was never let past the gate.
	_ = json.Unmarshal(text, &r)
	registered, _ := readRegistration(r.Dir)
	if stopOrphan(r.PID, r.Birth) {
		l.config.Logger.Warn("stopped a daemon that an earlier run left behind", "daemon", name, "pid", r.PID)
	}
	l.discard(name, r.Dir, registered.Token)
}

// discard keeps a stopped daemon's logs and deletes everything else of it.
func (l *Launcher) discard(name, dir, token string) {
	var err error
	if strings.HasPrefix(filepath.Base(dir), dirPrefix) {
		if err := l.logs.keep(name, dir, token); err != nil {
			l.config.Logger.Warn("could not keep a daemon's logs", "daemon", name, "error", err)
		}
		err = removeTree(dir)
	}
	if err == nil {
		// Until then the record stays, and the next run tries again.
		err = os.RemoveAll(l.recordPath(name))
	}
	if err != nil {
		l.config.Logger.Warn("could not delete a daemon's files", "daemon", name, "error", err)
	}
}

// removeTree also removes the read-only directories that an app bundle may hold.
func removeTree(dir string) error {
	if os.RemoveAll(dir) == nil {
		return nil
	}
	_ = filepath.WalkDir(dir, func(path string, entry os.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = os.Chmod(path, 0o700)
		}
		return nil
	})
	return os.RemoveAll(dir)
}

// policy is the daemon's policy file.
type policy struct {
	Version int `json:"version"`
	Devices struct {
		Allow []allowedDevice `json:"allow"`
	} `json:"devices,omitzero"`
	Commands struct {
		Allow []string `json:"allow"`
	} `json:"commands"`
	Capabilities struct {
		Deny []string `json:"deny"`
	} `json:"capabilities"`
}

type allowedDevice struct {
	UDID   string `json:"udid,omitzero"`
	Serial string `json:"serial,omitzero"`
}

func newPolicy(commands []string, devices ...allowedDevice) policy {
	p := policy{Version: 1}
	p.Devices.Allow, p.Commands.Allow, p.Capabilities.Deny = devices, commands, []string{"device-shutdown"}
	return p
}

// StartListing starts a daemon that sees every device and can only list them.
func (l *Launcher) StartListing(ctx context.Context) (*Daemon, error) {
	return l.start(ctx, "listing", newPolicy([]string{protocol.CommandDevices}), nil, listingPatience)
}

// StartLease starts a daemon that sees one device, and allocates the scope under
// which the relay sends the lease's commands.
func (l *Launcher) StartLease(ctx context.Context, handle string, device protocol.Device, env []string) (*Daemon, error) {
	allowed := allowedDevice{Serial: device.ID}
	if device.Platform == protocol.PlatformIOS {
		allowed = allowedDevice{UDID: device.ID}
	}
	d, err := l.start(ctx, handle, newPolicy(protocol.PolicyCommands(), allowed), env, leasePatience)
	if err != nil {
		return nil, err
	}
	if err := d.allocate(ctx, protocol.DaemonScopeOf(handle)); err != nil {
		d.Stop()
		return nil, fmt.Errorf("allocate the daemon's lease: %w", err)
	}
	return d, nil
}

// dirPrefix starts the name of a private directory. The name is short, because
// sockets live below it, and says nothing of the lease or the owner.
const dirPrefix = "dr-"

// makeDir creates a daemon's private directory, after recording it.
func (l *Launcher) makeDir(name string, p policy) (string, error) {
	// The daemon then knows the directory by one spelling, which can be masked.
	parent, err := filepath.EvalSymlinks(os.TempDir())
	if err != nil {
		return "", err
	}
	dir := filepath.Join(parent, dirPrefix+strings.ToLower(rand.Text()[:10]))
	text, err := json.Marshal(p)
	if err != nil {
		return "", err
	}
	if err := l.writeRecord(name, record{Dir: dir}); err != nil {
		return "", err
	}
	for _, sub := range []string{"", stateDir, tempDir, workDir} {
		if err := os.Mkdir(filepath.Join(dir, sub), 0o700); err != nil {
			return dir, err
		}
	}
	return dir, os.WriteFile(filepath.Join(dir, policyFile), text, 0o600)
}
