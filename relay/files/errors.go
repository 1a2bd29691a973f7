package files

import (
	"fmt"
	"net/http"

	"github.com/dustin/go-humanize"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/refusal"
)

const (
	reasonGone     = "RESOURCE_EXPIRED"
	reasonPeerLost = "REPLICA_UNAVAILABLE"
	// reasonDamaged is also what a host answers when a build fails its hash check.
	reasonDamaged = "BUILD_DAMAGED"

	hintInstallAgain = "Run the install again; it uploads the build."
)

func invalid(message, hint string) *protocol.Error {
	return refusal.Invalid("INVALID_TRANSFER", message, hint)
}

func notFound(message, hint string) *protocol.Error {
	return &protocol.Error{Status: http.StatusNotFound, Code: protocol.CodeCommandFailed, Reason: reasonGone, Message: message, Hint: hint}
}

func temporary(status int, reason, message, hint string) *protocol.Error {
	return &protocol.Error{Status: status, Code: protocol.CodeCommandFailed, Reason: reason, Message: message, Hint: hint, Retriable: true}
}

func errNoUpload() error {
	return notFound("The upload is unknown, unfinished or expired, or was made by another tenant", hintInstallAgain)
}

func errTooLarge() error {
	return &protocol.Error{
		Status: http.StatusRequestEntityTooLarge, Code: protocol.CodeInvalidArgs, Reason: "UPLOAD_TOO_LARGE",
		Message: "The build is larger than the limit of " + humanize.IBytes(MaxUploadSize),
		Hint:    "Build for one architecture, or strip its debug symbols.",
	}
}

func errHashMismatch() error {
	return &protocol.Error{
		Code: protocol.CodeInvalidArgs, Reason: "UPLOAD_HASH_MISMATCH",
		Message: "The uploaded bytes do not have the SHA-256 that was announced",
		Hint:    "Check that nothing is still writing the file, and install it again.",
	}
}

func errOverShare(share int64) error {
	return &protocol.Error{
		Status: http.StatusRequestEntityTooLarge, Code: protocol.CodeInvalidArgs, Reason: "UPLOAD_TOO_LARGE",
		Message: fmt.Sprintf("The build is larger than the %s that this relay keeps for a tenant", humanize.IBytes(uint64(share))),
		Hint:    "Ask the pool's admin to raise --upload-space.",
	}
}

func errNoSpace(whose string, limit int64) error {
	return temporary(http.StatusInsufficientStorage, "UPLOAD_SPACE_FULL",
		fmt.Sprintf("%s upload space of %s is full of builds that are still to be installed", whose, humanize.IBytes(uint64(limit))),
		"Try again when those installs have finished, or ask the pool's admin to raise --upload-space.")
}

func errDiskFull() error {
	return temporary(http.StatusInsufficientStorage, "DISK_FULL", "The relay's disk has no room for this build",
		"Ask the pool's admin to free space in the relay's data directory, then install again.")
}

func errBroken(why string) error {
	return temporary(http.StatusRequestTimeout, "UPLOAD_INTERRUPTED", "The upload "+why,
		"Check the network and install again; the upload resumes where it stopped.")
}

func errBusy(transfers string) error {
	return temporary(http.StatusTooManyRequests, "TOO_MANY_TRANSFERS", "Too many "+transfers+" are in progress",
		"Let some finish, or cancel those that have stalled, and try again.")
}

func errPeerLost() error {
	return temporary(http.StatusServiceUnavailable, reasonPeerLost, "The relay replica that holds the upload did not answer", hintInstallAgain)
}

func errHostReply(what string) error {
	return &protocol.Error{
		Status: http.StatusBadGateway, Code: protocol.CodeCommandFailed, Reason: "BAD_HOST_REPLY",
		Message: "The lease's host answered with " + what,
		Hint:    "Try again. If it keeps happening, ask the pool's admin to look at the host's log.",
	}
}
