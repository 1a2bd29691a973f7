package leasing

import (
	"cmp"
	"slices"
	"time"
)

// lineKey is all that decides where a tenant's waiter could go.
type lineKey struct {
	selector  Selector
	exclusive bool
}

// line holds a tenant's equal requests, oldest first. The scheduler looks at
// lines, so ten thousand equal waiters cost no more than one.
type line struct {
	lineKey
	tenant  *tenantEntry
	matcher *Matcher
	waiters []*Lease
	// blockedAt is a stamp: only a host that was freed since can serve the line.
	// The second one holds while the pool is at its cap of virtual devices.
	blockedAt [2]int64
	// passedOver counts the rounds since the line last moved in which a device
	// that it could have had went to another tenant.
	passedOver int
}

// want is the lines of all tenants that have one selector.
type want struct {
	matcher *Matcher
	lines   map[*line]struct{}
}

// wakeTenants has those tenants surveyed again that wait for something newly freed.
func (p *Pool) wakeTenants() {
	for _, w := range p.wants {
		for host := range p.freedSince(p.wokenAt) {
			if slices.ContainsFunc(host.free, w.matcher.Matches) {
				for l := range w.lines {
					l.tenant.surveyedAt = 0
				}
				break
			}
		}
	}
	p.wokenAt = p.stamp
}

func newLine(tenant *tenantEntry, key lineKey) (*line, error) {
	matcher, err := key.selector.Matcher()
	return &line{lineKey: key, tenant: tenant, matcher: matcher}, err
}

func queueOrder(a, b *Lease) int {
	return cmp.Or(a.QueuedAt.Compare(b.QueuedAt), cmp.Compare(a.Seq, b.Seq))
}

func lineOrder(a, b *line) int { return queueOrder(a.waiters[0], b.waiters[0]) }

func (p *Pool) indexWaiter(tenant *tenantEntry, old, lease *Lease) {
	was, is := old != nil && old.State == Waiting, lease.State == Waiting
	if !was && !is {
		return
	}
	p.indexClaim(tenant, old, lease)
	key := lineKey{lease.Selector, lease.Exclusive}
	if was {
		key = lineKey{old.Selector, old.Exclusive}
	}
	l := tenant.lines[key]
	if l == nil {
		l, _ = newLine(tenant, key) // the selector was checked when it was asked for
		tenant.lines[key] = l
		if p.wants[key.selector] == nil {
			p.wants[key.selector] = &want{matcher: l.matcher, lines: map[*line]struct{}{}}
		}
		p.wants[key.selector].lines[l] = struct{}{}
	}
	at, _ := slices.BinarySearchFunc(l.waiters, lease, queueOrder)
	switch {
	case was && is:
		l.waiters[at] = lease
	case is:
		l.waiters = slices.Insert(l.waiters, at, lease)
	case len(l.waiters) == 1:
		delete(tenant.lines, key)
		l.waiters = nil
		if delete(p.wants[key.selector].lines, l); len(p.wants[key.selector].lines) == 0 {
			delete(p.wants, key.selector)
		}
	case at == 0:
		l.waiters[0], l.waiters = nil, l.waiters[1:]
	default:
		l.waiters = slices.Delete(l.waiters, at, at+1)
	}
}

// unservedPerPlace is how many waits that came to nothing a tenant may have on record
// for each of its places in the queue. Without a bound, asking in a loop would fill the memory.
const unservedPerPlace = 25

// checkRoom refuses a request that would have to wait, if the queue has no room for it.
func (p *Pool) checkRoom(tenantName string, key lineKey) error {
	tenant, full := p.peekTenant(tenantName), ErrQueueFull
	if tenant.unserved/unservedPerPlace >= p.limits.MaxTenantWaiters {
		full = ErrTooManyWaits
	} else if p.waiting < p.limits.MaxWaiters && tenant.waiting < p.limits.MaxTenantWaiters {
		return nil
	}
	l, err := newLine(tenant, key)
	if err != nil {
		return err
	}
	if fits, _ := p.survey(l); !fits || tenant.atQuota() {
		return full
	}
	return nil
}

// checkServable refuses a request that no enrolled host could serve.
func (p *Pool) checkServable(tenantName string, key lineKey) error {
	l, err := newLine(p.peekTenant(tenantName), key)
	if err != nil || p.servable(l) {
		return err
	}
	return &NoMatchError{Selector: key.selector, Offered: p.describeOffers(l.tenant)}
}

func (p *Pool) servable(l *line) bool {
	for _, host := range p.hosts {
		if l.mayUse(host.Host) && slices.ContainsFunc(host.ranked, l.matcher.Matches) {
			return true
		}
	}
	return false
}

// mayUse reports whether labels and reservations let the line onto a host.
func (l *line) mayUse(host *Host) bool {
	return l.tenant.mayUse(host) && hasLabels(host.Labels, l.matcher.labels)
}

func (t *tenantEntry) mayUse(host *Host) bool {
	return !host.Removed() && (host.ReservedFor == "" || host.ReservedFor == t.Name) && hasLabels(host.Labels, t.HostLabels)
}

// dismissUnservable ends the waits that an admin's change has made hopeless.
func (p *Pool) dismissUnservable(now time.Time) {
	for _, tenant := range p.tenants {
		for _, l := range tenant.lines {
			if p.servable(l) {
				continue
			}
			for _, waiter := range slices.Clone(l.waiters) {
				p.end(now, waiter, CauseUnservable, "no host in the pool offers "+l.selector.String()+" any more", ActorRelay)
			}
		}
	}
}
