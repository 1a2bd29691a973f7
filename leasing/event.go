package leasing

import "time"

// EventKind is what an [Event] records.
type EventKind string

// The kinds of event.
const (
	EventLeaseGranted EventKind = "lease.granted"
	EventLeaseEnded   EventKind = "lease.ended"
	EventRefused      EventKind = "request.refused"

	EventHostJoined    EventKind = "host.joined"
	EventHostOnline    EventKind = "host.online"
	EventHostOffline   EventKind = "host.offline"
	EventHostChanged   EventKind = "host.changed"
	EventHostBenched   EventKind = "host.benched"
	EventHostDrained   EventKind = "host.drained"
	EventHostUndrained EventKind = "host.undrained"
	EventHostReserved  EventKind = "host.reserved"
	EventHostRemoved   EventKind = "host.removed"

	EventTenantSet    EventKind = "tenant.set"
	EventTokenCreated EventKind = "token.created"
	EventTokenRevoked EventKind = "token.revoked"
	EventKeyRotated   EventKind = "key.rotated"
)

// ActorRelay is the Actor of what the relay does by itself.
const ActorRelay = "relay"

// Event is one line of the pool's history. It holds no token, no lease id and
// nothing that a caller typed into a device.
type Event struct {
	// ID is given by the store, in the order of commits.
	ID   int64
	At   time.Time
	Kind EventKind
	// Actor is who did it: ActorRelay, or a role and a token's id or a host's name.
	Actor  string
	Tenant string
	Run    string
	// Host is the host's name, and Lease the lease's handle.
	Host   string
	Device string
	Lease  string
	// Reason is the Cause of an end or the reason of a refusal.
	Reason string
	Detail string
	// Waited is set on a grant, and on the end of a lease that was never granted.
	Waited time.Duration
	// Held is set on the end of a lease that was granted.
	Held time.Duration
}
