package leasing

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
)

// RepeatKey makes a key of fixed size that gives nothing of its parts away.
func RepeatKey(parts ...string) string {
	text := make([]byte, 0, 256)
	for _, part := range parts {
		text = append(binary.AppendUvarint(text, uint64(len(part))), part...)
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:16])
}

// DefaultSession is the session of a caller who names none.
const DefaultSession = "default"

// ImplicitKey is the repeat key of the lease that is kept for a token and a session.
// The address tells apart sandboxes that share a token and name no session.
func ImplicitKey(tokenID, session, address string) string {
	if session != DefaultSession {
		address = ""
	}
	return RepeatKey("implicit", tokenID, session, address)
}

// ImplicitRun is the run of a session's implicit lease.
func ImplicitRun(session string) string { return "session-" + session }

// KeptForAnotherAddress reports whether the lease is the implicit one of a sandbox
// that names no session and calls from elsewhere.
func (l *Lease) KeptForAnotherAddress(address string) bool {
	return l.Implicit && l.Run == ImplicitRun(DefaultSession) && l.RepeatKey != ImplicitKey(l.TokenID, DefaultSession, address)
}
