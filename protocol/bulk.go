package protocol

// BulkRequest starts a stream on the bulk tunnel. Exactly one of its pointers is
// set. The host answers with a [BulkReply].
type BulkRequest struct {
	// Lease is the lease's handle.
	Lease     string         `json:"lease"`
	RequestID string         `json:"requestId,omitzero"`
	Build     *BuildOffer    `json:"build,omitzero"`
	Download  *Download      `json:"download,omitzero"`
	Bridge    *BridgeRequest `json:"bridge,omitzero"`
}

// BuildOffer brings a build into the host's cache. The reply's Offset is how
// much of it the host has; if that is all, the build is ready. Otherwise the
// relay sends the rest, and a second reply says whether it was verified and
// stored. A newer offer of a key waits for an older one, and takes over if that stalls.
type BuildOffer struct {
	// Key is 64 hex digits, derived from the build's owner and hash, so that one
	// tenant can learn nothing of another's builds from the cache.
	Key    string `json:"key"`
	SHA256 string `json:"sha256"`
	Size   int64  `json:"size"`
}

// Download asks for one of a lease's files. The reply describes the whole file
// and is followed by its bytes from Offset on. Exactly one source is set.
type Download struct {
	ArtifactID  string       `json:"artifactId,omitzero"`
	Diagnostics *Diagnostics `json:"diagnostics,omitzero"`
	// Listing asks for the body of the daemon's GET /artifacts.
	Listing bool  `json:"listing,omitzero"`
	Offset  int64 `json:"offset,omitzero"`
}

// Diagnostics names the daemon's record of one request.
type Diagnostics struct {
	Session   string `json:"session"`
	RequestID string `json:"requestId"`
}

// BridgeRequest opens the lease's Metro port, if it is not open yet.
type BridgeRequest struct {
	// Attach turns the rest of the stream into the way to Metro.
	Attach bool `json:"attach,omitzero"`
}

// BulkReply answers a [BulkRequest].
type BulkReply struct {
	Error *Error `json:"error,omitzero"`

	// For a build.
	Offset int64 `json:"offset,omitzero"`

	// For a download.
	Size        int64  `json:"size,omitzero"`
	ContentType string `json:"contentType,omitzero"`
	FileName    string `json:"fileName,omitzero"`

	// For a bridge.
	Port     int  `json:"port,omitzero"`
	Attached bool `json:"attached,omitzero"`
}
