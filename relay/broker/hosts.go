package broker

import (
	"context"
	"time"

	"github.com/device-relay/device-relay/leasing"
)

// Host returns a host that has not been removed.
func (b *Broker) Host(id string) (*leasing.Host, bool) {
	b.mu.RLock()
	defer b.mu.RUnlock()
	return b.view.Host(id)
}

// HostByName returns a host that has not been removed.
func (b *Broker) HostByName(name string) (*leasing.Host, bool) {
	b.mu.RLock()
	defer b.mu.RUnlock()
	return b.view.HostByName(name)
}

// Hosts returns the pool's hosts, by name.
func (b *Broker) Hosts() []*leasing.Host { return read(b, (*leasing.Pool).Hosts) }

// Tenants returns every tenant that has settings or a recent lease, by name.
func (b *Broker) Tenants() []leasing.Tenant { return read(b, (*leasing.Pool).Tenants) }

// Enrol adds a host. A name that is taken gets a number.
func (b *Broker) Enrol(ctx context.Context, name, actor string) (*leasing.Host, error) {
	return writeFor(ctx, b, func(pool *leasing.Pool, now time.Time) (*leasing.Host, error) {
		return pool.Enrol(now, name, actor), nil
	})
}

// Drain stops or resumes grants on a host.
func (b *Broker) Drain(ctx context.Context, hostID string, drained bool, actor string) error {
	return b.write(ctx, func(pool *leasing.Pool, now time.Time) error { return pool.Drain(now, hostID, drained, actor) })
}

// Reserve keeps a host for one tenant, or with "" opens it to all.
func (b *Broker) Reserve(ctx context.Context, hostID, tenant, actor string) error {
	return b.write(ctx, func(pool *leasing.Pool, now time.Time) error { return pool.Reserve(now, hostID, tenant, actor) })
}

// Remove takes a host out of the pool for good. Its leases end and its tunnel closes.
func (b *Broker) Remove(ctx context.Context, hostID, actor string) error {
	return b.write(ctx, func(pool *leasing.Pool, now time.Time) error { return pool.Remove(now, hostID, actor) })
}

// SetTenant changes a tenant's settings.
func (b *Broker) SetTenant(ctx context.Context, name string, change func(*leasing.Tenant), actor string) (leasing.Tenant, error) {
	return writeFor(ctx, b, func(pool *leasing.Pool, now time.Time) (leasing.Tenant, error) {
		return pool.SetTenant(now, name, change, actor), nil
	})
}

// AdmitHost returns [leasing.ErrNoHost] or [leasing.ErrHostDuplicate] if this run
// of a host agent may not open a tunnel.
func (b *Broker) AdmitHost(ctx context.Context, hostID, instance string) error {
	if err := b.Serving(); err != nil {
		return err
	}
	host, ok := b.Host(hostID)
	if !ok {
		if err := b.catchUp(ctx); err != nil {
			return err
		}
		if host, ok = b.Host(hostID); !ok {
			return leasing.ErrNoHost
		}
	}
	if !host.Refuses(instance) {
		return nil
	}
	if b.Now().Sub(host.DuplicateAt) > time.Minute {
		_ = b.write(ctx, func(pool *leasing.Pool, now time.Time) error { // only a remark for admins
			pool.NoteDuplicate(now, hostID)
			return nil
		})
	}
	return leasing.ErrHostDuplicate
}
