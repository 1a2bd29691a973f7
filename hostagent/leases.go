package hostagent

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/call"
)

// lastCleaningWait bounds the cleaning at exit. The next run finishes what is left.
const lastCleaningWait = 90 * time.Second

// Why a lease ends. All but the first are told to its holder.
var (
	errWithdrawn = errors.New("the relay ended it")
	errRestarted = errors.New("the host agent was restarted")
	errStopped   = errors.New("the host agent was stopped")
)

// leases brings the host's leases in line with what the relay last assigned.
type leases struct {
	host   *agent
	logger *slog.Logger
	// liveChanged wakes the keeper of the bulk tunnel.
	liveChanged signal
	// drained is raised when no lease is live and no new one is admitted.
	drained signal
	// cleaning is the context of every cleaning.
	cleaning     context.Context
	stopCleaning context.CancelFunc
	running      sync.WaitGroup

	// mu guards the rest, and each lease's report.
	mu       sync.RWMutex
	byHandle map[string]*lease
	// assigned is nil until the relay has first spoken.
	assigned map[string]bool
	stopping bool
}

// newLeases starts cleaning the devices of the leases that an earlier run left.
func newLeases(host *agent) *leases {
	ls := &leases{
		host: host, logger: host.config.Logger, liveChanged: newSignal(), drained: newSignal(), byHandle: map[string]*lease{},
	}
	ls.cleaning, ls.stopCleaning = context.WithCancel(context.Background())
	ls.mu.Lock()
	defer ls.mu.Unlock()
	for _, handle := range host.devices.Claims() {
		l := ls.add(handle, protocol.PhaseCleaning, errRestarted)
		ls.running.Go(func() { ls.clean(l) })
	}
	return ls
}

// add records a lease. One with a cause has ended already.
func (ls *leases) add(handle string, phase protocol.LeasePhase, cause error) *lease {
	l := &lease{logger: ls.logger.With("lease", handle), handle: handle}
	l.report = protocol.LeaseReport{Handle: handle, Phase: phase, Failure: failureOf(cause)}
	l.ctx, l.end = context.WithCancelCause(context.Background())
	if cause != nil {
		l.end(cause)
	}
	ls.byHandle[handle] = l
	return l
}

func (ls *leases) reconcile(assignments protocol.Assignments) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.host.devices.SetDraining(assignments.Draining || ls.stopping)
	ls.assigned = map[string]bool{}
	for _, assignment := range assignments.Leases {
		if !protocol.IsHandle(assignment.Handle) { // it names files
			continue
		}
		ls.assigned[assignment.Handle] = true
		switch known := ls.byHandle[assignment.Handle]; {
		case known != nil && assignment.Wish == protocol.WishClean:
			known.end(errWithdrawn)
		case known != nil:
		case assignment.Wish == protocol.WishClean:
			ls.add(assignment.Handle, protocol.PhaseDone, errWithdrawn)
		case assignment.Wish != protocol.WishStart:
			ls.add(assignment.Handle, protocol.PhaseDone, errRestarted)
		case ls.stopping:
			ls.add(assignment.Handle, protocol.PhaseDone, errStopped)
		default:
			l := ls.add(assignment.Handle, protocol.PhaseStarting, nil)
			ls.running.Go(func() { ls.run(l, assignment.OfferID) })
		}
	}
	for handle, l := range ls.byHandle {
		if !ls.assigned[handle] {
			l.end(errWithdrawn)
		}
	}
	ls.settle()
}

// update changes a lease's report.
func (ls *leases) update(l *lease, change func(*protocol.LeaseReport)) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	change(&l.report)
	ls.settle()
}

// settle follows every change, under the lock.
func (ls *leases) settle() {
	maps.DeleteFunc(ls.byHandle, func(handle string, l *lease) bool {
		return l.report.Phase == protocol.PhaseDone && ls.assigned != nil && !ls.assigned[handle]
	})
	ls.host.changed.raise()
	ls.liveChanged.raise()
	if ls.stopping && ls.live() == 0 {
		ls.drained.raise()
	}
}

func (ls *leases) live() (count int) {
	for _, l := range ls.byHandle {
		if l.report.Phase == protocol.PhaseStarting || l.report.Phase == protocol.PhaseReady {
			count++
		}
	}
	return count
}

func (ls *leases) anyLive() bool {
	ls.mu.RLock()
	defer ls.mu.RUnlock()
	return ls.live() > 0
}

func (ls *leases) reports() (reports []protocol.LeaseReport, stopping bool) {
	ls.mu.RLock()
	defer ls.mu.RUnlock()
	for _, handle := range slices.Sorted(maps.Keys(ls.byHandle)) {
		reports = append(reports, ls.byHandle[handle].report)
	}
	return reports, ls.stopping
}

// stopAdmitting refuses new leases from now on, and counts those that go on.
func (ls *leases) stopAdmitting() (live int) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.stopping = true
	ls.host.devices.SetDraining(true)
	ls.settle()
	return ls.live()
}

// close ends every lease and waits for its cleaning.
func (ls *leases) close() {
	ls.stopAdmitting()
	ls.mu.RLock()
	for _, l := range ls.byHandle {
		l.end(errStopped)
	}
	ls.mu.RUnlock()
	defer ls.stopCleaning()
	defer time.AfterFunc(lastCleaningWait, ls.stopCleaning).Stop()
	ls.running.Wait()
}

// ready returns a lease that can take commands.
func (ls *leases) ready(handle string) (*lease, error) {
	ls.mu.RLock()
	defer ls.mu.RUnlock()
	if l := ls.byHandle[handle]; l != nil && l.report.Phase == protocol.PhaseReady && l.ctx.Err() == nil {
		return l, nil
	}
	return nil, &protocol.Error{
		Code: protocol.CodeCommandFailed, Reason: "LEASE_NOT_ON_HOST", Retriable: true,
		Message: "The lease is no longer running on its host, so nothing was done",
		Hint:    "The next command says why the lease has ended.",
	}
}

func (ls *leases) handleCall(ctx context.Context, c *protocol.Call, w *call.Writer) error {
	l, err := ls.ready(c.Lease)
	if err != nil {
		return err
	}
	if err = l.forwarder.Call(ctx, c, w); err != nil && ctx.Err() == nil {
		l.logger.Warn("could not forward a command", "request", c.ID, "command", c.Command, "error", err)
	}
	return err
}
