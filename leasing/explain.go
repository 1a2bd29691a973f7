package leasing

import (
	"fmt"
	"slices"
)

// obstacle is what keeps a waiter off a host. The greater it is, the nearer the grant.
type obstacle int

const (
	noSuchDevice obstacle = iota
	hostOffline
	hostDraining
	hostUnhealthy
	deviceOut
	deviceBusy
	otherTenant
	poolCapped
)

// Explain says what a lease that is not granted yet waits for. It names no other tenant.
func (p *Pool) Explain(handle string) string {
	lease := p.leases[handle]
	switch {
	case lease == nil || (lease.State != Waiting && lease.State != Reserving):
		return ""
	case lease.State == Reserving:
		return "its device is starting"
	case lease.Detail != "":
		return p.explainWait(lease) + "; an earlier try failed: " + lease.Detail
	}
	return p.explainWait(lease)
}

func (p *Pool) explainWait(lease *Lease) string {
	tenant := p.tenants[lease.Tenant]
	if tenant.atQuota() {
		return fmt.Sprintf("the tenant is at its limit of leases at once (%d)", tenant.MaxLeases)
	}
	// A line of its own, since a matcher is not for concurrent readers.
	l, _ := newLine(tenant, lineKey{lease.Selector, lease.Exclusive})
	switch p.nearestObstacle(l) {
	case poolCapped:
		return fmt.Sprintf("the pool is at its limit of simulator and emulator leases (%d)", p.limits.MaxVirtual)
	case otherTenant:
		return "a matching device is free, but its host serves one tenant at a time and another has its turn"
	case deviceBusy:
		return "every matching device is in use"
	case deviceOut:
		return "every matching device is out of the pool after a failure"
	case hostUnhealthy:
		return "the hosts with a matching device are unhealthy"
	case hostDraining:
		return "the hosts with a matching device are draining"
	case hostOffline:
		return "the hosts with a matching device are offline"
	default:
		return "no host offers a matching device at the moment"
	}
}

func (p *Pool) nearestObstacle(l *line) obstacle {
	nearest := noSuchDevice
	for host := range p.hostsToTry(l) {
		if !l.mayUse(host.Host) || !slices.ContainsFunc(host.free, l.matcher.Matches) {
			continue
		}
		if device, _ := l.fit(host, false); device != nil {
			return poolCapped // or the scheduler would have taken it
		}
		nearest = otherTenant
	}
	for _, host := range p.hosts {
		if nearest >= deviceBusy {
			break
		}
		nearest = max(nearest, l.obstacleOn(host))
	}
	return nearest
}

// obstacleOn looks at a host that has no matching device free.
func (l *line) obstacleOn(host *hostEntry) obstacle {
	if !l.mayUse(host.Host) || !slices.ContainsFunc(host.ranked, l.matcher.Matches) {
		return noSuchDevice
	}
	switch state, _ := host.Status(); state {
	case HostOffline:
		return hostOffline
	case HostDraining:
		return hostDraining
	case HostUnhealthy:
		return hostUnhealthy
	case HostReady:
	}
	if slices.ContainsFunc(host.ranked, func(d *Device) bool { return l.matcher.Matches(d) && host.DeviceProblem(d) == "" }) {
		return deviceBusy
	}
	return deviceOut
}
