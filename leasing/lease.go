package leasing

import "time"

// State is where a lease stands. It only moves forwards.
type State string

// The states, in order. A lease that never had a host goes from Waiting to Ended.
const (
	Waiting   State = "waiting"
	Reserving State = "reserving"
	Active    State = "active"
	Cleaning  State = "cleaning"
	Ended     State = "ended"
)

// Cause says why a lease ended.
type Cause string

// Causes that the holder brought about.
const (
	CauseReleased  Cause = "released"
	CauseClosed    Cause = "closed"
	CauseAbandoned Cause = "abandoned"
	CauseTimedOut  Cause = "timed-out"
)

// Causes after which the same lease id goes on under a new handle.
const (
	CauseMoved   Cause = "moved"
	CauseRetried Cause = "retried"
)

// Causes against the holder's will.
const (
	CauseExpired    Cause = "expired"
	CauseTooLong    Cause = "too-long"
	CauseAdmin      Cause = "admin"
	CauseRevoked    Cause = "token-revoked"
	CauseHostLost   Cause = "host-lost"
	CauseHostFailed Cause = "host-failed"
	CauseUnservable Cause = "unservable"
)

// Unwilling reports whether the holder must be told of an end with this cause.
func (c Cause) Unwilling() bool {
	switch c {
	case CauseExpired, CauseTooLong, CauseAdmin, CauseRevoked, CauseHostLost, CauseHostFailed, CauseUnservable:
		return true
	default:
		return false
	}
}

// Holder says whose a lease is.
type Holder struct {
	Tenant string `json:"tenant"`
	Run    string `json:"run"`
	// TokenID names the token that asked. Revoking it ends the lease.
	TokenID string `json:"tokenId"`
	// Client, Provider and Backend are the caller's own labels, kept to be repeated.
	Client   string `json:"client,omitzero"`
	Provider string `json:"provider,omitzero"`
	Backend  string `json:"backend,omitzero"`
}

// Request asks for a lease.
type Request struct {
	Holder
	Selector Selector
	// ProposedID is taken unless it was used before. If it is the id of the
	// holder's own live lease, that lease is the answer.
	ProposedID string
	// RepeatKey, if set, makes a repeat within the tenant return the same live lease.
	RepeatKey string
	// TTL is zero for the default.
	TTL         time.Duration
	Implicit    bool
	EndsOnClose bool
}

// Lease is one claim on one device. A lease that moves or is tried again on
// another host is a new record with a new Handle and the same ID.
//
// Records are shared between goroutines and never changed once they are stored.
type Lease struct {
	// Handle is public: it names the record in logs, listings and on its host.
	Handle string `json:"handle"`
	// ID is the holder's secret.
	ID string `json:"id"`
	// Seq orders records by their creation.
	Seq         int64 `json:"seq"`
	Holder      `json:"holder"`
	Selector    Selector `json:"selector"`
	RepeatKey   string   `json:"repeatKey,omitzero"`
	Implicit    bool     `json:"implicit,omitzero"`
	EndsOnClose bool     `json:"endsOnClose,omitzero"`
	// Exclusive keeps other tenants off the lease's host, for its Metro bridge.
	Exclusive bool `json:"exclusive,omitzero"`

	State State `json:"state"`
	// Replica holds the connection of the caller who waits for the grant. It is
	// cleared before any caller is given the lease.
	Replica string `json:"replica,omitzero"`
	// Repeated is set once a second request has asked for the lease.
	Repeated bool `json:"repeated,omitzero"`
	// FailedHosts could not start this lease, and are tried last.
	FailedHosts []string `json:"failedHosts,omitzero"`
	// ClaimedHost takes no other tenant's leases until this one stops waiting.
	ClaimedHost string `json:"claimedHost,omitzero"`

	HostID string `json:"hostId,omitzero"`
	// Offer is the device as its host offered it.
	Offer Device `json:"offer,omitzero"`
	// DeviceID is the serial or UDID that the lease drives. For an OnDemand offer
	// it is known once the lease is active.
	DeviceID string `json:"deviceId,omitzero"`
	// Used is set before the first device command. A used lease never moves.
	Used bool `json:"used,omitzero"`
	// Installed marks a lease whose host has a build of its tenant's.
	Installed bool   `json:"installed,omitzero"`
	Holds     []Hold `json:"holds,omitzero"`

	TTL         time.Duration `json:"ttl"`
	QueuedAt    time.Time     `json:"queuedAt"`
	ReservedAt  time.Time     `json:"reservedAt,omitzero"`
	GrantedAt   time.Time     `json:"grantedAt,omitzero"`
	RenewedAt   time.Time     `json:"renewedAt,omitzero"`
	LastCommand string        `json:"lastCommand,omitzero"`

	// EndedAt is when the holder lost the lease; cleaning may follow.
	EndedAt time.Time `json:"endedAt,omitzero"`
	Cause   Cause     `json:"cause,omitzero"`
	// Detail words the cause for the holder. While a lease is being tried again, it
	// says why the last try failed.
	Detail string `json:"detail,omitzero"`
	// Told is set once the holder has heard of an unwilling end.
	Told bool `json:"told,omitzero"`
}

// Hold is a person's takeover of a lease's device.
type Hold struct {
	ID        string    `json:"id"`
	Reason    string    `json:"reason,omitzero"`
	CreatedAt time.Time `json:"createdAt"`
	UpdatedAt time.Time `json:"updatedAt"`
	ExpiresAt time.Time `json:"expiresAt"`
}

// Live reports whether the holder has the lease or may still get it.
func (l *Lease) Live() bool { return l.State == Waiting || l.State == Reserving || l.State == Active }

// OnHost reports whether the lease occupies a device.
func (l *Lease) OnHost() bool {
	return l.State == Reserving || l.State == Active || l.State == Cleaning
}

// ExpiresAt is when an active lease ends unless it is renewed. A takeover puts that off.
func (l *Lease) ExpiresAt() time.Time {
	from := l.RenewedAt
	for _, hold := range l.Holds {
		if hold.ExpiresAt.After(from) {
			from = hold.ExpiresAt
		}
	}
	return from.Add(l.TTL)
}

// ActiveHolds returns the takeovers in force.
func (l *Lease) ActiveHolds(now time.Time) []Hold {
	var active []Hold
	for _, hold := range l.Holds {
		if hold.ExpiresAt.After(now) {
			active = append(active, hold)
		}
	}
	return active
}

// DeviceKey names the lease's device as agent-device does.
func (l *Lease) DeviceKey() string { return l.Offer.Platform + ":" + l.Offer.Target + ":" + l.DeviceID }

// OwesNotice reports whether the holder has yet to hear that it lost a device it had used.
func (l *Lease) OwesNotice() bool { return !l.Live() && l.Used && l.Cause.Unwilling() && !l.Told }

// wantsHostAlone reports whether other tenants' apps on the same host could reach
// into the lease, or its app into theirs.
func (l *Lease) wantsHostAlone() bool { return l.Exclusive || l.Offer.Kind == KindSimulator }
