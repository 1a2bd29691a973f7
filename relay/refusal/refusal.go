// Package refusal words the pool's failures for agent-device's callers, so that
// every client route gives the same answer for the same cause.
package refusal

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

// The reasons of this package's refusals.
const (
	// ReasonLeaseNotFound makes the CLI allocate again without telling its user, so
	// it is only for a lease whose end costs its holder nothing or has been told.
	ReasonLeaseNotFound = "LEASE_NOT_FOUND"
	ReasonLeaseEnded    = "LEASE_ENDED"
	ReasonLeaseMoving   = "LEASE_MOVING"
	ReasonScopeMismatch = "LEASE_SCOPE_MISMATCH"
	ReasonLeasePinned   = "LEASE_DEVICE_MISMATCH"
	ReasonBusy          = "DEVICE_LEASE_BUSY"
	ReasonQueueFull     = "QUEUE_FULL"
	ReasonNoMatch       = "NO_MATCHING_DEVICE"
	ReasonBadSelector   = "INVALID_SELECTOR"
	ReasonBadTTL        = "INVALID_TTL"
	ReasonHeld          = "human_control_active"
	ReasonTooManyHolds  = "TOO_MANY_TAKEOVERS"
	ReasonCancelled     = "REQUEST_CANCELLED"
)

// Of returns what a caller is told of err. For a cancelled context, pass its cause.
func Of(err error) *protocol.Error {
	if ended, ok := errors.AsType[*leasing.EndedError](err); ok {
		return Inactive(ended.Lease, ended.Lease.OwesNotice())
	}
	if refused := ofRequest(err); refused != nil {
		return refused
	}
	switch {
	case errors.Is(err, leasing.ErrNoLease):
		return &protocol.Error{
			Code: protocol.CodeUnauthorized, Reason: ReasonLeaseNotFound, Message: "Lease is not active",
			Hint: "Allocate a lease with agent_device.lease.allocate and pass its id, or run agent-device connect, which does that for you.",
		}
	case errors.Is(err, leasing.ErrQueueFull):
		return &protocol.Error{
			Status: http.StatusTooManyRequests, Code: protocol.CodeDeviceInUse, Reason: ReasonQueueFull, Retriable: true,
			Message: "Too many requests are waiting for a device", Hint: "Start fewer jobs at once, or try again later.",
		}
	case errors.Is(err, leasing.ErrTooManyWaits):
		refused := Of(leasing.ErrQueueFull)
		refused.Message, refused.Hint = sentence(err.Error()), "Wait in the queue instead of asking again and again. A free device is still granted."
		return refused
	case errors.Is(err, leasing.ErrHeld):
		return &protocol.Error{
			Status: http.StatusLocked, Code: protocol.CodeDeviceInUse, Reason: ReasonHeld, Retriable: true,
			Message: "A person has taken over the device", Hint: "Try again when the takeover has ended. The lease is kept meanwhile.",
		}
	case errors.Is(err, leasing.ErrTooManyHolds):
		return Invalid(ReasonTooManyHolds, "The lease has too many takeovers", "End one of them first.")
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return &protocol.Error{
			Status: http.StatusServiceUnavailable, Code: protocol.CodeCommandFailed, Reason: ReasonCancelled,
			Message: "The request was cut short before it had finished",
			Hint:    "A command ran once or not at all. Look at the device before you repeat it.",
		}
	}
	return protocol.AsError(err)
}

// ofRequest words the failures of a request for a device, and is nil for any other.
func ofRequest(err error) *protocol.Error {
	if ttl, ok := errors.AsType[*leasing.TTLError](err); ok {
		return Invalid(ReasonBadTTL, fmt.Sprintf("Lease ttlMs must be between %d and %d.", ttl.Min.Milliseconds(), ttl.Max.Milliseconds()),
			"Name a TTL in that range, or none for the default. Commands and heartbeats renew a lease.")
	}
	if selector, ok := errors.AsType[*leasing.SelectorError](err); ok {
		return Invalid(ReasonBadSelector, "Invalid device selector: "+selector.Problem, "Correct the selector. agent-device devices lists the pool.")
	}
	if busy, ok := errors.AsType[*leasing.BusyError](err); ok {
		return &protocol.Error{
			Code: protocol.CodeDeviceInUse, Reason: ReasonBusy, Retriable: true, Message: sentence(busy.Error()),
			Hint: "Try again, ask for a less particular device, or release a lease that you no longer need.",
		}
	}
	if pinned, ok := errors.AsType[*leasing.PinnedError](err); ok {
		return &protocol.Error{
			Code: protocol.CodeUnauthorized, Reason: ReasonLeasePinned,
			Message: fmt.Sprintf("The request selects another device than its lease's, %s (%s)", pinned.Lease.Offer.Name, pinned.Lease.DeviceKey()),
			Hint:    "Drop the selector, or take another lease for the other device: a new session or connection gets its own.",
		}
	}
	none, ok := errors.AsType[*leasing.NoMatchError](err)
	if !ok {
		return nil
	}
	refused := &protocol.Error{
		Status: http.StatusNotFound, Code: protocol.CodeDeviceNotFound, Reason: ReasonNoMatch, Message: sentence(none.Error()),
		Hint: "The pool has no device for you. Its admin adds a host with device-relay hostagent run, and checks it with device-relay hosts list.",
	}
	if len(none.Offered) > 0 {
		refused.Hint = "Ask for something that the pool has: " + strings.Join(none.Offered, "; ") + "."
	}
	return refused
}

// Inactive words a call on a lease that is not active. With notice, the holder
// has yet to hear that it lost a device it had used, and must not carry on.
func Inactive(lease *leasing.Lease, notice bool) *protocol.Error {
	if lease.Live() || lease.Cause == leasing.CauseMoved || lease.Cause == leasing.CauseRetried {
		return &protocol.Error{
			Code: protocol.CodeCommandFailed, Reason: ReasonLeaseMoving, Retriable: true,
			Message: "The lease is waiting for a device", Hint: "Try again when the request that asked for the device has been answered.",
		}
	}
	if notice {
		return &protocol.Error{
			Code: protocol.CodeUnauthorized, Reason: ReasonLeaseEnded, Message: "The lease has ended: " + lease.Detail,
			Hint: "Its sessions and installed apps are gone. Start again from install or open, under a new lease.",
		}
	}
	refused := Of(leasing.ErrNoLease)
	refused.Message += ": " + lease.Detail
	return refused
}

// Invalid is a request that its sender has to correct.
func Invalid(reason, message, hint string) *protocol.Error {
	return &protocol.Error{Code: protocol.CodeInvalidArgs, Reason: reason, Message: message, Hint: hint}
}

func sentence(text string) string { return strings.ToUpper(text[:1]) + text[1:] }
