package leasing

import (
	"cmp"
	"slices"
	"time"
)

// patience bounds how often a line is passed over. A tenant that holds its share
// already goes first after it has lost this many times more rounds than its
// weight would explain.
const patience = 4

// contender is a tenant with the lines that some free device could serve.
type contender struct {
	*tenantEntry
	lines []*line // oldest first
	// starving puts the tenant first, whatever it holds.
	starving bool
}

// Schedule reserves a device for every waiter that can have one. Within a tenant
// the oldest such waiter goes first; between tenants, the one that holds the
// fewest devices for its weight.
func (p *Pool) Schedule(now time.Time) {
	// A grant can lift a claim, which opens its host to others.
	for p.scheduledAt != p.stamp {
		p.scheduledAt = p.stamp
		p.round(now)
	}
}

func (p *Pool) round(now time.Time) {
	p.dropUselessClaims()
	contenders := p.contenders(now)
	slices.SortFunc(contenders, turnOrder)
	for _, c := range contenders {
		c.lines[0].passedOver++ // undone by a grant
	}
	for len(contenders) > 0 && p.open.Len() > 0 {
		first := contenders[0]
		contenders = contenders[1:]
		if p.serve(now, first) {
			at, _ := slices.BinarySearchFunc(contenders, first, turnOrder)
			contenders = slices.Insert(contenders, at, first)
		}
	}
}

func turnOrder(a, b *contender) int {
	if a.starving || b.starving {
		return cmp.Or(cmp.Compare(oneIf(b.starving), oneIf(a.starving)), lineOrder(a.lines[0], b.lines[0]))
	}
	return cmp.Or(
		cmp.Compare(a.held*b.weight(), b.held*a.weight()),
		// Where tenants take turns on one device, a heavier one's turn comes round sooner.
		cmp.Compare((b.lines[0].passedOver+1)*b.weight(), (a.lines[0].passedOver+1)*a.weight()),
		cmp.Compare(b.weight(), a.weight()),
		lineOrder(a.lines[0], b.lines[0]),
	)
}

// contenders finds the lines that could be served now. Those that only another
// tenant's presence holds up get the chance to claim a host.
func (p *Pool) contenders(now time.Time) []*contender {
	if p.waiting == 0 || p.open.Len() == 0 {
		return nil
	}
	p.wakeTenants()
	var contenders []*contender
	var crowded []crowdedLine
	totalWeight := 0
	for _, tenant := range p.tenants {
		if tenant.waiting == 0 || tenant.atQuota() || tenant.surveyedAt > p.uncappedAt {
			continue
		}
		tenant.surveyedAt = p.stamp
		var lines []*line
		for _, l := range tenant.lines {
			if fits, crowdedOn := p.survey(l); fits {
				lines = append(lines, l)
			} else if len(crowdedOn) > 0 {
				crowded = append(crowded, crowdedLine{l, crowdedOn})
			}
		}
		if len(lines) > 0 {
			slices.SortFunc(lines, lineOrder)
			contenders = append(contenders, &contender{tenantEntry: tenant, lines: lines})
			totalWeight += tenant.weight()
		}
	}
	for _, c := range contenders {
		c.starving = c.lines[0].passedOver*c.weight() >= patience*totalWeight
	}
	p.claimHosts(now, crowded)
	return contenders
}

// survey reports whether any host could serve the line, and if not, the hosts
// that could if other tenants left.
func (p *Pool) survey(l *line) (fits bool, crowdedOn []*hostEntry) {
	capped := p.capped()
	for host := range p.hostsToTry(l) {
		device, crowded := l.fit(host, capped)
		if device != nil {
			return true, nil
		}
		if crowded {
			crowdedOn = append(crowdedOn, host)
		}
	}
	l.blockedAt[oneIf(capped)] = p.stamp
	return false, crowdedOn
}

// serve reserves one device for the tenant, and reports whether it may want more.
func (p *Pool) serve(now time.Time, c *contender) bool {
	for len(c.lines) > 0 {
		l := c.lines[0]
		c.lines = c.lines[1:]
		best, found := p.place(l)
		if !found {
			continue
		}
		p.changeLease(l.waiters[0], func(lease *Lease) {
			lease.State, lease.ReservedAt, lease.ClaimedHost = Reserving, now, ""
			lease.HostID, lease.Offer = best.host.ID, *best.device
		})
		l.passedOver, c.starving = 0, false
		if len(l.waiters) > 0 {
			at, _ := slices.BinarySearchFunc(c.lines, l, lineOrder)
			c.lines = slices.Insert(c.lines, at, l)
		}
		return len(c.lines) > 0 && !c.atQuota()
	}
	return false
}
