package leasing

import "time"

// Records is a set of stored records: all of them, or those that changed.
type Records struct {
	Hosts   []*Host
	Tenants []*Tenant
	Leases  []*Lease
}

// How long an ended lease is remembered, so that its holder hears why it ended.
const (
	rememberEnded = time.Hour
	// rememberUntold is longer: a holder who hears only that the lease is unknown
	// would carry on unawares on a blank device.
	rememberUntold = 7 * 24 * time.Hour
)

// ForgetAt is when an ended lease may be dropped.
func (l *Lease) ForgetAt() time.Time {
	if l.OwesNotice() {
		return l.EndedAt.Add(rememberUntold)
	}
	return l.EndedAt.Add(rememberEnded)
}
