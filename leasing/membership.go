package leasing

import (
	"slices"
	"strconv"
	"time"
)

// maxDisplaced is how many machines sharing one credential are told apart.
const maxDisplaced = 8

// Enrol adds a host. A name that is taken gets a number.
func (p *Pool) Enrol(now time.Time, name, actor string) *Host {
	free := name
	for n := 2; p.hostNames[free] != nil; n++ {
		free = name + "-" + strconv.Itoa(n)
	}
	host := p.changeHost(&Host{
		ID: p.newID(handleDigits), Name: free, JoinedAt: now, Since: now, OfflineReason: "it has not connected yet",
	}, func(*Host) {})
	p.hostEvent(now, EventHostJoined, host, actor, "")
	return host
}

func (p *Pool) hostEvent(now time.Time, kind EventKind, host *Host, actor, detail string) {
	p.events = append(p.events, Event{At: now, Kind: kind, Actor: actor, Host: host.Name, Detail: detail})
}

func (h *Host) actor() string { return "host:" + h.Name }

// Refuses reports whether a run of the host agent must stay away. A new run always
// takes over, but one that was displaced waits its turn, or two machines with one
// credential would evict each other for ever.
func (h *Host) Refuses(instance string) bool {
	return h.Online() && slices.Contains(h.Displaced, instance)
}

// NoteDuplicate shows admins that a second machine dials as this host.
func (p *Pool) NoteDuplicate(now time.Time, id string) {
	host, ok := p.Host(id)
	if !ok {
		return
	}
	if host.DuplicateAt.IsZero() {
		p.hostEvent(now, EventHostChanged, host, ActorRelay, "a second machine dials with this host's credential")
	}
	p.changeHost(host, func(h *Host) { h.DuplicateAt = now })
}

// Connect records a host's new tunnel, and returns its epoch.
func (p *Pool) Connect(now time.Time, id, instance, replica string, rtt time.Duration) (int64, error) {
	host, ok := p.Host(id)
	if !ok {
		return 0, ErrNoHost
	}
	if host.Refuses(instance) {
		return 0, ErrHostDuplicate
	}
	p.hostEvent(now, EventHostOnline, host, host.actor(), "")
	return p.changeHost(host, func(h *Host) {
		h.Displaced = slices.DeleteFunc(slices.Clone(h.Displaced), func(old string) bool { return old == instance })
		if h.Online() && h.Instance != instance {
			h.Displaced = append(h.Displaced[max(0, len(h.Displaced)+1-maxDisplaced):], h.Instance)
		}
		h.Instance, h.Replica, h.Since, h.OfflineReason, h.RTT = instance, replica, now, "", rtt
		h.Epoch++
	}).Epoch, nil
}

// connected returns the host if this epoch's tunnel is still its tunnel.
func (p *Pool) connected(id string, epoch int64) (*Host, bool) {
	host, ok := p.Host(id)
	return host, ok && host.Online() && host.Epoch == epoch
}

// Disconnect records the end of a tunnel. The host keeps its leases for a grace period.
func (p *Pool) Disconnect(now time.Time, id string, epoch int64, reason string) {
	if host, ok := p.connected(id, epoch); ok {
		p.hostEvent(now, EventHostOffline, host, ActorRelay, reason)
		p.changeHost(host, func(h *Host) { h.Replica, h.Since, h.OfflineReason, h.RTT = "", now, reason, 0 })
	}
}

// NoteRTT records a tunnel's round-trip time, unless it is much as it was.
func (p *Pool) NoteRTT(id string, epoch int64, rtt time.Duration) {
	const noise = 5 * time.Millisecond
	host, ok := p.connected(id, epoch)
	if ok && rtt > 0 && (host.RTT == 0 || (rtt-host.RTT).Abs() > max(noise, host.RTT/3)) {
		p.changeHost(host, func(h *Host) { h.RTT = rtt })
	}
}

// Drain stops or resumes grants on a host. Its leases go on.
func (p *Pool) Drain(now time.Time, id string, drained bool, actor string) error {
	host, ok := p.Host(id)
	if !ok {
		return ErrNoHost
	}
	if drained && host.Drained {
		return nil
	}
	kind := EventHostDrained
	if !drained {
		kind = EventHostUndrained
	}
	p.hostEvent(now, kind, host, actor, "")
	p.changeHost(host, func(h *Host) {
		h.Drained = drained
		if !drained { // the admin has presumably mended it
			h.Bench, h.DeviceBenches = Bench{}, nil
		}
	})
	return nil
}

// Reserve keeps a host for one tenant's new leases, or with "" opens it to all.
func (p *Pool) Reserve(now time.Time, id, tenant, actor string) error {
	host, ok := p.Host(id)
	if !ok {
		return ErrNoHost
	}
	event := Event{At: now, Kind: EventHostReserved, Actor: actor, Host: host.Name, Tenant: tenant}
	if tenant == "" {
		event.Detail = "open to every tenant"
	}
	p.events = append(p.events, event)
	p.changeHost(host, func(h *Host) { h.ReservedFor = tenant })
	p.dismissUnservable(now)
	return nil
}

// Remove takes a host out of the pool for good, and ends its leases.
func (p *Pool) Remove(now time.Time, id, actor string) error {
	host, ok := p.Host(id)
	if !ok {
		return ErrNoHost
	}
	p.hostEvent(now, EventHostRemoved, host, actor, "")
	p.changeHost(&Host{ID: id, Name: host.Name, JoinedAt: host.JoinedAt}, func(h *Host) { h.RemovedAt = now })
	p.abandonHost(now, p.hosts[id], CauseAdmin, "an admin removed its host", actor)
	p.dismissUnservable(now)
	return nil
}

// abandonHost ends a host's leases without waiting for it to clean them. If it
// comes back, it takes no new ones until it has.
func (p *Pool) abandonHost(now time.Time, host *hostEntry, cause Cause, detail, actor string) {
	for _, lease := range sortedLeases(host.leases) {
		switch lease.State { // the others are not on a host
		case Reserving:
			p.retry(now, lease, detail)
		case Active:
			p.end(now, lease, cause, detail, actor)
		}
		p.finish(p.leases[lease.Handle])
	}
}
