// Package leasing decides who gets which device. It does no I/O, reads no clock
// and starts no goroutine: state and time go in, and changed records come out.
package leasing

import (
	"container/list"
	"encoding/hex"
	"io"
	"maps"
	"slices"
	"time"
)

// Pool is the whole state of a device pool, with the indexes that make decisions
// cheap. Methods that change it collect what they changed for [Pool.TakeChanges].
// Those that only read may run at the same time as each other.
type Pool struct {
	limits Limits
	random io.Reader

	hosts     map[string]*hostEntry
	hostNames map[string]*hostEntry
	tenants   map[string]*tenantEntry

	leases     map[string]*Lease // by handle
	unfinished map[string]*Lease // by handle
	newest     map[string]*Lease // by id
	repeats    map[repeatKey]*Lease
	endedOn    map[runDevice]*Lease
	lastSeq    int64
	waiting    int
	virtual    int // live leases of simulators and emulators

	// uncollected holds, by handle, the active leases that no caller has been given yet.
	uncollected map[string]*Lease

	// open holds the hosts that could take a lease, most lately freed first.
	open list.List
	// stamp counts the changes that could let a waiter through. The others are the
	// stamps at which the pool last fell below its cap, woke tenants and scheduled.
	stamp, uncappedAt, wokenAt, scheduledAt int64
	// wants has each selector that is in the queue, and origins counts the waiters by
	// where they came from. Both are far fewer than the waiters.
	wants   map[Selector]*want
	origins map[origin]int

	changedHosts   map[string]*Host
	changedTenants map[string]*Tenant
	changedLeases  map[string]*Lease
	events         []Event
}

type repeatKey struct{ tenant, key string }

type runDevice struct{ tenant, run, deviceKey string }

func (l *Lease) runDevice() runDevice { return runDevice{l.Tenant, l.Run, l.DeviceKey()} }

// NewPool returns an empty pool that draws its ids from random.
func NewPool(limits Limits, random io.Reader) *Pool {
	return &Pool{
		limits: limits, random: random,
		hosts: map[string]*hostEntry{}, hostNames: map[string]*hostEntry{}, tenants: map[string]*tenantEntry{},
		leases: map[string]*Lease{}, unfinished: map[string]*Lease{}, newest: map[string]*Lease{},
		repeats: map[repeatKey]*Lease{}, endedOn: map[runDevice]*Lease{}, uncollected: map[string]*Lease{},
		wants: map[Selector]*want{}, origins: map[origin]int{},
		changedHosts: map[string]*Host{}, changedTenants: map[string]*Tenant{}, changedLeases: map[string]*Lease{},
	}
}

// Load adopts records that are stored already.
func (p *Pool) Load(records Records) {
	for _, host := range records.Hosts {
		p.indexHost(host)
	}
	for _, tenant := range records.Tenants {
		p.indexTenant(tenant)
	}
	// Oldest first, so that each waiter joins the end of its line.
	for _, lease := range slices.SortedFunc(slices.Values(records.Leases), queueOrder) {
		p.indexLease(lease)
	}
}

// Records returns everything in the pool.
func (p *Pool) Records() Records {
	records := Records{Leases: slices.Collect(maps.Values(p.leases))}
	for _, entry := range p.hosts {
		records.Hosts = append(records.Hosts, entry.Host)
	}
	for _, entry := range p.tenants {
		if entry.configured {
			records.Tenants = append(records.Tenants, entry.Tenant)
		}
	}
	return records
}

// TakeChanges returns what must be stored, all or nothing, before anyone acts on it.
func (p *Pool) TakeChanges() (Records, []Event) {
	events := p.events
	p.events = nil
	return Records{Hosts: take(&p.changedHosts), Tenants: take(&p.changedTenants), Leases: take(&p.changedLeases)}, events
}

func take[T any](changed *map[string]*T) []*T {
	if len(*changed) == 0 {
		return nil
	}
	records := slices.Collect(maps.Values(*changed))
	*changed = map[string]*T{} // a cleared map would stay as slow to walk as it was large
	return records
}

// changeLease replaces a record with a changed copy, since others may hold the old one.
func (p *Pool) changeLease(old *Lease, change func(*Lease)) *Lease {
	lease := *old
	change(&lease)
	p.changedLeases[lease.Handle] = &lease
	p.indexLease(&lease)
	return &lease
}

func (p *Pool) changeHost(old *Host, change func(*Host)) *Host {
	host := *old
	change(&host)
	p.changedHosts[host.ID] = &host
	p.indexHost(&host)
	return &host
}

func (p *Pool) indexLease(lease *Lease) {
	old, tenant := p.leases[lease.Handle], p.tenantEntry(lease.Tenant)
	p.leases[lease.Handle] = lease
	p.lastSeq = max(p.lastSeq, lease.Seq)
	keepNewest(p.newest, lease.ID, lease)
	if lease.RepeatKey != "" {
		keepNewest(p.repeats, repeatKey{lease.Tenant, lease.RepeatKey}, lease)
	}
	if !lease.Live() && lease.DeviceID != "" {
		keepNewest(p.endedOn, lease.runDevice(), lease)
	}
	keepIf(p.unfinished, lease, lease.State != Ended)
	keepIf(p.uncollected, lease, lease.State == Active && lease.Replica != "")
	keepIf(tenant.live, lease, lease.Live())
	if lease.Installed && lease.Seq >= tenant.lastBuildSeq {
		tenant.lastBuildHost, tenant.lastBuildSeq = lease.HostID, lease.Seq
	}
	wasCapped := p.capped()
	if old == nil {
		tenant.records++
	} else {
		p.count(tenant, old, -1)
	}
	p.count(tenant, lease, +1)
	p.indexWaiter(tenant, old, lease)

	host := p.hosts[lease.HostID]
	if host != nil {
		keepIf(host.leases, lease, lease.OnHost())
	}
	// Renewals are most of all changes, and give the scheduler nothing to do.
	if old != nil && old.State == lease.State {
		return
	}
	p.stamp++
	tenant.surveyedAt = 0
	if wasCapped && !p.capped() {
		p.uncappedAt = p.stamp
	}
	if host != nil {
		p.refresh(host, lease.State == Ended)
	}
}

func (p *Pool) count(tenant *tenantEntry, lease *Lease, delta int) {
	switch lease.State {
	case Waiting:
		p.waiting += delta
		tenant.waiting += delta
		from := origin{lease.TokenID, lease.Replica}
		if p.origins[from] += delta; p.origins[from] == 0 {
			delete(p.origins, from)
		}
	case Reserving, Active:
		tenant.held += delta
		if lease.Offer.Virtual() {
			p.virtual += delta
		}
	case Cleaning, Ended:
		tenant.unserved += delta * oneIf(lease.HostID == "")
	}
}

func keepNewest[K comparable](index map[K]*Lease, key K, lease *Lease) {
	if known := index[key]; known == nil || known.Seq <= lease.Seq {
		index[key] = lease
	}
}

func dropNewest[K comparable](index map[K]*Lease, key K, lease *Lease) {
	if index[key] == lease {
		delete(index, key)
	}
}

func keepIf(index map[string]*Lease, lease *Lease, keep bool) {
	if keep {
		index[lease.Handle] = lease
	} else {
		delete(index, lease.Handle)
	}
}

// Forget drops the leases that ended, and the hosts that were removed, long enough ago.
func (p *Pool) Forget(now time.Time) {
	maps.DeleteFunc(p.hosts, func(_ string, host *hostEntry) bool { return host.Removed() && host.ForgetAt().Before(now) })
	for handle, lease := range p.leases {
		if lease.State != Ended || !lease.ForgetAt().Before(now) {
			continue
		}
		delete(p.leases, handle)
		dropNewest(p.newest, lease.ID, lease)
		dropNewest(p.repeats, repeatKey{lease.Tenant, lease.RepeatKey}, lease)
		dropNewest(p.endedOn, lease.runDevice(), lease)
		tenant := p.tenants[lease.Tenant]
		p.count(tenant, lease, -1)
		if tenant.records--; tenant.records == 0 && !tenant.configured {
			delete(p.tenants, lease.Tenant)
		}
	}
}

// Digits in the ids that a pool makes.
const (
	handleDigits  = 16
	leaseIDDigits = 32
)

func (p *Pool) newID(digits int) string {
	id := make([]byte, digits/2)
	if _, err := io.ReadFull(p.random, id); err != nil {
		panic(err) // neither crypto/rand nor a seeded generator fails
	}
	return hex.EncodeToString(id)
}
