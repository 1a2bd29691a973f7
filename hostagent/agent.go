// Package hostagent offers one machine's devices to a relay. It dials out, runs a
// private daemon for each lease that the relay assigns, and cleans up afterwards.
package hostagent

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"runtime"
	"time"

	"github.com/oklog/run"

	"github.com/device-relay/device-relay/deploy/dirlock"
	"github.com/device-relay/device-relay/hostagent/builds"
	"github.com/device-relay/device-relay/hostagent/daemon"
	"github.com/device-relay/device-relay/hostagent/devices"
	"github.com/device-relay/device-relay/protocol"
)

// DefaultDrainTimeout is how long a stopping host waits for its leases to end.
const DefaultDrainTimeout = time.Minute

// Config is what a host's owner decides. docs/hosts.md explains each field's flag.
type Config struct {
	Logger *slog.Logger
	// Version is this program's.
	Version string

	RelayURL      string
	JoinToken     string
	Name          string
	CAFile        string
	AllowInsecure bool
	StateDir      string

	Share        []string
	Labels       map[string]string
	MixedTenants bool
	// Capacity is the most simulators and emulators leased at once; 0 is the default.
	Capacity     int
	ResetCommand string

	AgentDevice   string
	DaemonEnv     []string
	DaemonCommand string
	// BuildCacheSize is in bytes; 0 is [builds.DefaultSize].
	BuildCacheSize int64

	// Transferring, if set, is called as each transfer begins, and its result when that has ended.
	Transferring func() (done func())

	DrainTimeout time.Duration
	// Hurry cuts the drain short when it is closed.
	Hurry <-chan struct{}
}

// agent is the parts of one run.
type agent struct {
	config   Config
	launcher *daemon.Launcher
	listing  *listing
	devices  *devices.Manager
	builds   *builds.Cache
	leases   *leases
	// changed wakes the control stream's reporter.
	changed signal
}

// signal is a wake-up for one reader. Those that it has not taken yet are joined.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Run serves the relay until ctx ends, then drains and cleans up. It returns an
// error only for what retrying cannot cure.
func Run(ctx context.Context, config Config) error {
	relay, err := newRelay(config)
	if err != nil {
		return err
	}
	// A second agent would stop this one's daemons.
	lock, err := dirlock.Take(config.StateDir, "lock", &protocol.Error{
		Code: protocol.CodeCommandFailed, Message: "another host agent is running on " + config.StateDir,
		Hint: "Stop it first, or give this one its own --state-dir.",
	})
	if err != nil {
		return err
	}
	defer lock.Close()
	a, err := newAgent(ctx, config)
	if err != nil {
		return err
	}
	// Leases end first, while the relay can hear of it and devices can be cleaned.
	var group run.Group
	group.Add(a.drainer(ctx))
	for _, part := range []func(context.Context) error{
		newLink(a, relay).Run, a.devices.Run, a.listing.Run, a.builds.Run, a.launcher.Run,
	} {
		partCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		group.Add(func() error { return part(partCtx) }, func(error) { cancel() })
	}
	return group.Run()
}

func newAgent(ctx context.Context, config Config) (*agent, error) {
	a := &agent{config: config, changed: newSignal()}
	env, err := daemon.Environment(config.DaemonEnv)
	if err != nil {
		return nil, err
	}
	// A wrapper may bring its own agent-device. Its version is checked as it starts.
	install, err := daemon.Find(ctx, config.AgentDevice)
	if err != nil && config.DaemonCommand == "" {
		return nil, err
	}
	a.launcher, err = daemon.NewLauncher(daemon.Config{
		Logger: config.Logger, Install: install, Command: config.DaemonCommand, Env: env, StateDir: config.StateDir,
	})
	if err != nil {
		return nil, fmt.Errorf("prepare the state directory: %w", err)
	}
	a.builds, err = builds.Open(filepath.Join(config.StateDir, "builds"), cmp.Or(config.BuildCacheSize, builds.DefaultSize))
	if err != nil {
		return nil, fmt.Errorf("open the build cache: %w", err)
	}
	a.listing = newListing(config.Logger, a.launcher, a.changed)
	a.devices, err = devices.New(devices.Config{
		Logger: config.Logger, StateDir: config.StateDir, Share: config.Share, Env: env,
		Capacity: config.Capacity, ResetCommand: config.ResetCommand, List: a.listing.devices,
	})
	if err != nil {
		return nil, err
	}
	a.leases = newLeases(a)
	return a, nil
}

// drainer is the part that turns the end of ctx into an orderly stop. Its
// interrupt returns only when every lease has been cleaned.
func (a *agent) drainer(ctx context.Context) (execute func() error, interrupt func(error)) {
	failed := make(chan struct{})
	execute = func() error {
		select {
		case <-failed:
			return nil
		case <-ctx.Done():
		}
		if live := a.leases.stopAdmitting(); live > 0 {
			a.config.Logger.Info("waiting for the leases to end; a second signal ends them now", "leases", live, "timeout", a.config.DrainTimeout)
		}
		select {
		case <-a.leases.drained:
		case <-time.After(a.config.DrainTimeout):
		case <-a.config.Hurry:
		case <-failed:
		}
		return nil
	}
	return execute, func(error) {
		close(failed)
		a.leases.close()
	}
}

// state is the host's whole account of itself.
func (a *agent) state() protocol.HostMessage {
	// Leases come first: a failed cleaning is then never reported without the
	// Problem that it gave its device.
	reports, stopping := a.leases.reports()
	offers, capacity, problem := a.devices.Offers()
	version, listingProblem := a.listing.status()
	return protocol.HostMessage{Leases: reports, Inventory: &protocol.Inventory{
		OS: runtime.GOOS, Arch: runtime.GOARCH, Version: a.config.Version, AgentDeviceVersion: version,
		Labels: a.config.Labels, MixedTenants: a.config.MixedTenants, Capacity: capacity, Stopping: stopping,
		Problem: cmp.Or(listingProblem, problem), Devices: offers,
	}}
}
