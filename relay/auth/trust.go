package auth

import (
	"context"
	"slices"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store"
)

const (
	// reloadGap bounds the reads that tokens with made-up key ids can cause.
	reloadGap = 50 * time.Millisecond
	// reloadTimeout gives up on a connection that has gone silent.
	reloadTimeout = 3 * time.Second
)

// trust is an immutable copy of the store's keys and revocations.
type trust struct {
	stamp string
	// keys starts with the one that signs.
	keys    []store.SigningKey
	revoked map[string]bool
}

// secret returns nil for an unknown key.
func (t *trust) secret(keyID string) []byte {
	if i := slices.IndexFunc(t.keys, func(key store.SigningKey) bool { return key.ID == keyID }); i >= 0 {
		return t.keys[i].Secret
	}
	return nil
}

// reload returns once the Authority knows all that was committed before the call.
func (a *Authority) reload(ctx context.Context) error { return a.reloads.do(ctx) }

func (a *Authority) readTrust(ctx context.Context) error {
	stored, err := a.store.Trust(ctx, a.trust.Load().stamp)
	if stored != nil && len(stored.Keys) > 0 {
		a.adopt(stored)
	}
	return err
}

func (a *Authority) adopt(stored *store.Trust) {
	next := &trust{stamp: stored.Stamp, keys: stored.Keys, revoked: make(map[string]bool, len(stored.Revoked))}
	for _, id := range stored.Revoked {
		next.revoked[id] = true
	}
	a.trust.Store(next)

	a.watchMu.Lock()
	defer a.watchMu.Unlock()
	for w := range a.watches {
		if next.revoked[w.tokenID] {
			w.cancel(revokedError())
		}
	}
}

// Revoked reports whether the token with this id was revoked.
func (a *Authority) Revoked(tokenID string) bool { return a.trust.Load().revoked[tokenID] }

// watch is a request in flight.
type watch struct {
	tokenID string
	cancel  context.CancelCauseFunc
}

// Watch returns a context that is cancelled, with a [*protocol.Error] as its
// cause, when p's token is revoked. Expiry lets a request finish. Only
// p.TokenID is read. The caller must call the CancelFunc.
func (a *Authority) Watch(ctx context.Context, p Principal) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	w := &watch{tokenID: p.TokenID, cancel: cancel}
	a.watchMu.Lock()
	a.watches[w] = struct{}{}
	a.watchMu.Unlock()
	if a.Revoked(p.TokenID) { // since the request was admitted
		cancel(revokedError())
	}
	return ctx, func() {
		a.watchMu.Lock()
		delete(a.watches, w)
		a.watchMu.Unlock()
		cancel(nil)
	}
}

func revokedError() *protocol.Error {
	return unauthorized(ReasonTokenRevoked, "The token was revoked", "Ask the pool's admin for a new one.")
}
