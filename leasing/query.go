package leasing

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Lease returns the newest record of a lease id, in any state, or nil.
func (p *Pool) Lease(id string) *Lease { return p.newest[id] }

// LeaseByHandle returns a record in any state, or nil.
func (p *Pool) LeaseByHandle(handle string) *Lease { return p.leases[handle] }

// LeaseByRepeatKey returns the tenant's newest record with the key, in any state, or nil.
func (p *Pool) LeaseByRepeatKey(tenant, key string) *Lease { return p.repeats[repeatKey{tenant, key}] }

// EndedOn returns the run's newest lease that has ended on the device with this key,
// or nil. The device's own id may have gone with it, but its offer has not.
func (p *Pool) EndedOn(tenant, run, deviceKey string) *Lease {
	return p.endedOn[runDevice{tenant, run, deviceKey}]
}

// Leases returns the unfinished leases, oldest first.
func (p *Pool) Leases() []*Lease { return sortedLeases(p.unfinished) }

// LeasesOf returns a tenant's live leases, oldest first.
func (p *Pool) LeasesOf(tenant string) []*Lease { return sortedLeases(p.peekTenant(tenant).live) }

// LeasesOn returns the leases that occupy a host's devices, oldest first.
func (p *Pool) LeasesOn(host *Host) []*Lease { return sortedLeases(p.hosts[host.ID].leases) }

// Alone reports whether a lease's host serves no other tenant, or may.
func (p *Pool) Alone(lease *Lease) bool {
	present, _ := p.hosts[lease.HostID].neighbours(lease.Tenant)
	return !present
}

// Host returns a host that has not been removed.
func (p *Pool) Host(id string) (*Host, bool) {
	if entry := p.hosts[id]; entry != nil && !entry.Removed() {
		return entry.Host, true
	}
	return nil, false
}

// HostByName returns a host that has not been removed.
func (p *Pool) HostByName(name string) (*Host, bool) {
	if entry := p.hostNames[name]; entry != nil {
		return entry.Host, true
	}
	return nil, false
}

// Hosts returns the hosts that have not been removed, by name.
func (p *Pool) Hosts() []*Host {
	hosts := make([]*Host, 0, len(p.hostNames))
	for _, name := range slices.Sorted(maps.Keys(p.hostNames)) {
		hosts = append(hosts, p.hostNames[name].Host)
	}
	return hosts
}

// Tenants returns every tenant that has settings or a remembered lease, by name.
func (p *Pool) Tenants() []Tenant {
	tenants := make([]Tenant, 0, len(p.tenants))
	for _, name := range slices.Sorted(maps.Keys(p.tenants)) {
		tenants = append(tenants, *p.tenants[name].Tenant)
	}
	return tenants
}

// Devices returns what a tenant could lease, each id once and the most wanted
// first. Booted tells whether one with that id is free.
func (p *Pool) Devices(tenantName string) []Device {
	type offer struct {
		device *Device
		host   *hostEntry
		// order is whether it is taken, its rank, and its place on its host.
		order [3]int
	}
	compare := func(a, b offer) int {
		return cmp.Or(slices.Compare(a.order[:], b.order[:]), strings.Compare(a.device.ID, b.device.ID), strings.Compare(a.host.Name, b.host.Name))
	}
	tenant, best := p.peekTenant(tenantName), map[string]offer{}
	for _, host := range p.hostNames {
		if !tenant.mayUse(host.Host) {
			continue
		}
		present, alone := host.neighbours(tenantName)
		free := host.free // a subsequence of ranked
		for place, d := range host.ranked {
			taken := len(free) == 0 || free[0] != d
			if !taken {
				free = free[1:]
			}
			taken = taken || alone || (present && d.Kind == KindSimulator)
			candidate := offer{d, host, [...]int{oneIf(taken), host.rank(d), place}}
			if known, ok := best[d.ID]; !ok || compare(candidate, known) < 0 {
				best[d.ID] = candidate
			}
		}
	}
	devices := make([]Device, 0, len(best))
	for _, o := range slices.SortedFunc(maps.Values(best), compare) {
		device := *o.device
		device.Booted, device.Problem = o.order[0] == 0, ""
		devices = append(devices, device)
	}
	return devices
}

// maxOffersNamed keeps an error readable in a pool of many sorts of device.
const maxOffersNamed = 12

func (p *Pool) describeOffers(tenant *tenantEntry) []string {
	byPlatform := map[string][]string{}
	for _, d := range p.Devices(tenant.Name) {
		sort := fmt.Sprintf("%s %s %s (%s)", d.Platform, d.Kind, d.Name, d.describeOS())
		if !slices.Contains(byPlatform[d.Platform], sort) {
			byPlatform[d.Platform] = append(byPlatform[d.Platform], sort)
		}
	}
	var offers []string
	for _, platform := range slices.Sorted(maps.Keys(byPlatform)) {
		sorts, most := byPlatform[platform], maxOffersNamed/len(byPlatform)
		if len(sorts) > most {
			sorts = append(sorts[:most], fmt.Sprintf("%d more for %s", len(sorts)-most, platform))
		}
		offers = append(offers, sorts...)
	}
	return offers
}

func (d *Device) describeOS() string {
	if d.APILevel > 0 {
		return strings.TrimSpace(fmt.Sprintf("API %d %s", d.APILevel, d.ImageTag))
	}
	return "OS " + cmp.Or(d.OSVersion, "unknown")
}
