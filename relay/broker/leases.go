package broker

import (
	"context"
	"time"

	"github.com/device-relay/device-relay/leasing"
)

// writeFor is [Broker.write] for a change that has a result.
func writeFor[T any](ctx context.Context, b *Broker, apply func(*leasing.Pool, time.Time) (T, error)) (result T, err error) {
	err = b.write(ctx, func(pool *leasing.Pool, now time.Time) (err error) {
		result, err = apply(pool, now)
		return err
	})
	if err != nil {
		var nothing T
		return nothing, err
	}
	return result, nil
}

// Lease returns the newest record of a lease id, in any state.
func (b *Broker) Lease(ctx context.Context, id string) (*leasing.Lease, error) {
	return b.find(ctx, func(view *leasing.Pool) *leasing.Lease { return view.Lease(id) })
}

// LeaseByHandle returns a record in any state.
func (b *Broker) LeaseByHandle(ctx context.Context, handle string) (*leasing.Lease, error) {
	return b.find(ctx, func(view *leasing.Pool) *leasing.Lease { return view.LeaseByHandle(handle) })
}

// LeaseByRepeatKey returns a tenant's newest record with the key, in any state.
func (b *Broker) LeaseByRepeatKey(ctx context.Context, tenant, key string) (*leasing.Lease, error) {
	return b.find(ctx, func(view *leasing.Pool) *leasing.Lease { return view.LeaseByRepeatKey(tenant, key) })
}

// find answers from memory for an active lease, and makes sure of anything else.
func (b *Broker) find(ctx context.Context, look func(*leasing.Pool) *leasing.Lease) (*leasing.Lease, error) {
	lease := read(b, look)
	var err error
	switch {
	case lease == nil || lease.State != leasing.Active:
		err = b.catchUp(ctx)
	case b.overdue(lease):
		// It must not outlive its TTL by the time to the next tick.
		err = b.submit(ctx, &change{tick: true})
	default:
		return lease, nil
	}
	if err != nil {
		return nil, err
	}
	if lease = read(b, look); lease == nil {
		return nil, leasing.ErrNoLease
	}
	return lease, nil
}

func (b *Broker) overdue(lease *leasing.Lease) bool {
	now := b.Now()
	if now.Sub(lease.ExpiresAt()) <= b.renewalLag() || b.Ready() != nil {
		return false
	}
	b.mu.RLock()
	defer b.mu.RUnlock()
	return now.Sub(b.freshen(lease, now).ExpiresAt()) > b.renewalLag()
}

// Leases returns the unfinished leases, waiting ones too, oldest first.
func (b *Broker) Leases() []*leasing.Lease {
	now := b.Now()
	return read(b, func(view *leasing.Pool) []*leasing.Lease {
		leases := view.Leases()
		for i, lease := range leases {
			leases[i] = b.freshen(lease, now)
		}
		return leases
	})
}

// LeasesOf returns a tenant's live leases, oldest first.
func (b *Broker) LeasesOf(tenant string) []*leasing.Lease {
	return read(b, func(view *leasing.Pool) []*leasing.Lease { return view.LeasesOf(tenant) })
}

// EndedOn returns a lease of the run that has ended on the device with this key, or nil.
func (b *Broker) EndedOn(tenant, run, deviceKey string) *leasing.Lease {
	return read(b, func(view *leasing.Pool) *leasing.Lease { return view.EndedOn(tenant, run, deviceKey) })
}

// Explain says what a lease that is not granted yet waits for.
func (b *Broker) Explain(handle string) string {
	return read(b, func(view *leasing.Pool) string { return view.Explain(handle) })
}

// Devices returns what a tenant could lease, each id once and the most wanted
// first. Booted tells whether one with that id is free.
func (b *Broker) Devices(tenant string) []leasing.Device {
	return scan(b, tenant, func(view *leasing.Pool) []leasing.Device { return view.Devices(tenant) })
}

// End takes a lease from its holder, and reports whether it still had it.
func (b *Broker) End(ctx context.Context, handle string, cause leasing.Cause, actor string) (bool, error) {
	return writeFor(ctx, b, func(pool *leasing.Pool, now time.Time) (bool, error) { return pool.End(now, handle, cause, actor) })
}

// TellEnd reports, to exactly one caller, that the holder has yet to hear of an unwilling end.
func (b *Broker) TellEnd(ctx context.Context, lease *leasing.Lease) (first bool, err error) {
	if !lease.OwesNotice() {
		return false, nil
	}
	return writeFor(ctx, b, func(pool *leasing.Pool, _ time.Time) (bool, error) { return pool.Tell(lease.Handle), nil })
}

// PutHold starts or prolongs a takeover.
func (b *Broker) PutHold(ctx context.Context, lease *leasing.Lease, id, reason string, ttl time.Duration) (leasing.Hold, error) {
	return writeFor(ctx, b, func(pool *leasing.Pool, now time.Time) (leasing.Hold, error) {
		return pool.PutHold(now, lease.Handle, id, reason, ttl)
	})
}

// RemoveHold ends a takeover, and reports whether it was in force.
func (b *Broker) RemoveHold(ctx context.Context, lease *leasing.Lease, id string) (hold leasing.Hold, found bool, err error) {
	err = b.write(ctx, func(pool *leasing.Pool, now time.Time) (err error) {
		hold, found, err = pool.RemoveHold(now, lease.Handle, id)
		return err
	})
	return hold, found && err == nil, err
}
