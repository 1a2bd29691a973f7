package protocol

import "strings"

// Call is one command on its way to a lease's daemon. It runs at most once.
type Call struct {
	// ID is made by the relay and is unique to the call. It is also the request's
	// id in both sides' logs.
	ID string
	// Lease is the lease's handle.
	Lease string
	// Command is the daemon command in Body, so that a host need not parse the
	// bodies that it passes on unchanged.
	Command string
	// Build is the upload that the command installs. It has reached the host.
	Build *BuildRef
	// Body is the JSON-RPC request for the daemon, scoped by [DaemonScopeOf] and
	// without any token.
	Body []byte
}

// BuildRef names a build in a host's cache and says how to present it to a daemon.
type BuildRef struct {
	Key          string `json:"key"`
	FileName     string `json:"fileName"`
	ArtifactType string `json:"artifactType"`
}

// HandleLength is the number of lower-case hex digits in a lease's handle.
const HandleLength = 16

// IsHandle reports whether s has the form of a lease's handle.
func IsHandle(s string) bool {
	return len(s) == HandleLength && strings.Trim(s, "0123456789abcdef") == ""
}

// DaemonScope is the identity under which a lease's private daemon sees its
// commands. It tells nothing of the caller.
type DaemonScope struct {
	Tenant, Run, LeaseID string
}

// DaemonScopeOf derives the scope from the handle, so that the relay can write
// it into a request and the host can allocate it without further talk.
func DaemonScopeOf(handle string) DaemonScope {
	return DaemonScope{Tenant: "t" + handle, Run: "r" + handle, LeaseID: handle + handle}
}

// Routed prefixes an artifact id or a session name with its lease's handle. The
// client treats both as opaque, and older ones name no lease when they download.
func Routed(handle, name string) string { return handle + "." + name }

// SplitRouted undoes [Routed].
func SplitRouted(routed string) (handle, name string, ok bool) {
	handle, name, _ = strings.Cut(routed, ".")
	return handle, name, IsHandle(handle) && name != ""
}
