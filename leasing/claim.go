package leasing

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// claimAfter is how long a waiter lets another tenant go on filling a host that
// serves one tenant at a time. Then it claims the host, which takes no more of
// others' leases. Without this, overlapping leases could keep it out for ever.
const claimAfter = 15 * time.Second

// crowdedLine is a line that these hosts could serve if other tenants left them.
type crowdedLine struct {
	*line
	hosts []*hostEntry
}

func (p *Pool) claimHosts(now time.Time, crowded []crowdedLine) {
	slices.SortFunc(crowded, func(a, b crowdedLine) int { return lineOrder(a.line, b.line) })
	for _, c := range crowded {
		slices.SortFunc(c.hosts, func(a, b *hostEntry) int {
			return cmp.Or(cmp.Compare(len(a.leases), len(b.leases)), strings.Compare(a.Name, b.Name))
		})
		for _, host := range c.hosts {
			next := slices.IndexFunc(c.waiters, func(waiter *Lease) bool { return waiter.ClaimedHost == "" })
			if next < 0 || now.Sub(c.waiters[next].QueuedAt) < claimAfter {
				break
			}
			if host.claim == nil && p.mayClaim(c.tenant, host) {
				p.changeLease(c.waiters[next], func(waiter *Lease) { waiter.ClaimedHost = host.ID })
			}
		}
	}
}

// mayClaim gives every tenant one claim, and more while the host's tenants hold a
// larger share than it would.
func (p *Pool) mayClaim(tenant *tenantEntry, host *hostEntry) bool {
	if len(tenant.claims) == 0 {
		return true
	}
	wouldHold := tenant.held + len(tenant.claims)
	for _, lease := range host.leases {
		occupant := p.tenants[lease.Tenant]
		if occupant != tenant && occupant.held*tenant.weight() <= (wouldHold+len(host.leases))*occupant.weight() {
			return false
		}
	}
	return tenant.MaxLeases == 0 || wouldHold < tenant.MaxLeases
}

// dropUselessClaims opens the hosts whose claimants could not use them even if they were empty.
func (p *Pool) dropUselessClaims() {
	for _, tenant := range p.tenants {
		for _, waiter := range tenant.claims {
			l, host := tenant.lines[lineKey{waiter.Selector, waiter.Exclusive}], p.hosts[waiter.ClaimedHost]
			state, _ := host.Status()
			usable := func(d *Device) bool { return l.matcher.Matches(d) && host.DeviceProblem(d) == "" }
			if tenant.atQuota() || state != HostReady || !l.mayUse(host.Host) || !slices.ContainsFunc(host.ranked, usable) {
				p.changeLease(waiter, func(waiter *Lease) { waiter.ClaimedHost = "" })
			}
		}
	}
}

func (p *Pool) indexClaim(tenant *tenantEntry, old, lease *Lease) {
	if old != nil && old.ClaimedHost != "" {
		// Records that are loaded together come in any order, so another claim may stand already.
		if host := p.hosts[old.ClaimedHost]; host.claim == old {
			host.claim = nil
			p.refresh(host, true)
		}
	}
	keepIf(tenant.claims, lease, lease.ClaimedHost != "")
	if lease.ClaimedHost != "" {
		p.hosts[lease.ClaimedHost].claim = lease
	}
}
