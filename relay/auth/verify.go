package auth

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/device-relay/device-relay/protocol"
)

const (
	// maxTokenLength is several times that of any token we issue.
	maxTokenLength = 2048
	// maxCached bounds the cache at about 10 MB.
	maxCached = 16384
)

var errUnknownKey = errors.New("unknown signing key")

// Require admits a request whose Bearer token has one of the roles.
func (a *Authority) Require(r *http.Request, roles ...Role) (Principal, error) {
	return a.Check(r, bearer(r), roles...)
}

func bearer(r *http.Request) string {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return token
}

// Check is [Authority.Require] for a token that r carries somewhere else.
func (a *Authority) Check(r *http.Request, token string, roles ...Role) (Principal, error) {
	p, refusal := a.identify(r, token)
	if refusal != nil {
		return Principal{}, refusal
	}
	if slices.Contains(roles, p.Role) || (p.Role == RoleAdmin && slices.Contains(roles, RoleViewer)) {
		return p, nil
	}
	refusal = wrongRole(p.Role, roles...)
	refusal.Status = http.StatusForbidden
	return Principal{}, refusal
}

func wrongRole(have Role, want ...Role) *protocol.Error {
	hint := "Only the relay makes tokens for this route."
	switch {
	case slices.Contains(want, RoleCaller):
		hint = "Use a token from `device-relay tokens create --tenant NAME`."
	case slices.Contains(want, RoleViewer):
		hint = "Use a token from `device-relay tokens create --role viewer`, or an admin's."
	case slices.Contains(want, RoleAdmin):
		hint = "Use a token from `device-relay tokens create --role admin`."
	case slices.Contains(want, RoleHost), slices.Contains(want, RoleEnrolled):
		hint = "Join with a token from `device-relay tokens create --role host`."
	}
	return unauthorized(ReasonWrongRole, fmt.Sprintf("A token with the role %s cannot do this", have), hint)
}

// identify is on the path of every command.
func (a *Authority) identify(r *http.Request, token string) (Principal, *protocol.Error) {
	if token = strings.TrimSpace(token); token == "" {
		return Principal{}, unauthorized(ReasonTokenMissing, "The request has no token",
			"Send one as `Authorization: Bearer TOKEN`; agent-device takes it from AGENT_DEVICE_DAEMON_AUTH_TOKEN. An admin makes one with `device-relay tokens create`.")
	}
	known := a.verified.get(token)
	if known == nil || a.trust.Load().secret(known.keyID) == nil {
		if subtle.ConstantTimeCompare([]byte(token), []byte(a.localToken)) == 1 {
			return Principal{TokenID: LocalActor, Role: RoleAdmin, ExpiresAt: a.config.Now().Add(MaxTTL)}, nil
		}
		var refusal *protocol.Error
		if known, refusal = a.verify(r.Context(), token); refusal != nil {
			return Principal{}, a.countFailure(r, refusal)
		}
		a.verified.put(token, known)
	}
	switch {
	case a.Revoked(known.TokenID):
		return Principal{}, revokedError()
	case !a.config.Now().Before(known.ExpiresAt):
		return Principal{}, unauthorized(ReasonTokenExpired, "The token expired at "+known.ExpiresAt.UTC().Format(time.RFC3339),
			"Get a new one: `device-relay tokens create` for an admin, `device-relay login` in a CI job.")
	}
	return known.Principal, nil
}

// verify checks all about a token that cannot change; identify does the rest.
func (a *Authority) verify(ctx context.Context, token string) (*verified, *protocol.Error) {
	known, err := a.parse(token)
	if errors.Is(err, errUnknownKey) { // which another process may have made just now
		if a.reload(ctx) != nil {
			return nil, storeAway("look for the key that signed this token")
		}
		known, err = a.parse(token)
	}
	if err != nil {
		return nil, unauthorized(ReasonTokenInvalid, "Invalid token: this pool did not issue it",
			"Check that the token was copied whole and is for this relay. An admin makes one with `device-relay tokens create`.")
	}
	return known, nil
}

func (a *Authority) parse(token string) (*verified, error) {
	if len(token) > maxTokenLength {
		return nil, jwt.ErrTokenMalformed
	}
	var c claims
	var keyID string
	_, err := jwt.ParseWithClaims(token, &c, func(t *jwt.Token) (any, error) {
		keyID, _ = t.Header["kid"].(string)
		if secret := a.trust.Load().secret(keyID); secret != nil {
			return secret, nil
		}
		return nil, errUnknownKey
	},
		jwt.WithValidMethods([]string{jwt.SigningMethodHS256.Alg()}), jwt.WithStrictDecoding(),
		jwt.WithIssuer(tokenIssuer), jwt.WithAudience(tokenIssuer), jwt.WithExpirationRequired(),
		// An expired token passes here, so that identify can tell its holder what is wrong.
		jwt.WithTimeFunc(func() time.Time { return time.Time{} }))
	if err != nil {
		return nil, err
	}
	return &verified{keyID: keyID, Principal: Principal{
		TokenID: c.ID, Role: c.Role, Tenant: c.Tenant, AnyTenant: c.AnyTenant, Job: c.Job, HostID: c.Subject, ExpiresAt: c.ExpiresAt.Time,
	}}, nil
}

// verified is a token with a good signature, which may have expired or been revoked.
type verified struct {
	Principal
	keyID string
}

// cache spares a token's later requests the signature and the JSON.
type cache struct {
	mu      sync.RWMutex
	entries map[string]*verified
}

func (c *cache) get(token string) *verified {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.entries[token]
}

func (c *cache) put(token string, entry *verified) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.entries) >= maxCached {
		for anyToken := range c.entries {
			delete(c.entries, anyToken)
			break
		}
	}
	c.entries[strings.Clone(token)] = entry // it may be a slice of a large body
}
