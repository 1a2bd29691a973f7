package leasing

import "time"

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
