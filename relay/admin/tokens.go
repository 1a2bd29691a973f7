package admin

import (
	"context"
	"math"
	"net/http"
	"slices"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/store"
)

// Tokens does the API's work on tokens. It needs no running relay, so that the
// first token can be made without one.
type Tokens struct {
	Auth *auth.Authority
	// Actor is who the history says did it.
	Actor string
}

// Create makes a token. Only its result ever holds the secret.
func (t Tokens) Create(ctx context.Context, request protocol.TokenRequest) (protocol.TokenInfo, error) {
	const longestMs = math.MaxInt64 / int64(time.Millisecond)
	secret, record, err := t.Auth.Issue(ctx, auth.Grant{
		Role: auth.Role(request.Role), Tenant: request.Tenant, AnyTenant: request.AnyTenant, Note: request.Note,
		TTL: time.Duration(min(max(request.TTLMs, -1), longestMs)) * time.Millisecond,
	}, t.Actor)
	info := tokenInfo(record)
	info.Token = secret
	return info, err
}

// List returns the tokens, oldest first.
func (t Tokens) List(ctx context.Context) ([]protocol.TokenInfo, error) {
	records, err := t.Auth.Tokens(ctx)
	tokens := make([]protocol.TokenInfo, len(records))
	for i, record := range records {
		tokens[i] = tokenInfo(record)
	}
	return tokens, err
}

// Revoke ends a token, and with it its requests and leases.
func (t Tokens) Revoke(ctx context.Context, id string) error { return t.Auth.Revoke(ctx, id, t.Actor) }

func tokenInfo(t store.Token) protocol.TokenInfo {
	info := protocol.TokenInfo{
		ID: t.ID, State: protocol.TokenActive, Role: t.Role, Tenant: t.Tenant, AnyTenant: t.AnyTenant, Job: t.Job,
		Note: t.Note, CreatedBy: t.CreatedBy, CreatedAt: t.CreatedAt.UTC(), ExpiresAt: t.ExpiresAt.UTC(),
	}
	if !t.RevokedAt.IsZero() {
		info.State = protocol.TokenRevoked
	} else if !time.Now().Before(t.ExpiresAt) {
		info.State = protocol.TokenExpired
	}
	return info
}

func (s *Service) tokens(c *call) Tokens {
	return Tokens{Auth: s.config.Auth, Actor: c.principal.Actor()}
}

func (s *Service) listTokens(c *call) error {
	l, err := c.listing(protocol.TokenActive, protocol.TokenExpired, protocol.TokenRevoked)
	if err != nil {
		return err
	}
	all, err := s.tokens(c).List(c.ctx)
	if err != nil {
		return err
	}
	var tokens []protocol.TokenInfo
	for _, t := range all {
		if l.matches(t.State, t.ID, t.Role, t.Tenant, t.Note) {
			tokens = append(tokens, t)
		}
	}
	return c.reply(pageOf(l, slices.Values(tokens), func(t protocol.TokenInfo) string { return arrivalKey(t.CreatedAt, t.ID) }))
}

func (s *Service) createToken(c *call) error {
	var request protocol.TokenRequest
	if err := c.decode(&request); err != nil {
		return err
	}
	token, err := s.tokens(c).Create(c.ctx, request)
	if err == nil {
		protocol.WriteJSON(c.w, http.StatusCreated, token)
	}
	return err
}

func (s *Service) revokeToken(c *call) error {
	if err := s.tokens(c).Revoke(c.ctx, c.r.PathValue("id")); err != nil {
		return err
	}
	return c.replyEmpty()
}
