package broker

import (
	"context"
	"sync"
	"time"

	"github.com/device-relay/device-relay/leasing"
)

// activity is what this replica has seen of an active lease and not yet stored.
// It keeps the database off the command path.
type activity struct {
	mu      sync.Mutex
	renewal leasing.Renewal
	// running counts the commands and transfers that hold the lease.
	running int
	// watchers are cancelled when the lease ends.
	watchers map[*context.CancelCauseFunc]struct{}
	ended    error
}

// since returns what a lease's record lacks, if anything.
func (a *activity) since(lease *leasing.Lease, now time.Time) (leasing.Renewal, bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	renewal := a.renewal
	if a.running > 0 {
		renewal.At = now
	}
	// Even a renewal that the record has passed, as after an outage, shows that a grant has a holder.
	collected := lease.Replica != "" && !renewal.At.IsZero()
	news := renewal.At.After(lease.RenewedAt) || (renewal.Installed && !lease.Installed) || collected
	return renewal, news
}

func (a *activity) end(err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.ended = err
	for cancel := range a.watchers {
		(*cancel)(err)
	}
}

func (a *activity) watch(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ended != nil {
		cancel(a.ended)
	}
	if a.watchers == nil {
		a.watchers = map[*context.CancelCauseFunc]struct{}{}
	}
	a.watchers[&cancel] = struct{}{}
	return ctx, func() {
		a.mu.Lock()
		delete(a.watchers, &cancel)
		a.mu.Unlock()
		cancel(nil)
	}
}

func (a *activity) note(now time.Time, command string, running int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.running += running
	a.renewal.At = now
	if command != "" {
		a.renewal.Command = command
		a.renewal.Installed = a.renewal.Installed || command == "install" || command == "reinstall"
	}
}

// activityOf returns the activity of a lease that is still active.
func (b *Broker) activityOf(lease *leasing.Lease) (*activity, error) {
	b.mu.RLock()
	defer b.mu.RUnlock()
	if found := b.activities[lease.Handle]; found != nil {
		return found, nil
	}
	if newer := b.view.LeaseByHandle(lease.Handle); newer != nil {
		lease = newer
	}
	return nil, &leasing.EndedError{Lease: lease}
}

// Use holds and renews a lease until done is called, once. The context is
// cancelled with a [*leasing.EndedError] if the lease ends all the same.
func (b *Broker) Use(ctx context.Context, lease *leasing.Lease, command string) (_ context.Context, done func(), _ error) {
	if err := b.Serving(); err != nil {
		return nil, nil, err
	}
	activity, err := b.activityOf(lease)
	if err != nil {
		return nil, nil, err
	}
	activity.note(b.Now(), command, +1)
	ctx, stop := activity.watch(ctx)
	return ctx, func() {
		activity.note(b.Now(), "", -1)
		stop()
	}, nil
}

// Watch is like [Broker.Use], but lets the lease expire.
func (b *Broker) Watch(ctx context.Context, lease *leasing.Lease) (_ context.Context, stop func()) {
	found, err := b.activityOf(lease)
	if err != nil {
		found = &activity{ended: err}
	}
	return found.watch(ctx)
}

// Heartbeat renews a lease. A zero ttl keeps the one that it has.
func (b *Broker) Heartbeat(ctx context.Context, lease *leasing.Lease, ttl time.Duration) (*leasing.Lease, error) {
	if err := b.config.Limits.CheckTTL(ttl); err != nil {
		return nil, err
	}
	if ttl != 0 && ttl != lease.TTL {
		return writeFor(ctx, b, func(pool *leasing.Pool, now time.Time) (*leasing.Lease, error) {
			return pool.Renew(lease.Handle, leasing.Renewal{At: now, TTL: ttl})
		})
	}
	if err := b.Serving(); err != nil {
		return nil, err
	}
	activity, err := b.activityOf(lease)
	if err != nil {
		return nil, err
	}
	now := b.Now()
	activity.note(now, "", 0)
	renewed := *lease
	renewed.RenewedAt = now
	return &renewed, nil
}

// freshen returns a lease with what has happened since it was stored. It needs b.mu.
func (b *Broker) freshen(lease *leasing.Lease, now time.Time) *leasing.Lease {
	activity := b.activities[lease.Handle]
	if activity == nil {
		return lease
	}
	renewal, news := activity.since(lease, now)
	if !news {
		return lease
	}
	fresh := *lease
	renewal.Apply(&fresh)
	return &fresh
}
