package protocol

// Version numbers the conversation between a relay and a host agent.
const Version = 1

// Limits on what a host may report, far above what a Mac really has.
const (
	MaxControlMessage = 1 << 20
	MaxHostDevices    = 2000
	MaxHostLeases     = 256
	MaxHostLabels     = 64
)

// JoinRequest asks for a host's credential. The join token is the Bearer.
type JoinRequest struct {
	Name string `json:"name"`
}

// JoinReply enrols a host. Name differs from the one asked for if that was taken.
type JoinReply struct {
	HostID     string `json:"hostId"`
	Name       string `json:"name"`
	Credential string `json:"credential"`
}

// HostMessage is a host's state, sent on the control stream.
type HostMessage struct {
	// Inventory is in the first message, and in later ones only if it changed.
	Inventory *Inventory `json:"inventory,omitzero"`
	// Leases is always complete: a lease that is missing is not on the host.
	Leases []LeaseReport `json:"leases"`
}

// Inventory is what a host is and what it offers.
type Inventory struct {
	OS                 string            `json:"os"`
	Arch               string            `json:"arch"`
	Version            string            `json:"version"`
	AgentDeviceVersion string            `json:"agentDeviceVersion,omitzero"`
	Labels             map[string]string `json:"labels,omitzero"`
	MixedTenants       bool              `json:"mixedTenants,omitzero"`
	// Capacity is the most simulators and emulators leased at once; 0 is no limit.
	Capacity int `json:"capacity,omitzero"`
	// Stopping is set while the host agent drains before it exits.
	Stopping bool `json:"stopping,omitzero"`
	// Problem says why the host cannot take leases, and how to fix that.
	Problem string   `json:"problem,omitzero"`
	Devices []Device `json:"devices"`
}

// Platforms and kinds of device, as agent-device spells them.
const (
	PlatformIOS     = "ios"
	PlatformAndroid = "android"

	KindSimulator = "simulator"
	KindEmulator  = "emulator"
	KindPhysical  = "device"
)

// Device is one thing that a host offers. Its fields are those of
// leasing.Device, so that one converts to the other.
type Device struct {
	// ID is a serial or UDID, or for an OnDemand device a name for its sort.
	ID        string `json:"id"`
	Name      string `json:"name"`
	Platform  string `json:"platform"`
	Target    string `json:"target"`
	Kind      string `json:"kind"`
	Model     string `json:"model,omitzero"`
	OSVersion string `json:"osVersion,omitzero"`
	APILevel  int    `json:"apiLevel,omitzero"`
	ImageTag  string `json:"imageTag,omitzero"`
	// Booted on an OnDemand device means that a wiped one is running and free.
	Booted bool `json:"booted,omitzero"`
	// OnDemand marks a sort of device that the host creates, one for each lease.
	OnDemand bool `json:"onDemand,omitzero"`
	// Problem keeps the device out of the pool, and says why.
	Problem string `json:"problem,omitzero"`
}

// LeasePhase is how far a host has got with a lease.
type LeasePhase string

// The phases, in order.
const (
	PhaseStarting LeasePhase = "starting"
	PhaseReady    LeasePhase = "ready"
	// PhaseCleaning with a Failure is a lease that the host could not start or keep.
	PhaseCleaning LeasePhase = "cleaning"
	// PhaseDone is reported until the relay stops assigning the lease. If the
	// cleaning failed, the same message or an earlier one gave the device a Problem.
	PhaseDone LeasePhase = "done"
)

// LeaseReport is a host's account of one lease.
type LeaseReport struct {
	Handle string     `json:"handle"`
	Phase  LeasePhase `json:"phase"`
	// DeviceID is the serial or UDID that the daemon drives, once it is known.
	DeviceID string `json:"deviceId,omitzero"`
	// Failure says why the host gave the lease up. Its holder is told.
	Failure string `json:"failure,omitzero"`
	// CleaningFailure says why the device could not be cleaned. Admins are told.
	CleaningFailure string `json:"cleaningFailure,omitzero"`
}

// RelayMessage is sent on the control stream. Exactly one field is set.
type RelayMessage struct {
	// Assigned answers the host's first message, and follows every change.
	Assigned *Assignments `json:"assigned,omitzero"`
	// Credential replaces the host's own before that expires.
	Credential string   `json:"credential,omitzero"`
	Goodbye    *Goodbye `json:"goodbye,omitzero"`
}

// Assignments lists every lease that a host should have. The host cleans and
// then forgets any other.
type Assignments struct {
	Leases []Assignment `json:"leases"`
	// Draining says that no new lease will come, so no device need be kept warm.
	Draining bool `json:"draining,omitzero"`
}

// Wish is what the relay wants of a lease.
type Wish string

// The wishes, in order.
const (
	// WishStart starts a lease that the host does not know.
	WishStart Wish = "start"
	// WishKeep never starts one: a host that has lost the lease reports it done,
	// with a Failure, so that no job carries on unawares on a blank device.
	WishKeep Wish = "keep"
	// WishClean ends a lease. One that the host does not know is done already.
	WishClean Wish = "clean"
)

// Assignment is one lease as its host sees it. The handle is the lease's public
// name; its id and its tenant stay on the relay.
type Assignment struct {
	Handle string `json:"handle"`
	Wish   Wish   `json:"wish"`
	// OfferID is the ID of a Device in the host's inventory.
	OfferID string `json:"offerId"`
}

// GoodbyeReason says why the relay closes a tunnel.
type GoodbyeReason string

// The reasons.
const (
	// GoodbyeRestarting asks the host to dial again at once.
	GoodbyeRestarting GoodbyeReason = "restarting"
	// GoodbyeReplaced means that a newer connection holds the same credential.
	GoodbyeReplaced GoodbyeReason = "replaced"
	// GoodbyeRemoved means that the host must clean its leases and join anew.
	GoodbyeRemoved GoodbyeReason = "removed"
	// GoodbyeRefused means that the relay could not accept a message.
	GoodbyeRefused GoodbyeReason = "refused"
)

// Goodbye is the last message on a tunnel that the relay closes.
type Goodbye struct {
	Reason  GoodbyeReason `json:"reason"`
	Message string        `json:"message"`
}

// Reasons with which a relay refuses a host's dial.
const (
	ReasonHostRemoved     = "HOST_REMOVED"
	ReasonHostDuplicate   = "HOST_DUPLICATE"
	ReasonVersionMismatch = "PROTOCOL_MISMATCH"
)
