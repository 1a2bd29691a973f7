package leasing

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"
)

// Phase is how far a host has got with a lease.
type Phase string

// The phases, in order.
const (
	PhaseStarting Phase = "starting"
	PhaseReady    Phase = "ready"
	PhaseCleaning Phase = "cleaning"
	PhaseDone     Phase = "done"
)

// LeaseReport is a host's account of one lease.
type LeaseReport struct {
	Handle                   string
	Phase                    Phase
	DeviceID                 string
	Failure, CleaningFailure string
}

// Report reconciles the pool with all that a host says of its leases, and with
// its inventory unless that is nil. A host is believed about its own leases only.
func (p *Pool) Report(now time.Time, id string, epoch int64, inventory *Inventory, reports []LeaseReport) {
	host, ok := p.connected(id, epoch)
	if !ok {
		return
	}
	if inventory != nil {
		p.takeInventory(now, host, inventory)
	}
	entry, strays := p.hosts[id], 0
	for _, report := range reports {
		if lease := entry.leases[report.Handle]; lease != nil {
			p.advance(now, lease, report)
		} else if report.Phase != PhaseDone {
			strays++
		}
	}
	if strays != entry.Strays {
		p.changeHost(entry.Host, func(h *Host) { h.Strays = strays })
	}
}

func (p *Pool) takeInventory(now time.Time, host *Host, inventory *Inventory) {
	if summary := inventory.summary(); summary != host.summary() {
		p.hostEvent(now, EventHostChanged, host, host.actor(), summary)
	}
	p.changeHost(host, func(h *Host) {
		h.Inventory = *inventory
		if h.Problem != "" && len(h.Devices) == 0 {
			h.Devices = host.Devices // it cannot list them just now, and callers should wait for it
		}
	})
}

// summary is what the history tells of an inventory. It leaves out what changes with every lease.
func (i *Inventory) summary() string {
	switch {
	case i.Stopping:
		return "its host agent is stopping"
	case i.Problem != "":
		return "it cannot take leases: " + i.Problem
	}
	summary := fmt.Sprintf("device-relay %s with agent-device %s; devices on offer: %d", i.Version, i.AgentDeviceVersion, len(i.Devices))
	if len(i.Labels) > 0 {
		summary += "; labels " + JoinLabels(i.Labels)
	}
	return summary
}

func (p *Pool) advance(now time.Time, lease *Lease, report LeaseReport) {
	givenUp := report.Phase == PhaseCleaning || report.Phase == PhaseDone
	failure := cmp.Or(report.Failure, "its host gave it up")
	switch {
	case lease.State == Reserving && report.Phase == PhaseReady:
		p.grant(now, lease, report.DeviceID)
	case lease.State == Reserving && givenUp:
		p.noteFailure(now, lease, failure)
		p.retry(now, lease, failure)
	case lease.State == Active && givenUp:
		p.end(now, lease, CauseHostFailed, failure, p.hosts[lease.HostID].actor())
	}
	if report.Phase == PhaseDone {
		if report.CleaningFailure != "" {
			event := p.leaseEvent(now, EventHostBenched, lease, ActorRelay)
			event.Detail = "the device could not be cleaned: " + report.CleaningFailure
			p.events = append(p.events, event)
			p.noteFailure(now, lease, event.Detail)
		}
		p.finish(p.leases[lease.Handle])
	}
}

func (p *Pool) grant(now time.Time, lease *Lease, deviceID string) {
	lease = p.changeLease(lease, func(l *Lease) {
		l.State, l.DeviceID, l.GrantedAt, l.RenewedAt, l.Detail = Active, cmp.Or(deviceID, l.Offer.ID), now, now, ""
	})
	event := p.leaseEvent(now, EventLeaseGranted, lease, "caller:"+lease.TokenID)
	event.Waited = now.Sub(lease.QueuedAt)
	p.events = append(p.events, event)

	if host := p.hosts[lease.HostID].Host; host.Bench.Failures > 0 || host.DeviceBenches[lease.Offer.ID].Failures > 0 {
		p.changeHost(host, func(h *Host) {
			h.Bench, h.DeviceBenches = Bench{}, maps.Clone(h.DeviceBenches)
			delete(h.DeviceBenches, lease.Offer.ID)
		})
	}
}

// A host or device is benched at this many failures in a row, for a time that
// doubles with each further one.
const (
	benchAt       = 3
	shortestBench = 30 * time.Second
	longestBench  = 8 * time.Minute
)

func (b Bench) after(now time.Time, reason string, mayBench bool) Bench {
	b.Failures, b.Reason = b.Failures+1, reason
	if mayBench && b.Failures >= benchAt {
		b.Until = now.Add(min(shortestBench<<min(b.Failures-benchAt, 10), longestBench))
	}
	return b
}

func (p *Pool) noteFailure(now time.Time, lease *Lease, reason string) {
	old := p.hosts[lease.HostID].Host
	if old.Stopping {
		return // it turns leases down on purpose
	}
	host := p.changeHost(old, func(h *Host) {
		h.DeviceBenches = map[string]Bench{lease.Offer.ID: old.DeviceBenches[lease.Offer.ID].after(now, reason, true)}
		// Only devices that are still on offer are remembered, which bounds the record.
		for _, d := range h.Devices {
			if bench, failed := old.DeviceBenches[d.ID]; failed && d.ID != lease.Offer.ID {
				h.DeviceBenches[d.ID] = bench
			}
		}
		// One bad device among good ones says nothing against its host.
		h.Bench = h.Bench.after(now, reason, len(h.DeviceBenches) > 1 || len(h.Devices) <= 1)
	})
	if host.Bench.Benched() {
		p.hostEvent(now, EventHostBenched, host, ActorRelay, reason)
	} else if host.DeviceBenches[lease.Offer.ID].Benched() {
		p.events = append(p.events, Event{At: now, Kind: EventHostBenched, Actor: ActorRelay, Host: host.Name, Device: lease.Offer.ID, Detail: reason})
	}
}

// liftBenches lets a host and its devices be tried again once their time is up.
func (p *Pool) liftBenches(now time.Time, host *Host) {
	due := func(b Bench) bool { return b.Benched() && !b.Until.After(now) }
	if !due(host.Bench) && (len(host.DeviceBenches) == 0 || !slices.ContainsFunc(slices.Collect(maps.Values(host.DeviceBenches)), due)) {
		return
	}
	lifted := func(b Bench) Bench {
		if due(b) {
			b.Until = time.Time{}
		}
		return b
	}
	p.changeHost(host, func(h *Host) {
		h.Bench, h.DeviceBenches = lifted(h.Bench), map[string]Bench{}
		for id, bench := range host.DeviceBenches {
			h.DeviceBenches[id] = lifted(bench)
		}
	})
}
