package leasing

import (
	"fmt"
	"maps"
	"time"
)

// Tenant holds an admin's settings for one tenant. Zero values mean no limit.
type Tenant struct {
	Name      string `json:"name"`
	MaxLeases int    `json:"maxLeases,omitzero"`
	// Weight is the tenant's share while others wait too. Zero counts as one.
	Weight int `json:"weight,omitzero"`
	// HostLabels must all be on a host for it to serve the tenant.
	HostLabels   map[string]string `json:"hostLabels,omitzero"`
	LongestLease time.Duration     `json:"longestLease,omitzero"`
}

// tenantEntry is a tenant with what the scheduler needs to know of it.
type tenantEntry struct {
	*Tenant
	// configured tells stored settings from those of a tenant that only has leases.
	configured bool
	live       map[string]*Lease
	// records counts its leases in any state; held, those that count against its quota.
	records, held, waiting int
	// unserved counts its remembered leases that never left the queue.
	unserved int
	lines    map[lineKey]*line
	// claims are its waiters that have claimed a host, by handle.
	claims        map[string]*Lease
	lastBuildHost string
	lastBuildSeq  int64
	// surveyedAt is the stamp at which its lines were last looked at.
	surveyedAt int64
}

func newTenantEntry(name string) *tenantEntry {
	return &tenantEntry{
		Tenant: &Tenant{Name: name},
		live:   map[string]*Lease{}, lines: map[lineKey]*line{}, claims: map[string]*Lease{},
	}
}

func (p *Pool) tenantEntry(name string) *tenantEntry {
	if p.tenants[name] == nil {
		p.tenants[name] = newTenantEntry(name)
	}
	return p.tenants[name]
}

// peekTenant is tenantEntry for methods that must not change the pool.
func (p *Pool) peekTenant(name string) *tenantEntry {
	if entry := p.tenants[name]; entry != nil {
		return entry
	}
	return newTenantEntry(name)
}

func (p *Pool) indexTenant(tenant *Tenant) {
	entry := p.tenantEntry(tenant.Name)
	entry.Tenant, entry.configured, entry.surveyedAt = tenant, true, 0
	for _, line := range entry.lines {
		line.blockedAt = [2]int64{}
	}
	p.stamp++
}

func (t *tenantEntry) weight() int { return max(t.Weight, 1) }

func (t *tenantEntry) atQuota() bool { return t.MaxLeases > 0 && t.held >= t.MaxLeases }

// SetTenant changes a tenant's settings. Leases that it holds are not taken back.
func (p *Pool) SetTenant(now time.Time, name string, change func(*Tenant), actor string) Tenant {
	tenant := *p.peekTenant(name).Tenant
	tenant.HostLabels = maps.Clone(tenant.HostLabels)
	change(&tenant)
	tenant.Name = name
	p.changedTenants[name] = &tenant
	p.indexTenant(&tenant)
	p.events = append(p.events, Event{
		At: now, Kind: EventTenantSet, Actor: actor, Tenant: name,
		Detail: fmt.Sprintf("max leases %d, weight %d, hosts %q, longest lease %s",
			tenant.MaxLeases, max(tenant.Weight, 1), JoinLabels(tenant.HostLabels), tenant.LongestLease),
	})
	p.dismissUnservable(now)
	return tenant
}
