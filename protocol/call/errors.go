package call

import (
	"fmt"
	"net/http"

	"github.com/device-relay/device-relay/protocol"
)

// The reasons of this package's errors.
const (
	// ReasonOutcomeUnknown means that the command ran once or not at all.
	ReasonOutcomeUnknown = "OUTCOME_UNKNOWN"
	// ReasonHostOffline means that nothing was sent.
	ReasonHostOffline = "HOST_OFFLINE"
	// ReasonHostBusy means that the host has too many commands and did not start this one.
	ReasonHostBusy = "HOST_BUSY"
)

func outcomeUnknown(cause string) *protocol.Error {
	return &protocol.Error{
		Status: http.StatusBadGateway, Code: protocol.CodeCommandFailed, Reason: ReasonOutcomeUnknown,
		Message: "The command's outcome is unknown, and it was not retried: " + cause,
		Hint:    "It ran once or not at all. Look at the device, for example with a snapshot, before you repeat it.",
	}
}

// HostOffline is the error for a request that was never sent to its host.
func HostOffline() *protocol.Error {
	return &protocol.Error{
		Code: protocol.CodeCommandFailed, Reason: ReasonHostOffline, Retriable: true,
		Message: "The device's host is not connected to the relay, so the request was not sent",
		Hint:    "The lease is kept while the host reconnects. Try again in a few seconds.",
	}
}

func hostBusy() *protocol.Error {
	return &protocol.Error{
		Code: protocol.CodeCommandFailed, Reason: ReasonHostBusy, Retriable: true,
		Message: "The device's host is running too many commands, so this one was not started",
		Hint:    "Try again when some of your commands have finished.",
	}
}

func tooLarge() *protocol.Error {
	return &protocol.Error{
		Status: http.StatusRequestEntityTooLarge, Code: protocol.CodeInvalidArgs, Reason: "BODY_TOO_LARGE",
		Message: fmt.Sprintf("The command is too large to send to a host: the limit is %d MiB", MaxBody>>20),
		Hint:    "Send large files as uploads.",
	}
}
