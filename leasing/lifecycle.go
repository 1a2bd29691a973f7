package leasing

import (
	"cmp"
	"slices"
	"time"
)

// maxTries is how often a lease is started before its caller hears of the failure.
const maxTries = 3

// Request puts a lease in the queue for a caller who waits on replica, or returns
// the live lease that the request repeats.
func (p *Pool) Request(now time.Time, r Request, replica string) (lease *Lease, reused bool, err error) {
	if err := p.limits.CheckTTL(r.TTL); err != nil {
		return nil, false, err
	}
	if known := p.repeated(r); known != nil {
		return p.changeLease(known, func(l *Lease) { l.RenewedAt, l.TTL, l.Repeated = now, cmp.Or(r.TTL, l.TTL), true }), true, nil
	}
	key := lineKey{selector: r.Selector}
	if err := p.checkRoom(r.Tenant, key); err != nil {
		return nil, false, err
	}
	if err := p.checkServable(r.Tenant, key); err != nil {
		return nil, false, err
	}
	id := r.ProposedID
	if id == "" || p.newest[id] != nil {
		id = p.newID(leaseIDDigits)
	}
	return p.enqueue(&Lease{
		ID: id, Holder: r.Holder, Selector: r.Selector, RepeatKey: r.RepeatKey, Implicit: r.Implicit,
		EndsOnClose: r.EndsOnClose, TTL: cmp.Or(r.TTL, p.limits.DefaultTTL), QueuedAt: now, Replica: replica,
	}, func(*Lease) {}), false, nil
}

func (p *Pool) repeated(r Request) *Lease {
	if known := p.newest[r.ProposedID]; known != nil && known.Live() && known.Tenant == r.Tenant && known.Run == r.Run {
		return known
	}
	if known := p.repeats[repeatKey{r.Tenant, r.RepeatKey}]; known != nil && known.Live() {
		return known
	}
	return nil
}

// enqueue adds a waiting record with the identity of from.
func (p *Pool) enqueue(from *Lease, change func(*Lease)) *Lease {
	return p.changeLease(&Lease{
		Handle: p.newID(handleDigits), Seq: p.lastSeq + 1, State: Waiting,
		ID: from.ID, Holder: from.Holder, Selector: from.Selector, RepeatKey: from.RepeatKey,
		Implicit: from.Implicit, EndsOnClose: from.EndsOnClose, Exclusive: from.Exclusive,
		TTL: from.TTL, QueuedAt: from.QueuedAt, Replica: from.Replica, Repeated: from.Repeated,
	}, change)
}

// Collect marks the grants that a caller is about to be given. Until that is stored,
// a grant ends with the replica through which it was asked for; afterwards it does not.
func (p *Pool) Collect(awaited func(id string) bool) {
	for _, lease := range p.uncollected {
		if awaited(lease.ID) {
			p.changeLease(lease, func(l *Lease) { l.Replica = "" })
		}
	}
}

// GiveUp ends a lease whose caller has stopped waiting for it, unless it was granted
// meanwhile and another call may have it.
func (p *Pool) GiveUp(now time.Time, id string, cause Cause) {
	lease := p.newest[id]
	if lease == nil || !lease.Live() || lease.Used || (lease.Repeated && lease.Replica == "") {
		return
	}
	p.end(now, lease, cause, cause.wording(), ActorRelay)
}

// Bind readies an active lease for a device command that selects wanted. The
// result is the lease, now used, or a waiting one if it has to move first.
func (p *Pool) Bind(now time.Time, id string, wanted Selector, replica string) (*Lease, error) {
	matcher, err := wanted.Matcher()
	if err != nil {
		return nil, err
	}
	lease := p.newest[id]
	switch {
	case lease == nil:
		return nil, ErrNoLease
	case lease.State != Active:
		return lease, nil
	case matcher.MatchesLease(lease):
		return p.changeLease(lease, func(l *Lease) { l.Used = true }), nil
	case lease.Used:
		return nil, &PinnedError{Lease: lease}
	}
	return p.move(now, lease, lineKey{lease.Selector.overlaid(wanted), lease.Exclusive}, replica)
}

// Isolate keeps further tenants off an active lease's host. If some are there
// already, an unused lease moves and the result is a waiting one; a used one
// stays, and is [Pool.Alone] once they have left.
func (p *Pool) Isolate(now time.Time, id, replica string) (*Lease, error) {
	lease := p.newest[id]
	switch {
	case lease == nil:
		return nil, ErrNoLease
	case lease.State != Active:
		return lease, nil
	case lease.Used || p.Alone(lease):
		return p.changeLease(lease, func(l *Lease) { l.Used, l.Exclusive = true, true }), nil
	}
	selector := lease.Selector
	selector.Platform = lease.Offer.Platform
	return p.move(now, lease, lineKey{selector, true}, replica)
}

func (p *Pool) move(now time.Time, lease *Lease, to lineKey, replica string) (*Lease, error) {
	if err := p.checkServable(lease.Tenant, to); err != nil {
		return nil, err
	}
	p.end(now, lease, CauseMoved, "it moved to another device", ActorRelay)
	return p.enqueue(lease, func(l *Lease) {
		l.Selector, l.Exclusive, l.QueuedAt, l.Replica = to.selector, to.exclusive, now, replica
	}), nil
}

// retry queues a lease that its host could not start, in its old place.
func (p *Pool) retry(now time.Time, lease *Lease, failure string) {
	if len(lease.FailedHosts)+1 >= maxTries {
		p.end(now, lease, CauseHostFailed, "no host could start it: "+failure, ActorRelay)
		return
	}
	p.end(now, lease, CauseRetried, failure, ActorRelay)
	p.enqueue(lease, func(l *Lease) {
		l.FailedHosts, l.Detail = append(slices.Clip(lease.FailedHosts), lease.HostID), failure
	})
}

// Renewal is what happened on a lease since its record was written.
type Renewal struct {
	At time.Time
	// TTL and Command are left alone if they are zero.
	TTL       time.Duration
	Command   string
	Installed bool
}

// Apply brings a copy of a record up to date.
func (r Renewal) Apply(l *Lease) {
	if r.At.After(l.RenewedAt) {
		l.RenewedAt = r.At
	}
	l.TTL, l.LastCommand, l.Installed = cmp.Or(r.TTL, l.TTL), cmp.Or(r.Command, l.LastCommand), l.Installed || r.Installed
}

// Renew puts off an active lease's expiry.
func (p *Pool) Renew(handle string, renewal Renewal) (*Lease, error) {
	lease, err := p.active(handle)
	if err != nil {
		return nil, err
	}
	return p.changeLease(lease, func(l *Lease) {
		renewal.Apply(l)
		l.Replica = "" // whoever renews it has it, by an id that it knew beforehand
	}), nil
}

func (p *Pool) active(handle string) (*Lease, error) {
	switch lease := p.leases[handle]; {
	case lease == nil:
		return nil, ErrNoLease
	case lease.State != Active:
		return nil, &EndedError{Lease: lease}
	default:
		return lease, nil
	}
}

// End takes a lease from its holder, and reports whether it still had it.
func (p *Pool) End(now time.Time, handle string, cause Cause, actor string) (bool, error) {
	lease := p.leases[handle]
	if lease == nil {
		return false, ErrNoLease
	}
	if lease.Cause == CauseMoved || lease.Cause == CauseRetried {
		lease = cmp.Or(p.newest[lease.ID], lease)
	}
	if !lease.Live() {
		return false, nil
	}
	if (cause == CauseReleased || cause == CauseClosed) && len(lease.ActiveHolds(now)) > 0 {
		return false, ErrHeld
	}
	p.end(now, lease, cause, cause.wording(), actor)
	return true, nil
}

func (c Cause) wording() string {
	switch c {
	case CauseReleased:
		return "it was released"
	case CauseClosed:
		return "its session was closed"
	case CauseAbandoned:
		return "its caller left before it was granted"
	case CauseTimedOut:
		return "no device became free in time"
	case CauseAdmin:
		return "an admin released it"
	case CauseRevoked:
		return "its token was revoked"
	default:
		return string(c)
	}
}

// end takes a live lease from its holder. Its device stays taken until the host has cleaned it.
func (p *Pool) end(now time.Time, lease *Lease, cause Cause, detail, actor string) *Lease {
	event := p.leaseEvent(now, EventLeaseEnded, lease, actor)
	event.Reason, event.Detail = string(cause), detail
	if lease.State == Active {
		event.Held = now.Sub(lease.GrantedAt)
	} else if cause != CauseRetried { // the next try reports the whole wait
		event.Waited = now.Sub(lease.QueuedAt)
	}
	p.events = append(p.events, event)
	return p.changeLease(lease, func(l *Lease) {
		l.State = Cleaning
		if lease.State == Waiting {
			l.State = Ended
		}
		l.EndedAt, l.Cause, l.Detail, l.Holds, l.ClaimedHost = now, cause, detail, nil, ""
	})
}

// finish frees the device of a lease that was being cleaned.
func (p *Pool) finish(lease *Lease) {
	p.changeLease(lease, func(l *Lease) { l.State = Ended })
}

func (p *Pool) leaseEvent(now time.Time, kind EventKind, lease *Lease, actor string) Event {
	event := Event{
		At: now, Kind: kind, Actor: actor, Tenant: lease.Tenant, Run: lease.Run,
		Lease: lease.Handle, Device: cmp.Or(lease.DeviceID, lease.Offer.ID),
	}
	if host := p.hosts[lease.HostID]; host != nil {
		event.Host = host.Name
	}
	return event
}

// Tell records that a lease's holder is being told of its end, and reports
// whether this is the first time.
func (p *Pool) Tell(handle string) bool {
	lease := p.leases[handle]
	if lease == nil || !lease.OwesNotice() {
		return false
	}
	p.changeLease(lease, func(l *Lease) { l.Told = true })
	return true
}
