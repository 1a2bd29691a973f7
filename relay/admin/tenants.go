package admin

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/store"
)

// Bounds on a tenant's settings, which keep the scheduler's sums from overflowing.
const (
	maxTenantLeases = 1_000_000
	maxTenantWeight = 1000
	maxLongestLease = 365 * store.Day
)

func tenantInfo(t leasing.Tenant) *protocol.TenantInfo {
	return &protocol.TenantInfo{
		Name: t.Name, MaxLeases: t.MaxLeases, Weight: max(t.Weight, 1),
		Hosts: t.HostLabels, LongestLeaseMs: t.LongestLease.Milliseconds(),
	}
}

// tenants returns those that have settings or leases, and the ones named.
func (s *Service) tenants(names ...string) map[string]*protocol.TenantInfo {
	tenants := map[string]*protocol.TenantInfo{}
	for _, tenant := range s.broker.Tenants() {
		tenants[tenant.Name] = tenantInfo(tenant)
	}
	named := func(name string) *protocol.TenantInfo {
		if tenants[name] == nil {
			tenants[name] = tenantInfo(leasing.Tenant{Name: name})
		}
		return tenants[name]
	}
	for _, name := range names {
		named(name)
	}
	for _, lease := range s.broker.Leases() {
		if lease.State == leasing.Waiting {
			named(lease.Tenant).Waiting++
		} else if lease.Live() {
			named(lease.Tenant).Leases++
		}
	}
	return tenants
}

func (s *Service) listTenants(c *call) error {
	l, err := c.listing()
	if err != nil {
		return err
	}
	tokens, err := s.tokens(c).List(c.ctx)
	if err != nil {
		return err
	}
	var names []string
	for _, token := range tokens {
		if token.Tenant != "" && token.State == protocol.TokenActive {
			names = append(names, token.Tenant)
		}
	}
	var tenants []protocol.TenantInfo
	for _, tenant := range s.tenants(names...) {
		if l.matches("", tenant.Name, leasing.JoinLabels(tenant.Hosts)) {
			tenants = append(tenants, *tenant)
		}
	}
	return c.reply(pageOf(l, slices.Values(tenants), func(t protocol.TenantInfo) string { return sortKey(t.Name) }))
}

func (s *Service) changeTenant(c *call) error {
	name := c.r.PathValue("name")
	var change protocol.TenantChange
	if err := c.decode(&change); err != nil {
		return err
	}
	if err := auth.CheckTenant(name); err != nil {
		return err
	}
	if err := checkTenantChange(change); err != nil {
		return err
	}
	_, err := s.broker.SetTenant(c.ctx, name, func(t *leasing.Tenant) {
		if change.MaxLeases != nil {
			t.MaxLeases = *change.MaxLeases
		}
		if change.Weight != nil {
			t.Weight = *change.Weight
		}
		if change.Hosts != nil {
			t.HostLabels = *change.Hosts
		}
		if change.LongestLeaseMs != nil {
			t.LongestLease = time.Duration(*change.LongestLeaseMs) * time.Millisecond
		}
	}, c.principal.Actor())
	if err != nil {
		return err
	}
	return c.reply(s.tenants(name)[name])
}

func checkTenantChange(change protocol.TenantChange) error {
	if n := change.MaxLeases; n != nil && (*n < 0 || *n > maxTenantLeases) {
		return invalid(fmt.Sprintf("the most leases must be from 0 to %d", maxTenantLeases), "Use 0 for no limit.")
	}
	if n := change.Weight; n != nil && (*n < 1 || *n > maxTenantWeight) {
		return invalid(fmt.Sprintf("the weight must be from 1 to %d", maxTenantWeight), "Use 1 for an equal share.")
	}
	if ms := change.LongestLeaseMs; ms != nil && *ms != 0 && (*ms < time.Second.Milliseconds() || *ms > maxLongestLease.Milliseconds()) {
		return invalid("the longest lease must be from a second to a year", "Use 0 for no limit.")
	}
	if change.Hosts == nil {
		return nil
	}
	if len(*change.Hosts) > protocol.MaxHostLabels {
		return invalid(fmt.Sprintf("no host has more than %d labels", protocol.MaxHostLabels), "Name fewer labels.")
	}
	for key, value := range *change.Hosts {
		if key == "" || strings.ContainsAny(key, "=,") || strings.Contains(value, ",") {
			return invalid(fmt.Sprintf("%.64q cannot be a host's label", key+"="+value), "Use KEY=VALUE, without commas.")
		}
	}
	return nil
}
