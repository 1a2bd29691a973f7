package devices

import (
	"slices"
	"time"
)

// maxWarm is the default phone of each platform, and one that was asked for by name.
const maxWarm = 3

// Every method in this file needs m.mu held.

// room is how many more leases the host can take. Warm devices make way for them.
func (m *Manager) room() int {
	room := m.config.Capacity
	for _, s := range m.slots {
		if s.created() && (s.Handle != "" || s.failure != "") {
			room--
		}
	}
	return room
}

func (m *Manager) warmSlot(offerID string) *slot {
	return m.find(func(s *slot) bool { return s.warm() && s.Offer.ID == offerID })
}

// defaultOf is the id of what a request gets that names only the platform.
func (m *Manager) defaultOf(platform string) string {
	i := slices.IndexFunc(m.sorts, func(s sort) bool { return s.offer.Platform == platform })
	return m.sorts[i].offer.ID
}

func (m *Manager) demandDefaults(now time.Time) {
	for _, s := range m.sorts {
		m.demand[m.defaultOf(s.offer.Platform)] = now
	}
}

// noteDemand records a lease. The relay prefers running devices, so a warm one
// that went while the default was cold may not have been asked for. Counting it
// would keep an old phone warm, and in use, for ever.
func (m *Manager) noteDemand(leased sort, wasBooted bool, now time.Time) {
	standard := m.defaultOf(leased.offer.Platform)
	m.demand[standard] = now
	if spare := m.warmSlot(standard); leased.phone && (!wasBooted || (spare != nil && spare.boot.succeeded())) {
		m.demand[leased.offer.ID] = now.Add(time.Nanosecond)
	}
}

// keepWarm starts a device of each sort that was wanted lately, as far as there is
// room, and gives up the other warm ones. It returns when to look again.
func (m *Manager) keepWarm(now time.Time) (next time.Time) {
	next = now.Add(m.config.IdleTimeout)
	var wanted []sort
	for _, s := range m.sorts {
		if until := m.demand[s.offer.ID].Add(m.config.IdleTimeout); until.After(now) && !m.draining {
			wanted, next = append(wanted, s), earlier(next, until)
		}
	}
	slices.SortStableFunc(wanted, func(a, b sort) int { return m.demand[b.offer.ID].Compare(m.demand[a.offer.ID]) })
	room := max(0, min(m.room(), maxWarm))
	// Those that run already keep their places unless there is too little room even
	// for them: swapping one for another at each lease would boot twice as many.
	for _, s := range m.slots {
		if s.warm() && !slices.ContainsFunc(wanted, func(w sort) bool { return w.offer.ID == s.Offer.ID }) {
			m.giveUp(s)
		}
	}
	var cold []sort
	for _, w := range wanted {
		switch s := m.warmSlot(w.offer.ID); {
		case s == nil:
			cold = append(cold, w)
		case room > 0:
			room--
		default:
			m.giveUp(s)
		}
	}
	if m.warmBackoff.until.After(now) {
		return earlier(next, m.warmBackoff.until)
	}
	for _, w := range cold {
		if room > 0 && m.find(func(s *slot) bool { return s.Released && s.Offer.ID == w.offer.ID }) == nil {
			m.create(w, "")
			room--
		}
	}
	return next
}

func (m *Manager) giveUp(s *slot) {
	s.Released = true
	signal(m.changed)
}
