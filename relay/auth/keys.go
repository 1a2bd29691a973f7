package auth

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"slices"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay/store"
)

// signingKey returns the key that signs. The pool's lock makes replicas that
// start together agree on the first.
func signingKey(tx *store.Tx) (store.SigningKey, error) {
	key, found, err := tx.SigningKey()
	if found || err != nil {
		return key, err
	}
	key = newKey()
	return key, tx.AddKey(key)
}

func (a *Authority) addFirstKey(ctx context.Context) error {
	err := a.store.Update(ctx, func(tx *store.Tx) error {
		_, err := signingKey(tx)
		return err
	})
	if err != nil {
		return err
	}
	return a.reload(ctx)
}

func newKey() store.SigningKey {
	return store.SigningKey{ID: newID(), Secret: randomBytes(sha256.Size)}
}

func newID() string { return hex.EncodeToString(randomBytes(8)) }

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b) // never fails
	return b
}

// RotateKey signs all later tokens with a new key. Live tokens keep working.
func (a *Authority) RotateKey(ctx context.Context, actor string) error {
	return a.changeTrust(ctx, "rotate the signing key", func(tx *store.Tx) error {
		key := newKey()
		if err := tx.AddKey(key); err != nil {
			return err
		}
		return tx.AppendEvents(leasing.Event{Kind: leasing.EventKeyRotated, Actor: actor, Detail: "key " + key.ID + " signs from now on"})
	})
}

// RetireKeys drops every key but the newest, as after a leak. Whatever they
// signed stops working; the result counts the listed tokens among that.
func (a *Authority) RetireKeys(ctx context.Context, actor string) (revoked int, err error) {
	err = a.changeTrust(ctx, "retire the old keys", func(tx *store.Tx) error {
		tokens, err := tx.DropOldKeys()
		if err != nil {
			return err
		}
		revoked = len(tokens)
		events := []leasing.Event{{Kind: leasing.EventKeyRotated, Actor: actor, Detail: "the older keys were retired"}}
		for _, token := range tokens {
			events = append(events, tokenEvent(leasing.EventTokenRevoked, token, actor))
		}
		return tx.AppendEvents(events...)
	})
	return revoked, err
}

// changeTrust commits a change, which holds on this replica by the time it returns.
func (a *Authority) changeTrust(ctx context.Context, operation string, change func(*store.Tx) error) error {
	if err := a.store.Update(ctx, change); err != nil {
		return a.storeError(operation, err)
	}
	_ = a.reload(ctx) // the change is durable, and Run tries again
	return nil
}

// Sign vouches for text to every replica. A signature holds for one purpose only.
func (a *Authority) Sign(purpose, text string) string {
	return signText(a.trust.Load().keys[0], purpose, text)
}

// Verify reports whether signature came from [Authority.Sign] on any replica.
func (a *Authority) Verify(purpose, text, signature string) bool {
	signed := func(key store.SigningKey) bool {
		return hmac.Equal([]byte(signText(key, purpose, text)), []byte(signature))
	}
	return slices.ContainsFunc(a.trust.Load().keys, signed) ||
		(a.reload(context.Background()) == nil && slices.ContainsFunc(a.trust.Load().keys, signed))
}

func signText(key store.SigningKey, purpose, text string) string {
	mac := hmac.New(sha256.New, key.Secret)
	fmt.Fprintf(mac, "%q%s", purpose, text) // no JWT starts with a quote
	return base64.RawURLEncoding.EncodeToString(mac.Sum(nil))
}
