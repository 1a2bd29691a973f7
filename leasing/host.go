package leasing

import "time"

// HostState sums up whether a host takes leases.
type HostState string

// The states of a host.
const (
	HostReady     HostState = "ready"
	HostDraining  HostState = "draining"
	HostUnhealthy HostState = "unhealthy"
	HostOffline   HostState = "offline"
)

// Inventory is what a host says of itself.
type Inventory struct {
	OS                 string            `json:"os"`
	Arch               string            `json:"arch"`
	Version            string            `json:"version"`
	AgentDeviceVersion string            `json:"agentDeviceVersion,omitzero"`
	Labels             map[string]string `json:"labels,omitzero"`
	MixedTenants       bool              `json:"mixedTenants,omitzero"`
	// Capacity is the most simulators and emulators leased at once; 0 is no limit.
	Capacity int      `json:"capacity,omitzero"`
	Stopping bool     `json:"stopping,omitzero"`
	Problem  string   `json:"problem,omitzero"`
	Devices  []Device `json:"devices"`
}

// Host is an enrolled machine. Like a [Lease], a stored record is never changed.
type Host struct {
	ID        string    `json:"id"`
	Name      string    `json:"name"`
	JoinedAt  time.Time `json:"joinedAt"`
	Inventory `json:"inventory"`

	Drained bool `json:"drained,omitzero"`
	// ReservedFor is the only tenant that the host serves, if set.
	ReservedFor string    `json:"reservedFor,omitzero"`
	RemovedAt   time.Time `json:"removedAt,omitzero"`

	// Replica holds the host's tunnel. It is empty while the host is offline.
	Replica string `json:"replica,omitzero"`
	// Epoch counts connections, so that news of an older one changes nothing.
	Epoch int64 `json:"epoch"`
	// Since is when the host connected or went offline.
	Since         time.Time `json:"since"`
	OfflineReason string    `json:"offlineReason,omitzero"`
	// RTT is the tunnel's round-trip time when it last changed much.
	RTT time.Duration `json:"rtt,omitzero"`

	// Instance is the run of the host agent that connected last; Displaced are the
	// runs that it and its forerunners took the tunnel from.
	Instance  string   `json:"instance,omitzero"`
	Displaced []string `json:"displaced,omitzero"`
	// DuplicateAt is when a second machine last dialled with the host's credential.
	DuplicateAt time.Time `json:"duplicateAt,omitzero"`

	// Strays counts the leases that the host still cleans and the relay has given up.
	Strays int `json:"strays,omitzero"`
	// Bench and DeviceBenches, by offer, record failures in a row.
	Bench         Bench            `json:"bench,omitzero"`
	DeviceBenches map[string]Bench `json:"deviceBenches,omitzero"`
}

// Bench keeps a host or device that fails again and again out of the pool for a while.
type Bench struct {
	Failures int    `json:"failures"`
	Reason   string `json:"reason"`
	// Until is zero when the host or device may be tried.
	Until time.Time `json:"until,omitzero"`
}

// Benched reports whether the host or device is out of the pool.
func (b Bench) Benched() bool { return !b.Until.IsZero() }

// Online reports whether the host has a tunnel.
func (h *Host) Online() bool { return h.Replica != "" }

// Removed reports whether an admin has taken the host out of the pool for good.
func (h *Host) Removed() bool { return !h.RemovedAt.IsZero() }

// Status returns the host's state and the reason for it.
func (h *Host) Status() (HostState, string) {
	switch {
	case !h.Online():
		return HostOffline, h.OfflineReason
	case h.Drained:
		return HostDraining, "an admin drained it"
	case h.Stopping:
		return HostDraining, "its host agent is stopping"
	case h.Problem != "":
		return HostUnhealthy, h.Problem
	case h.Bench.Benched():
		return HostUnhealthy, "benched after failures in a row: " + h.Bench.Reason
	case h.Strays > 0:
		return HostUnhealthy, "it is cleaning up after leases that ended while it was away"
	case !h.DuplicateAt.IsZero():
		return HostReady, "a second machine dials with this host's credential; give it a state directory of its own"
	}
	return HostReady, ""
}

// DeviceProblem says why one of the host's devices is out of the pool, if it is.
func (h *Host) DeviceProblem(d *Device) string {
	if bench := h.DeviceBenches[d.ID]; d.Problem == "" && bench.Benched() {
		return "benched after failures in a row: " + bench.Reason
	}
	return d.Problem
}
