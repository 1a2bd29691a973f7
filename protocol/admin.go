package protocol

import "time"

// RouteAdmin is the prefix of the admin API, which relay/admin/openapi.yaml describes.
const RouteAdmin = "/api/v1"

// MaxPageSize is the most items that one page of a listing holds.
const MaxPageSize = 1000

// Page is one part of a listing.
type Page[T any] struct {
	Items []T `json:"items"`
	// Total counts the matches on all pages. History leaves it out.
	Total int `json:"total,omitzero"`
	// Next is the cursor of the following page, if there is one.
	Next string `json:"next,omitzero"`
}

// Identity is what the relay knows of the token that asks.
type Identity struct {
	Role   string `json:"role"`
	Tenant string `json:"tenant,omitzero"`
	// Platforms are those that the tenant could lease.
	Platforms []string `json:"platforms,omitzero"`
}

// SignIn trades a token for the dashboard's cookie.
type SignIn struct {
	Token string `json:"token"`
}

// PoolStatus is the pool at a glance.
type PoolStatus struct {
	Now      time.Time `json:"now"`
	Version  string    `json:"version"`
	URL      string    `json:"url"`
	Replicas int       `json:"replicas"`
	// StoreUp is false while the database does not answer this replica.
	StoreUp bool `json:"storeUp"`
	// Hosts and Leases are counts by state.
	Hosts         map[string]int `json:"hosts"`
	Leases        map[string]int `json:"leases"`
	Devices       DeviceCounts   `json:"devices"`
	Waiting       int            `json:"waiting"`
	LongestWaitMs int64          `json:"longestWaitMs"`
	// Troubled counts the hosts that have a reason. Attention holds the worst few.
	Troubled  int        `json:"troubled"`
	Attention []HostInfo `json:"attention"`
}

// DeviceCounts counts devices that could be leased at once. A host that creates
// devices counts as many as it has room for.
type DeviceCounts struct {
	Free        int `json:"free"`
	Leased      int `json:"leased"`
	Unavailable int `json:"unavailable"`
}

// Total is all of them.
func (c DeviceCounts) Total() int { return c.Free + c.Leased + c.Unavailable }

// HostInfo is a host as admins see it.
type HostInfo struct {
	ID    string `json:"id"`
	Name  string `json:"name"`
	State string `json:"state"`
	// Reason explains the state, or on a ready host names a lesser problem.
	Reason string `json:"reason,omitzero"`
	// Since is when the host connected or went offline.
	Since              time.Time         `json:"since"`
	Drained            bool              `json:"drained"`
	ReservedFor        string            `json:"reservedFor,omitzero"`
	Devices            DeviceCounts      `json:"devices"`
	RTTMs              float64           `json:"rttMs,omitzero"`
	OS                 string            `json:"os"`
	Arch               string            `json:"arch"`
	Version            string            `json:"version"`
	AgentDeviceVersion string            `json:"agentDeviceVersion"`
	Labels             map[string]string `json:"labels"`
	MixedTenants       bool              `json:"mixedTenants"`
	Replica            string            `json:"replica,omitzero"`
}

// HostChange sets the fields that it has. An empty ReservedFor opens the host to all.
type HostChange struct {
	Drained     *bool   `json:"drained,omitzero"`
	ReservedFor *string `json:"reservedFor,omitzero"`
}

// The states of a [DeviceInfo].
const (
	DeviceFree        = "free"
	DeviceLeased      = "leased"
	DeviceUnavailable = "unavailable"
	DeviceOnDemand    = "on-demand"
)

// DeviceInfo is one device, or one sort of device that hosts create on demand.
type DeviceInfo struct {
	ID        string `json:"id"`
	Name      string `json:"name"`
	Platform  string `json:"platform"`
	Kind      string `json:"kind"`
	OSVersion string `json:"osVersion,omitzero"`
	APILevel  int    `json:"apiLevel,omitzero"`
	State     string `json:"state"`
	Reason    string `json:"reason,omitzero"`
	// Host is empty for a sort that several hosts offer. Hosts counts them.
	Host   string `json:"host,omitzero"`
	Hosts  int    `json:"hosts"`
	Lease  string `json:"lease,omitzero"`
	Tenant string `json:"tenant,omitzero"`
}

// LeaseInfo is a lease that occupies a device.
type LeaseInfo struct {
	// ID is the lease's handle. Its holder's lease id is a secret, and is never listed.
	ID          string    `json:"id"`
	State       string    `json:"state"`
	Tenant      string    `json:"tenant"`
	Run         string    `json:"run"`
	Token       string    `json:"token"`
	Host        string    `json:"host"`
	Device      string    `json:"device"`
	DeviceName  string    `json:"deviceName"`
	Platform    string    `json:"platform"`
	QueuedAt    time.Time `json:"queuedAt"`
	GrantedAt   time.Time `json:"grantedAt,omitzero"`
	ExpiresAt   time.Time `json:"expiresAt,omitzero"`
	AgeMs       int64     `json:"ageMs"`
	TimeLeftMs  int64     `json:"timeLeftMs,omitzero"`
	LastCommand string    `json:"lastCommand,omitzero"`
	TakenOver   bool      `json:"takenOver,omitzero"`
	// Reason says what a reserving lease waits for, or why a cleaning one ended.
	Reason string `json:"reason,omitzero"`
}

// Released answers the release of a lease.
type Released struct {
	ID string `json:"id"`
	// Released is false if the lease had ended already.
	Released bool `json:"released"`
}

// Waiter is a request in the queue.
type Waiter struct {
	ID       string    `json:"id"`
	Tenant   string    `json:"tenant"`
	Run      string    `json:"run"`
	Wants    string    `json:"wants"`
	Why      string    `json:"why"`
	QueuedAt time.Time `json:"queuedAt"`
	WaitedMs int64     `json:"waitedMs"`
}

// TenantInfo is a tenant's settings and present use. A zero limit is no limit.
type TenantInfo struct {
	Name           string            `json:"name"`
	Leases         int               `json:"leases"`
	Waiting        int               `json:"waiting"`
	MaxLeases      int               `json:"maxLeases"`
	Weight         int               `json:"weight"`
	Hosts          map[string]string `json:"hosts"`
	LongestLeaseMs int64             `json:"longestLeaseMs"`
}

// TenantChange sets the fields that it has.
type TenantChange struct {
	MaxLeases      *int               `json:"maxLeases,omitzero"`
	Weight         *int               `json:"weight,omitzero"`
	Hosts          *map[string]string `json:"hosts,omitzero"`
	LongestLeaseMs *int64             `json:"longestLeaseMs,omitzero"`
}

// TokenRequest asks for a token. It has exactly one of Tenant, AnyTenant and Role.
type TokenRequest struct {
	Tenant    string `json:"tenant,omitzero"`
	AnyTenant bool   `json:"anyTenant,omitzero"`
	Role      string `json:"role,omitzero"`
	// TTLMs is zero for the role's default.
	TTLMs int64  `json:"ttlMs,omitzero"`
	Note  string `json:"note,omitzero"`
}

// The states of a [TokenInfo].
const (
	TokenActive  = "active"
	TokenExpired = "expired"
	TokenRevoked = "revoked"
)

// TokenInfo describes a token.
type TokenInfo struct {
	ID        string `json:"id"`
	State     string `json:"state"`
	Role      string `json:"role"`
	Tenant    string `json:"tenant,omitzero"`
	AnyTenant bool   `json:"anyTenant,omitzero"`
	// Job marks a token that a workload got in exchange for its own identity.
	Job       bool      `json:"job,omitzero"`
	Note      string    `json:"note,omitzero"`
	CreatedBy string    `json:"createdBy"`
	CreatedAt time.Time `json:"createdAt"`
	ExpiresAt time.Time `json:"expiresAt"`
	// Token is the secret, given only by the answer that creates it.
	Token string `json:"token,omitzero"`
}

// EventInfo is one line of history.
type EventInfo struct {
	ID       int64     `json:"id"`
	At       time.Time `json:"at"`
	Kind     string    `json:"kind"`
	Actor    string    `json:"actor,omitzero"`
	Tenant   string    `json:"tenant,omitzero"`
	Run      string    `json:"run,omitzero"`
	Host     string    `json:"host,omitzero"`
	Device   string    `json:"device,omitzero"`
	Lease    string    `json:"lease,omitzero"`
	Reason   string    `json:"reason,omitzero"`
	Detail   string    `json:"detail,omitzero"`
	WaitedMs int64     `json:"waitedMs,omitzero"`
	HeldMs   int64     `json:"heldMs,omitzero"`
}

// UsageRow is one tenant's use on one day, in UTC.
type UsageRow struct {
	Day           string  `json:"day"`
	Tenant        string  `json:"tenant"`
	Leases        int64   `json:"leases"`
	DeviceMinutes float64 `json:"deviceMinutes"`
	// WaitSeconds adds up the waits that ended that day, granted or not.
	WaitSeconds        float64 `json:"waitSeconds"`
	LongestWaitSeconds float64 `json:"longestWaitSeconds"`
	// Unserved counts requests that left the queue without a device.
	Unserved int64 `json:"unserved"`
}

// ActivityPoint is the whole pool's use in one minute, hour or day.
type ActivityPoint struct {
	Start time.Time `json:"start"`
	// DevicesInUse is a mean over the part of the period that has passed.
	DevicesInUse       float64 `json:"devicesInUse"`
	Leases             int64   `json:"leases"`
	MeanWaitSeconds    float64 `json:"meanWaitSeconds"`
	LongestWaitSeconds float64 `json:"longestWaitSeconds"`
}
