package leasing

import (
	"slices"
	"time"
)

// maxHolds is far above the one takeover that a lease really has.
const maxHolds = 16

// PutHold starts or prolongs a takeover. One without a TTL, or with a longer one
// than a lease may have, gets the greatest: a hold must not outlast its holder.
func (p *Pool) PutHold(now time.Time, handle, id, reason string, ttl time.Duration) (Hold, error) {
	lease, err := p.active(handle)
	if err != nil {
		return Hold{}, err
	}
	if ttl <= 0 || ttl > p.limits.MaxTTL {
		ttl = p.limits.MaxTTL
	}
	hold := Hold{ID: id, Reason: reason, CreatedAt: now, UpdatedAt: now, ExpiresAt: now.Add(ttl)}
	holds, old, existed := withoutHold(lease.ActiveHolds(now), id)
	if existed {
		hold.CreatedAt = old.CreatedAt
	}
	if len(holds) >= maxHolds {
		return Hold{}, ErrTooManyHolds
	}
	p.changeLease(lease, func(l *Lease) { l.Holds, l.RenewedAt = append(holds, hold), now })
	return hold, nil
}

// RemoveHold ends a takeover, and reports whether it was in force.
func (p *Pool) RemoveHold(now time.Time, handle, id string) (Hold, bool, error) {
	lease, err := p.active(handle)
	if err != nil {
		return Hold{}, false, err
	}
	holds, old, existed := withoutHold(lease.ActiveHolds(now), id)
	p.changeLease(lease, func(l *Lease) { l.Holds, l.RenewedAt = holds, now })
	return old, existed, nil
}

func withoutHold(holds []Hold, id string) (rest []Hold, removed Hold, found bool) {
	at := slices.IndexFunc(holds, func(hold Hold) bool { return hold.ID == id })
	if at < 0 {
		return holds, Hold{}, false
	}
	removed = holds[at]
	return slices.Delete(holds, at, at+1), removed, true
}
