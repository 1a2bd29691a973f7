package store

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"github.com/go-json-experiment/json"
)

// ErrNoToken is an id that no stored token has.
var ErrNoToken = errors.New("no such token")

// Token is the record of a token that can be listed and revoked.
type Token struct {
	ID        string `json:"id"`
	Role      string `json:"role"`
	Tenant    string `json:"tenant,omitzero"`
	AnyTenant bool   `json:"anyTenant,omitzero"`
	// Job marks a token that a workload got in exchange for its own identity.
	Job       bool      `json:"job,omitzero"`
	Note      string    `json:"note,omitzero"`
	CreatedBy string    `json:"createdBy"`
	CreatedAt time.Time `json:"createdAt"`
	ExpiresAt time.Time `json:"expiresAt"`
	// RevokedAt is zero unless the token was revoked.
	RevokedAt time.Time `json:"-"`
}

// SigningKey signs and verifies tokens.
type SigningKey struct {
	ID     string
	Secret []byte
}

// Trust is all that a relay needs to judge a token.
type Trust struct {
	// Stamp differs whenever the rest does.
	Stamp string
	// Keys starts with the one that signs.
	Keys    []SigningKey
	Revoked []string
}

// Trust reads the keys and revocations, or returns nil if their stamp is still known.
func (s *Store) Trust(ctx context.Context, known string) (*Trust, error) {
	var trust Trust
	// The stamp is read first: a commit between the reads then costs only another read.
	err := s.db.QueryRowContext(ctx, `SELECT stamp FROM trust`).Scan(&trust.Stamp)
	if err == nil && trust.Stamp == known {
		return nil, nil // nothing has changed
	}
	if err == nil {
		trust.Keys, err = queryAll(ctx, s.db, scanKey, `SELECT id, secret FROM signing_keys ORDER BY rotated_at DESC NULLS FIRST`)
	}
	if err == nil {
		trust.Revoked, err = queryAll(ctx, s.db, scanOne[string], `SELECT id FROM tokens WHERE revoked_at IS NOT NULL`)
	}
	if err != nil {
		return nil, fmt.Errorf("read keys and revocations: %w", err)
	}
	return &trust, nil
}

func scanKey(rows *sql.Rows) (key SigningKey, err error) {
	var secret string
	if err := rows.Scan(&key.ID, &secret); err != nil {
		return key, err
	}
	key.Secret, err = hex.DecodeString(secret)
	return key, err
}

// changeTrust runs a statement that relays must hear of.
func (tx *Tx) changeTrust(query string, args ...any) error {
	if err := tx.exec(query, args...); err != nil {
		return err
	}
	return tx.exec(`UPDATE trust SET stamp = $1`, rand.Text())
}

// SigningKey returns the key that signs, if there is one yet.
func (tx *Tx) SigningKey() (key SigningKey, found bool, err error) {
	keys, err := queryAll(tx.ctx, tx.tx, scanKey, `SELECT id, secret FROM signing_keys WHERE rotated_at IS NULL`)
	if len(keys) == 0 {
		return key, false, err
	}
	return keys[0], true, err
}

// AddKey makes key the one that signs. The others go on verifying.
func (tx *Tx) AddKey(key SigningKey) error {
	if err := tx.exec(`UPDATE signing_keys SET rotated_at = $1 WHERE rotated_at IS NULL`, tx.Now.UnixMilli()); err != nil {
		return err
	}
	return tx.changeTrust(`INSERT INTO signing_keys (id, secret, created_at) VALUES ($1, $2, $3)`,
		key.ID, hex.EncodeToString(key.Secret), tx.Now.UnixMilli())
}

// DropOldKeys forgets every key but the one that signs. It returns their tokens
// that were still good, which it revokes.
func (tx *Tx) DropOldKeys() ([]Token, error) {
	tokens, err := queryAll(tx.ctx, tx.tx, scanToken, `UPDATE tokens SET revoked_at = $1
		WHERE revoked_at IS NULL AND expires_at > $1 AND key_id IN (SELECT id FROM signing_keys WHERE rotated_at IS NOT NULL)
		RETURNING record, revoked_at`, tx.Now.UnixMilli())
	if err != nil {
		return nil, err
	}
	return tokens, tx.changeTrust(`DELETE FROM signing_keys WHERE rotated_at IS NOT NULL`)
}

// AddToken records a token that the key with this id has signed.
func (tx *Tx) AddToken(token Token, keyID string) error {
	record, err := json.Marshal(token)
	if err != nil {
		return err
	}
	return tx.exec(`INSERT INTO tokens (id, key_id, expires_at, record) VALUES ($1, $2, $3, $4)`,
		token.ID, keyID, token.ExpiresAt.UnixMilli(), string(record))
}

// RevokeToken returns the token's record as it was before, or [ErrNoToken].
func (tx *Tx) RevokeToken(id string) (Token, error) {
	tokens, err := queryAll(tx.ctx, tx.tx, scanToken, `SELECT record, revoked_at FROM tokens WHERE id = $1`, storable(id))
	if err != nil {
		return Token{}, err
	}
	if len(tokens) == 0 {
		return Token{}, ErrNoToken
	}
	return tokens[0], tx.changeTrust(`UPDATE tokens SET revoked_at = $1 WHERE id = $2 AND revoked_at IS NULL`, tx.Now.UnixMilli(), tokens[0].ID)
}

// PruneTokens forgets the tokens that expired before one time, and the keys that
// were rotated before another and have no token left.
func (tx *Tx) PruneTokens(expiredBefore, rotatedBefore time.Time) error {
	if err := tx.exec(`DELETE FROM tokens WHERE expires_at < $1`, expiredBefore.UnixMilli()); err != nil {
		return err
	}
	return tx.changeTrust(`DELETE FROM signing_keys WHERE rotated_at < $1 AND id NOT IN (SELECT key_id FROM tokens)`, rotatedBefore.UnixMilli())
}

// Tokens returns every record, the first to expire first.
func (s *Store) Tokens(ctx context.Context) ([]Token, error) {
	tokens, err := queryAll(ctx, s.db, scanToken, `SELECT record, revoked_at FROM tokens ORDER BY expires_at, id`)
	if err != nil {
		return nil, fmt.Errorf("list tokens: %w", err)
	}
	return tokens, nil
}

func scanToken(rows *sql.Rows) (token Token, err error) {
	var record []byte
	var revokedAt sql.NullInt64
	if err := rows.Scan(&record, &revokedAt); err != nil {
		return token, err
	}
	err = json.Unmarshal(record, &token)
	if revokedAt.Valid {
		token.RevokedAt = time.UnixMilli(revokedAt.Int64).UTC()
	}
	return token, err
}
