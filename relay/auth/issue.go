package auth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/golang-jwt/jwt/v5"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay/store"
)

const day = 24 * time.Hour

// How long tokens last.
const (
	// DefaultTTL is for callers, admins and viewers.
	DefaultTTL = 90 * day
	// DefaultJoinTTL is enough to walk round a rack of Macs with one token.
	DefaultJoinTTL = time.Hour
	MaxTTL         = 3650 * day
	// hostCredentialTTL starts again at each renewal, so it is how long a host may stay switched off.
	hostCredentialTTL = 365 * day
	// peerTokenTTL allows for replicas' clocks that disagree by up to half of it.
	peerTokenTTL = 10 * time.Minute
)

const (
	// tokenIssuer is also the audience: the keys tell one pool from another.
	tokenIssuer   = "device-relay"
	maxNoteLength = 300
)

// claims is a token's payload. Subject is the id of an enrolled host.
type claims struct {
	jwt.RegisteredClaims
	Role      Role   `json:"role"`
	Tenant    string `json:"tenant,omitempty"`
	AnyTenant bool   `json:"anyTenant,omitempty"`
	Job       bool   `json:"job,omitempty"`
}

func mint(key store.SigningKey, p Principal) (string, error) {
	token := jwt.NewWithClaims(jwt.SigningMethodHS256, claims{
		RegisteredClaims: jwt.RegisteredClaims{
			Issuer: tokenIssuer, Audience: jwt.ClaimStrings{tokenIssuer},
			ID: p.TokenID, Subject: p.HostID, ExpiresAt: jwt.NewNumericDate(p.ExpiresAt),
		},
		Role: p.Role, Tenant: p.Tenant, AnyTenant: p.AnyTenant, Job: p.Job,
	})
	token.Header["kid"] = key.ID
	return token.SignedString(key.Secret)
}

// Grant describes a token to issue.
type Grant struct {
	// Role is RoleCaller if empty.
	Role      Role
	Tenant    string
	AnyTenant bool
	// TTL is zero for the role's default.
	TTL  time.Duration
	Note string

	job bool
}

func (g Grant) check() error {
	const choices = "Pass one of --tenant NAME, --any-tenant and --role host|admin|viewer."
	switch {
	case !slices.Contains([]Role{RoleCaller, RoleAdmin, RoleViewer, RoleHost}, g.Role):
		return invalid(fmt.Sprintf("There is no role %.40q", g.Role), choices)
	case g.Role != RoleCaller && (g.Tenant != "" || g.AnyTenant):
		return invalid(fmt.Sprintf("A token with the role %s belongs to no tenant", g.Role), choices)
	case g.Role == RoleCaller && (g.Tenant != "") == g.AnyTenant:
		return invalid("A caller's token is either for one tenant or for any", choices)
	case g.TTL < time.Second || g.TTL > MaxTTL:
		return invalid("A token lasts from one second to ten years", "Pass a --ttl such as 1h or 720h.")
	case utf8.RuneCountInString(g.Note) > maxNoteLength || !utf8.ValidString(g.Note):
		return invalid(fmt.Sprintf("A note is at most %d characters of UTF-8", maxNoteLength), "Shorten the note.")
	case g.Tenant != "":
		return CheckTenant(g.Tenant)
	}
	return nil
}

// Issue makes a token, which every replica accepts at once, and records it.
func (a *Authority) Issue(ctx context.Context, grant Grant, actor string) (string, store.Token, error) {
	grant.Role = cmp.Or(grant.Role, RoleCaller)
	if grant.Role == RoleHost {
		grant.TTL = cmp.Or(grant.TTL, DefaultJoinTTL)
	}
	grant.TTL = cmp.Or(grant.TTL, DefaultTTL)
	if err := grant.check(); err != nil {
		return "", store.Token{}, err
	}
	now := a.config.Now().UTC()
	record := store.Token{
		ID: newID(), Role: string(grant.Role), Tenant: grant.Tenant, AnyTenant: grant.AnyTenant, Job: grant.job, Note: grant.Note,
		CreatedBy: actor, CreatedAt: now.Truncate(time.Millisecond), ExpiresAt: now.Add(grant.TTL).Truncate(time.Second),
	}
	var token string
	err := a.store.Update(ctx, func(tx *store.Tx) error {
		key, err := signingKey(tx)
		if err != nil {
			return err
		}
		token, err = mint(key, Principal{
			TokenID: record.ID, Role: grant.Role, Tenant: grant.Tenant, AnyTenant: grant.AnyTenant, Job: grant.job, ExpiresAt: record.ExpiresAt,
		})
		if err != nil {
			return err
		}
		if err := tx.AddToken(record, key.ID); err != nil {
			return err
		}
		return tx.AppendEvents(tokenEvent(leasing.EventTokenCreated, record, actor))
	})
	if err != nil {
		return "", store.Token{}, a.storeError("issue a token", err)
	}
	return token, record, nil
}

func tokenEvent(kind leasing.EventKind, token store.Token, actor string) leasing.Event {
	return leasing.Event{Kind: kind, Actor: actor, Tenant: token.Tenant, Detail: strings.TrimSpace(token.Role + ":" + token.ID + " " + token.Note)}
}

// Tokens lists the issued tokens, oldest first, until a day after each expires.
func (a *Authority) Tokens(ctx context.Context) ([]store.Token, error) {
	tokens, err := a.store.Tokens(ctx)
	slices.SortStableFunc(tokens, func(x, y store.Token) int { return x.CreatedAt.Compare(y.CreatedAt) })
	return tokens, a.storeError("list tokens", err)
}

// Revoke ends a token for good. Revoking it again does nothing.
func (a *Authority) Revoke(ctx context.Context, id, actor string) error {
	return a.changeTrust(ctx, "revoke a token", func(tx *store.Tx) error {
		before, err := tx.RevokeToken(id)
		if errors.Is(err, store.ErrNoToken) {
			// The id is left out, since it may be a token pasted in its place.
			unknown := invalid("No token has this id", "See the ids with `device-relay tokens list`.")
			unknown.Status, unknown.Reason = http.StatusNotFound, "NOT_FOUND"
			return unknown
		}
		if err != nil || !before.RevokedAt.IsZero() {
			return err
		}
		return tx.AppendEvents(tokenEvent(leasing.EventTokenRevoked, before, actor))
	})
}

// HostCredential makes an unlisted token of one host. Removing the host is what
// ends it, so whoever accepts one checks that the host is still enrolled.
func (a *Authority) HostCredential(hostID string) (string, error) {
	return mint(a.trust.Load().keys[0], Principal{
		TokenID: newID(), Role: RoleEnrolled, HostID: hostID, ExpiresAt: a.config.Now().Add(hostCredentialTTL),
	})
}

type peerToken struct {
	token, keyID string
	renewAt      time.Time
}

// PeerToken returns a short-lived token with which this replica calls the others.
func (a *Authority) PeerToken() (string, error) {
	key, now := a.trust.Load().keys[0], a.config.Now()
	if cached := a.peer.Load(); cached != nil && cached.keyID == key.ID && now.Before(cached.renewAt) {
		return cached.token, nil
	}
	token, err := mint(key, Principal{TokenID: newID(), Role: RoleReplica, ExpiresAt: now.Add(peerTokenTTL)})
	if err != nil {
		return "", err
	}
	a.peer.Store(&peerToken{token: token, keyID: key.ID, renewAt: now.Add(peerTokenTTL / 2)})
	return token, nil
}

// LocalAdminToken returns an unlisted admin token that only this Authority accepts.
func (a *Authority) LocalAdminToken() (string, error) { return a.localToken, nil }
