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

// rememberRemoved is how long other replicas have to read of a host's removal. The record
// is not needed to refuse the host's credential: that of an unknown host is refused too.
const rememberRemoved = time.Hour

// ForgetAt is when a removed host may be dropped.
func (h *Host) ForgetAt() time.Time { return h.RemovedAt.Add(rememberRemoved) }

// ForgetAt is when an ended lease may be dropped.
func (l *Lease) ForgetAt() time.Time {
	if l.OwesNotice() {
		return l.EndedAt.Add(rememberUntold)
	}
	return l.EndedAt.Add(rememberEnded)
}
