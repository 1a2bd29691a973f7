package leasing

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

const (
	// reservationGrace is how long a caller waits for a host that dropped while it
	// was starting the lease. Nothing is lost yet, so another host is soon tried.
	reservationGrace = 10 * time.Second
	// duplicateShown is how long a second machine is reported after its last dial.
	duplicateShown = 5 * time.Minute
)

// Facts is what a sweep must know of the world outside the pool.
type Facts struct {
	ReplicaLives func(id string) bool
	// Awaited reports whether a caller still waits for a lease on a live replica.
	Awaited func(*Lease) bool
	// MayHaveOrphans says that a caller may have left without its wait being ended.
	MayHaveOrphans bool
	TokenRevoked   func(id string) bool
	// RenewalLag is how late other replicas' renewals may arrive.
	RenewalLag time.Duration
}

// Sweep does all that the passing of time calls for.
func (p *Pool) Sweep(now time.Time, facts Facts) {
	for _, host := range p.hosts {
		p.sweepHost(now, host, facts)
	}
	type verdict struct {
		cause  Cause
		detail string
	}
	// Verdicts are carried out in a fixed order, so that a run can be repeated.
	due, verdicts := map[string]*Lease{}, map[string]verdict{}
	judge := func(leases map[string]*Lease) {
		for handle, lease := range leases {
			if cause, detail := p.verdict(now, lease, facts); cause != "" {
				due[handle], verdicts[handle] = lease, verdict{cause, detail}
			}
		}
	}
	if p.someWaitMayEnd(facts) {
		judge(p.unfinished)
	} else {
		for _, host := range p.hosts {
			judge(host.leases)
		}
	}
	for _, lease := range sortedLeases(due) {
		v := verdicts[lease.Handle]
		if v.cause != CauseRetried {
			p.end(now, lease, v.cause, v.detail, ActorRelay)
			continue
		}
		if p.hosts[lease.HostID].Online() {
			p.noteFailure(now, lease, v.detail)
		}
		p.retry(now, lease, v.detail)
	}
}

// origin is the token and the replica through which a waiter came.
type origin struct{ tokenID, replica string }

// someWaitMayEnd spares most sweeps a walk through the whole queue.
func (p *Pool) someWaitMayEnd(facts Facts) bool {
	for from := range p.origins {
		if facts.MayHaveOrphans || facts.TokenRevoked(from.tokenID) || !facts.ReplicaLives(from.replica) {
			return true
		}
	}
	return false
}

func (p *Pool) sweepHost(now time.Time, host *hostEntry, facts Facts) {
	if host.Online() && !facts.ReplicaLives(host.Replica) {
		p.Disconnect(now, host.ID, host.Epoch, "the relay that held its tunnel stopped")
	}
	if !host.Online() && len(host.leases) > 0 && now.Sub(host.Since) > p.limits.HostGrace {
		p.abandonHost(now, host, CauseHostLost, fmt.Sprintf("its host was away for more than %s", p.limits.HostGrace), ActorRelay)
	}
	if !host.DuplicateAt.IsZero() && now.Sub(host.DuplicateAt) > duplicateShown {
		p.changeHost(host.Host, func(h *Host) { h.DuplicateAt = time.Time{} })
	}
	p.liftBenches(now, host.Host)
}

// verdict returns why a lease must end now, if it must.
func (p *Pool) verdict(now time.Time, lease *Lease, facts Facts) (Cause, string) {
	switch {
	case !lease.Live():
		return "", ""
	case facts.TokenRevoked(lease.TokenID):
		return CauseRevoked, CauseRevoked.wording()
	case lease.Replica != "" && (!facts.ReplicaLives(lease.Replica) || !facts.Awaited(lease)):
		return CauseAbandoned, CauseAbandoned.wording()
	case lease.State == Active:
		if now.Sub(lease.ExpiresAt()) > facts.RenewalLag {
			return CauseExpired, fmt.Sprintf("it expired after %s without a command or heartbeat", lease.TTL)
		}
		if longest := p.tenants[lease.Tenant].LongestLease; longest > 0 && now.Sub(lease.GrantedAt) > longest {
			return CauseTooLong, fmt.Sprintf("it reached its tenant's limit of %s for one lease", longest)
		}
	case lease.State == Reserving:
		if host := p.hosts[lease.HostID]; !host.Online() && now.Sub(host.Since) > reservationGrace {
			return CauseRetried, "its host went offline while starting it"
		}
		if now.Sub(lease.ReservedAt) > p.limits.StartTimeout {
			return CauseRetried, fmt.Sprintf("its device did not start within %s", p.limits.StartTimeout)
		}
	}
	return "", ""
}

// Resume gives every lease its full TTL and every absent host its full grace
// again, after a time in which the pool could not hear from them.
func (p *Pool) Resume(now time.Time) {
	for _, lease := range p.unfinished {
		if lease.State == Active {
			p.changeLease(lease, Renewal{At: now}.Apply)
		}
	}
	for _, host := range p.hosts {
		if !host.Online() && len(host.leases) > 0 {
			p.changeHost(host.Host, func(h *Host) { h.Since = now })
		}
	}
}

func sortedLeases(leases map[string]*Lease) []*Lease {
	return slices.SortedFunc(maps.Values(leases), queueOrder)
}
