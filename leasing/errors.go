package leasing

import (
	"errors"
	"fmt"
	"time"
)

// Failures that carry no further facts.
var (
	ErrNoLease       = errors.New("no such lease")
	ErrNoHost        = errors.New("no such host")
	ErrHostDuplicate = errors.New("another machine is connected with this host's credential")
	ErrQueueFull     = errors.New("too many requests are waiting for a device")
	ErrTooManyWaits  = errors.New("too many of the tenant's requests have left the queue without a device in the last hour")
	ErrHeld          = errors.New("a person has taken over the device")
	ErrTooManyHolds  = errors.New("the lease has too many takeovers")
)

// TTLError is a TTL outside the pool's limits.
type TTLError struct{ Min, Max time.Duration }

func (e *TTLError) Error() string {
	return fmt.Sprintf("the lease's ttlMs must be between %d and %d", e.Min.Milliseconds(), e.Max.Milliseconds())
}

// SelectorError is a selector that cannot be understood.
type SelectorError struct{ Problem string }

func (e *SelectorError) Error() string { return e.Problem }

// NoMatchError is a request that no enrolled host could serve, however long it waited.
type NoMatchError struct {
	Selector Selector
	// Offered describes the sorts of device that the tenant could have.
	Offered []string
}

func (e *NoMatchError) Error() string { return "no host in the pool offers " + e.Selector.String() }

// BusyError is a request that ran out of time in the queue.
type BusyError struct {
	Waited time.Duration
	// Why is what it was waiting for. It names no other tenant.
	Why string
}

func (e *BusyError) Error() string {
	return fmt.Sprintf("no device became free within %s: %s", e.Waited.Round(time.Second), e.Why)
}

// PinnedError is a request to move a lease that has used its device.
type PinnedError struct{ Lease *Lease }

func (e *PinnedError) Error() string {
	return "the lease has used " + e.Lease.DeviceKey() + " and cannot move"
}

// EndedError is a call on a lease that its holder no longer has.
type EndedError struct{ Lease *Lease }

func (e *EndedError) Error() string { return "the lease has ended: " + e.Lease.Detail }
