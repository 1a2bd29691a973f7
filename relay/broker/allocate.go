package broker

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

// awaited wakes the callers who wait for one lease id. b.mu guards it.
type awaited struct {
	callers int
	changed chan struct{}
}

func (a *awaited) wake() {
	if a != nil {
		close(a.changed)
		a.changed = make(chan struct{})
	}
}

func errStopping() error {
	return &protocol.Error{
		Status: http.StatusServiceUnavailable, Code: protocol.CodeCommandFailed, Reason: "RELAY_STOPPING", Retriable: true,
		Message: "The relay is restarting", Hint: "Try again in a few seconds.",
	}
}

// StopWaiting sends away everyone who waits in the queue on this replica, now and later.
func (b *Broker) StopWaiting() { b.stopWaiting() }

// Allocate returns an active lease. It waits in the queue for at most wait, and
// then for as long as the host needs to start the device. A new lease ends if
// its caller has left by then.
func (b *Broker) Allocate(ctx context.Context, request leasing.Request, wait time.Duration) (lease *leasing.Lease, reused bool, err error) {
	deadline := time.Now().Add(wait)
	for {
		lease, err = b.obtain(ctx, request.Tenant, deadline, func(pool *leasing.Pool, now time.Time) (lease *leasing.Lease, mine bool, err error) {
			lease, reused, err = pool.Request(now, request, b.self.ID)
			return lease, !reused, err
		})
		// A repeat waits behind the first request, and takes over if that one leaves.
		ended, ok := errors.AsType[*leasing.EndedError](err)
		if !ok || !reused || (ended.Lease.Cause != leasing.CauseAbandoned && ended.Lease.Cause != leasing.CauseTimedOut) {
			return lease, reused, err
		}
	}
}

// Bind readies a lease for a device command that selects wanted: it moves an
// unused lease if need be, and marks it used.
func (b *Broker) Bind(ctx context.Context, lease *leasing.Lease, wanted leasing.Selector, wait time.Duration) (*leasing.Lease, error) {
	if lease.Used {
		matcher, err := wanted.Matcher()
		if err != nil {
			return nil, err
		}
		if !matcher.MatchesLease(lease) {
			return nil, &leasing.PinnedError{Lease: lease}
		}
		return lease, nil
	}
	return b.settle(ctx, lease.Tenant, time.Now().Add(wait), func(pool *leasing.Pool, now time.Time) (*leasing.Lease, error) {
		return pool.Bind(now, lease.ID, wanted, b.self.ID)
	})
}

// Isolate pins a lease to a host that serves no other tenant. An unused lease
// moves to one; a used one waits for the others to leave.
func (b *Broker) Isolate(ctx context.Context, lease *leasing.Lease, wait time.Duration) (*leasing.Lease, error) {
	deadline := time.Now().Add(wait)
	if !lease.Used || !lease.Exclusive {
		id := lease.ID
		var err error
		lease, err = b.settle(ctx, lease.Tenant, deadline, func(pool *leasing.Pool, now time.Time) (*leasing.Lease, error) {
			return pool.Isolate(now, id, b.self.ID)
		})
		if err != nil {
			return nil, err
		}
	}
	ctx, stop := b.Watch(ctx, lease)
	defer stop()
	for {
		changed := b.Changed()
		if read(b, func(view *leasing.Pool) bool { return view.Alone(lease) }) {
			return lease, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(time.Until(deadline)):
			return nil, &leasing.BusyError{Waited: wait, Why: "a Metro bridge needs a host with no other tenant, and this lease has used a device on a host that still has one"}
		}
	}
}

// settle repeats step, waiting out each move, until it leaves the lease active.
func (b *Broker) settle(ctx context.Context, tenant string, deadline time.Time, step func(*leasing.Pool, time.Time) (*leasing.Lease, error)) (*leasing.Lease, error) {
	for {
		var settled bool
		lease, err := b.obtain(ctx, tenant, deadline, func(pool *leasing.Pool, now time.Time) (*leasing.Lease, bool, error) {
			lease, err := step(pool, now)
			settled = err == nil && lease.State == leasing.Active
			return lease, !settled, err
		})
		if err != nil || settled {
			return lease, err
		}
	}
}

// obtain stores what ask does, and waits until the lease that it returns is
// active. If the wait fails and the lease is the caller's own to give up, it ends.
func (b *Broker) obtain(ctx context.Context, tenant string, deadline time.Time, ask func(*leasing.Pool, time.Time) (lease *leasing.Lease, mine bool, err error)) (*leasing.Lease, error) {
	var asked *leasing.Lease
	var mine bool
	err := b.writeInTurn(ctx, tenant, func(pool *leasing.Pool, now time.Time) (err error) {
		if asked, mine, err = ask(pool, now); err == nil {
			b.countWaiter(asked.ID, +1) // before the next sweep, which ends what nobody waits for
		}
		return err
	})
	if asked != nil {
		defer b.countWaiter(asked.ID, -1)
	}
	if err != nil {
		return nil, err
	}
	lease, err := b.await(ctx, asked.ID, deadline)
	if _, ended := errors.AsType[*leasing.EndedError](err); err != nil && mine && !ended {
		cause := leasing.CauseAbandoned
		if _, busy := errors.AsType[*leasing.BusyError](err); busy {
			cause = leasing.CauseTimedOut
		}
		// If the store is away, a later sweep does it.
		_ = b.write(context.WithoutCancel(ctx), func(pool *leasing.Pool, now time.Time) error {
			pool.GiveUp(now, asked.ID, cause)
			return nil
		})
	}
	return lease, err
}

func (b *Broker) countWaiter(id string, delta int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.awaited[id] == nil {
		b.awaited[id] = &awaited{changed: make(chan struct{})}
	}
	if b.awaited[id].callers += delta; b.awaited[id].callers == 0 {
		delete(b.awaited, id)
	}
}

func (b *Broker) isAwaited(id string) bool {
	b.mu.RLock()
	defer b.mu.RUnlock()
	return b.awaited[id] != nil
}

func (b *Broker) await(ctx context.Context, id string, deadline time.Time) (*leasing.Lease, error) {
	started := time.Now()
	timeout := time.NewTimer(time.Until(deadline))
	defer timeout.Stop()
	for {
		b.mu.RLock()
		lease, changed := b.view.Lease(id), b.awaited[id].changed
		b.mu.RUnlock()
		// Only the queue has a deadline: a device that is starting is worth the wait.
		var timedOut <-chan time.Time
		var sentAway <-chan struct{}
		switch {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case lease == nil:
			return nil, leasing.ErrNoLease
		case lease.State == leasing.Active:
			return lease, nil
		case !lease.Live():
			return nil, &leasing.EndedError{Lease: lease}
		case lease.State == leasing.Waiting:
			timedOut, sentAway = timeout.C, b.noMoreWaiting
		}
		select {
		case <-changed:
		case <-ctx.Done():
		case <-b.stopped:
			return nil, errStopping()
		case <-sentAway:
			return nil, errStopping()
		case <-timedOut:
			if err := b.Ready(); err != nil {
				return nil, err
			}
			why := scan(b, lease.Tenant, func(view *leasing.Pool) string { return view.Explain(lease.Handle) })
			if why == "" {
				timeout.Reset(0)
				continue // it has just left the queue
			}
			return nil, &leasing.BusyError{Waited: time.Since(started), Why: why}
		}
	}
}
