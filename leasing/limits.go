package leasing

import (
	"errors"
	"time"
)

// Limits are a pool's settings.
type Limits struct {
	DefaultTTL, MinTTL, MaxTTL time.Duration
	// MaxVirtual caps the pool's simulator and emulator leases; 0 is no limit.
	MaxVirtual int
	// HostGrace is how long a host may be away before its leases end.
	HostGrace time.Duration
	// StartTimeout is how long a host may take to boot a device and start its daemon.
	StartTimeout time.Duration
	// MaxWaiters and MaxTenantWaiters bound the queue, and one tenant's part of it.
	MaxWaiters, MaxTenantWaiters int
}

// DefaultLimits returns the settings of a pool that names none.
func DefaultLimits() Limits {
	return Limits{
		// The CLI sends no heartbeats between commands, and agents pause for minutes.
		DefaultTTL: 5 * time.Minute, MinTTL: 5 * time.Second, MaxTTL: 10 * time.Minute,
		HostGrace: 2 * time.Minute,
		// The first boot of a simulator or an emulator can take minutes.
		StartTimeout: 5 * time.Minute,
		MaxWaiters:   20_000, MaxTenantWaiters: 2_000,
	}
}

// Validate reports settings that contradict each other.
func (l Limits) Validate() error {
	switch {
	case l.MinTTL <= 0 || l.MinTTL > l.MaxTTL:
		return errors.New("the least lease TTL must be positive and no more than the greatest")
	case l.DefaultTTL < l.MinTTL || l.DefaultTTL > l.MaxTTL:
		return errors.New("the default lease TTL must lie between the least and the greatest")
	case l.HostGrace <= 0 || l.StartTimeout <= 0:
		return errors.New("the hosts' grace period and start timeout must be positive")
	case l.MaxWaiters <= 0 || l.MaxTenantWaiters <= 0:
		return errors.New("the queue's limits must be positive")
	}
	return nil
}

// CheckTTL refuses a TTL that a caller may not have. Zero names none, and passes.
func (l Limits) CheckTTL(ttl time.Duration) error {
	if ttl != 0 && (ttl < l.MinTTL || ttl > l.MaxTTL) {
		return &TTLError{Min: l.MinTTL, Max: l.MaxTTL}
	}
	return nil
}
