package leasing

import (
	"cmp"
	"container/list"
	"iter"
	"slices"
	"strings"
)

// hostEntry is a host with what the scheduler needs to know of it.
type hostEntry struct {
	*Host
	// ranked is all its devices, the most wanted first; free, those that could be leased now.
	ranked, free []*Device
	leases       map[string]*Lease
	// claim is the waiter for which the host is being emptied.
	claim   *Lease
	freedAt int64
	// element is its place in Pool.open.
	element *list.Element
}

func (p *Pool) indexHost(host *Host) {
	entry := p.hosts[host.ID]
	if entry == nil {
		entry = &hostEntry{leases: map[string]*Lease{}}
		p.hosts[host.ID] = entry
	}
	entry.Host = host
	if !host.Removed() {
		p.hostNames[host.Name] = entry
	} else if p.hostNames[host.Name] == entry {
		delete(p.hostNames, host.Name)
	}
	entry.ranked = entry.ranked[:0]
	for i := range host.Devices {
		if host.Devices[i].Platform != "" {
			entry.ranked = append(entry.ranked, &host.Devices[i])
		}
	}
	slices.SortStableFunc(entry.ranked, func(a, b *Device) int { return cmp.Compare(host.rank(a), host.rank(b)) })
	p.refresh(entry, true)
}

// rank orders the devices that match a request equally; the lowest is taken.
// Each reason outweighs all those after it.
func (h *Host) rank(d *Device) int {
	rank := 0
	for _, against := range [...]bool{
		h.DeviceBenches[d.ID].Failures > 0,
		!d.Virtual(), // there are few, so they are kept for those who ask for one
		d.Target != "mobile",
		d.Platform != PlatformIOS,
		!d.Booted,
	} {
		rank = rank<<1 | oneIf(against)
	}
	return rank
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}

// refresh works out what is free on a host that has changed. If the change may
// have freed something, the waiters are held against the host again.
func (p *Pool) refresh(host *hostEntry, freed bool) {
	host.findFree()
	if host.element != nil && (freed || len(host.free) == 0) {
		p.open.Remove(host.element)
		host.element = nil
	}
	p.stamp++
	if host.element == nil && len(host.free) > 0 {
		host.element, host.freedAt = p.open.PushFront(host), p.stamp
	}
}

func (h *hostEntry) findFree() {
	h.free = h.free[:0]
	if state, _ := h.Status(); state != HostReady {
		return
	}
	virtual, taken := 0, make([]string, 0, len(h.leases))
	for _, lease := range h.leases {
		virtual += oneIf(lease.Offer.Virtual())
		if !lease.Offer.OnDemand {
			taken = append(taken, lease.Offer.ID)
		}
	}
	full := h.Capacity > 0 && virtual >= h.Capacity
	for _, d := range h.ranked {
		if (!full || !d.Virtual()) && h.DeviceProblem(d) == "" && !slices.Contains(taken, d.ID) {
			h.free = append(h.free, d)
		}
	}
}

// neighbours reports whether other tenants than this one have leases on the host,
// and whether one of those leases wants the host alone.
func (h *hostEntry) neighbours(tenant string) (present, alone bool) {
	if h.MixedTenants {
		return false, false
	}
	for _, lease := range h.leases {
		if lease.Tenant != tenant {
			present, alone = true, alone || lease.wantsHostAlone()
		}
	}
	return present, alone
}

// capped reports whether the pool may lease no more simulators and emulators.
func (p *Pool) capped() bool { return p.limits.MaxVirtual > 0 && p.virtual >= p.limits.MaxVirtual }

// fit returns the host's best free device for the line. If there is none, crowded
// tells whether only another tenant's presence is in the way.
func (l *line) fit(host *hostEntry, capped bool) (best *Device, crowded bool) {
	if !l.mayUse(host.Host) || (host.claim != nil && host.claim.Tenant != l.tenant.Name) {
		return nil, false
	}
	var present, alone, looked bool
	for _, d := range host.free {
		if (capped && d.Virtual()) || !l.matcher.Matches(d) {
			continue
		}
		if !looked {
			present, alone = host.neighbours(l.tenant.Name)
			looked = true
		}
		switch {
		case alone || (present && (l.exclusive || d.Kind == KindSimulator)):
			crowded = true
		case l.selector.PreferID == "" || l.selector.PreferID == d.ID:
			return d, false
		case best == nil:
			best = d
		}
	}
	return best, crowded && best == nil
}

// placement is a device for a waiter, and how good a choice it is.
type placement struct {
	host   *hostEntry
	device *Device
	// against lists reasons not to choose it, the weightiest first.
	against [5]int
}

// place finds the best device for the first waiter of a line.
func (p *Pool) place(l *line) (best placement, found bool) {
	capped := p.capped()
	for host := range p.hostsToTry(l) {
		device, _ := l.fit(host, capped)
		if device == nil {
			continue
		}
		candidate := placement{host, device, [...]int{
			oneIf(slices.Contains(l.waiters[0].FailedHosts, host.ID)),
			oneIf(device.ID != l.selector.PreferID),
			host.rank(device),
			oneIf(host.ID != l.tenant.lastBuildHost),
			host.load(),
		}}
		if !found || cmp.Or(slices.Compare(candidate.against[:], best.against[:]), strings.Compare(host.Name, best.host.Name)) < 0 {
			best, found = candidate, true
		}
	}
	return best, found
}

// load is how full the host is, in thousandths.
func (h *hostEntry) load() int {
	return 1000 * len(h.leases) / max(1, cmp.Or(h.Capacity, len(h.Devices)))
}

// hostsToTry yields the open hosts that have not yet been found useless for the line.
func (p *Pool) hostsToTry(l *line) iter.Seq[*hostEntry] {
	return p.freedSince(l.blockedAt[oneIf(p.capped())])
}

func (p *Pool) freedSince(since int64) iter.Seq[*hostEntry] {
	return func(yield func(*hostEntry) bool) {
		for element := p.open.Front(); element != nil; element = element.Next() {
			host, _ := element.Value.(*hostEntry)
			if host.freedAt <= since || !yield(host) {
				return
			}
		}
	}
}
