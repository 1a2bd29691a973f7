package hostagent

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/device-relay/device-relay/hostagent/daemon"
	"github.com/device-relay/device-relay/protocol"
)

// The pause before the listing daemon is started again doubles between these.
const (
	firstRestartPause = time.Second
	lastRestartPause  = 30 * time.Second
)

// listing supervises the daemon that lists the host's devices. No tenant reaches
// it. It also shows that a lease's daemon would start.
type listing struct {
	logger   *slog.Logger
	launcher *daemon.Launcher
	changed  signal

	// mu guards the rest.
	mu sync.Mutex
	// current is nil while there is a problem.
	current *daemon.Daemon
	problem string
	version string
	// settled is closed when the daemon has first started or failed to.
	settled chan struct{}
}

func newListing(logger *slog.Logger, launcher *daemon.Launcher, changed signal) *listing {
	return &listing{
		logger: logger, launcher: launcher, changed: changed,
		problem: "agent-device's daemon is still starting", settled: make(chan struct{}),
	}
}

// Run keeps the daemon running.
func (l *listing) Run(ctx context.Context) error {
	for pause := firstRestartPause; ; pause = min(2*pause, lastRestartPause) {
		began := time.Now()
		d, err := l.launcher.StartListing(ctx)
		if err == nil {
			l.set(d, nil)
			select {
			case <-d.Done():
			case <-ctx.Done():
			}
			err = d.Err()
		}
		if ctx.Err() == nil {
			l.set(nil, err)
		}
		if d != nil {
			d.Stop()
		}
		if time.Since(began) > lastRestartPause {
			pause = firstRestartPause
		}
		if !sleep(ctx, pause) {
			return nil
		}
	}
}

func (l *listing) set(d *daemon.Daemon, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before := l.problem
	l.current, l.problem = d, ""
	if err != nil {
		l.problem = "agent-device's daemon is not answering: " + err.Error() +
			". It is being restarted; if this lasts, run 'device-relay hostagent doctor' on the host"
		if l.problem != before {
			l.logger.Error(l.problem)
		}
	} else {
		l.version = d.Version()
		l.logger.Info("agent-device's daemon is answering", "version", l.version)
	}
	select {
	case <-l.settled:
	default:
		close(l.settled)
	}
	l.changed.raise()
}

func (l *listing) status() (version, problem string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.version, l.problem
}

// await returns the running daemon. It waits only for the first start.
func (l *listing) await(ctx context.Context) (*daemon.Daemon, error) {
	select {
	case <-l.settled:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.current == nil {
		return nil, errors.New(l.problem)
	}
	return l.current, nil
}

func (l *listing) devices(ctx context.Context) ([]protocol.Device, error) {
	d, err := l.await(ctx)
	if err != nil {
		return nil, err
	}
	return d.Devices(ctx)
}
