package leasing

// Platforms and kinds of device, as agent-device spells them.
const (
	PlatformIOS     = "ios"
	PlatformAndroid = "android"

	KindSimulator = "simulator"
	KindEmulator  = "emulator"
	KindPhysical  = "device"
)

// Device is one thing that a host offers.
type Device struct {
	// ID is a serial or UDID, or for an OnDemand device a name for its sort.
	// It is unique on its host only.
	ID   string `json:"id"`
	Name string `json:"name"`
	// Platform is empty for a device that its owner named and the host cannot find.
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

// Virtual reports whether d counts towards the limits on simulator leases.
func (d *Device) Virtual() bool { return d.Kind != KindPhysical }
