package admin

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
)

// sessionCookie holds the token itself, so that it is good on every replica and
// stops working when the token is revoked.
const sessionCookie = "device_relay_session"

// admit refuses changes that another site asks a browser for, and callers without one of the roles.
func (s *Service) admit(c *call, roles []auth.Role) (err error) {
	if s.crossSite.Check(c.r) != nil {
		return &protocol.Error{
			Status: http.StatusForbidden, Code: protocol.CodeUnauthorized, Reason: "CROSS_SITE",
			Message: "the request comes from another site",
			Hint:    "Use the relay's own dashboard. A proxy in front must pass the Host header on.",
		}
	}
	if roles != nil {
		c.principal, err = s.caller(c.r, roles...)
	}
	return err
}

// caller finds who calls, by header or else by cookie.
func (s *Service) caller(r *http.Request, roles ...auth.Role) (auth.Principal, error) {
	if cookie, err := r.Cookie(sessionCookie); err == nil && r.Header.Get("Authorization") == "" {
		return s.config.Auth.Check(r, cookie.Value, roles...)
	}
	return s.config.Auth.Require(r, roles...)
}

func (s *Service) recordRefusal(c *call, refusal *protocol.Error) {
	event := leasing.Event{
		Kind: leasing.EventRefused, Actor: "anonymous", Reason: refusal.Reason,
		Detail: c.r.Pattern + ", request " + c.w.Header().Get(protocol.HeaderRequestID),
	}
	if refusal.Reason == auth.ReasonWrongRole {
		if who, err := s.caller(c.r, auth.RoleViewer, auth.RoleCaller, auth.RoleHost); err == nil {
			event.Actor, event.Tenant = who.Actor(), who.Tenant
		}
	}
	s.broker.Record(event)
}

func (s *Service) signIn(c *call) (err error) {
	var request protocol.SignIn
	if err := c.decode(&request); err != nil {
		return err
	}
	token := strings.TrimSpace(request.Token)
	if c.principal, err = s.config.Auth.Check(c.r, token, readers()...); err != nil {
		return err
	}
	cookie := s.cookie(c.r)
	cookie.Value, cookie.Expires = token, c.principal.ExpiresAt
	http.SetCookie(c.w, cookie)
	return s.identity(c)
}

func (s *Service) signOut(c *call) error {
	cookie := s.cookie(c.r)
	cookie.MaxAge = -1
	http.SetCookie(c.w, cookie)
	return c.replyEmpty()
}

// cookie has no path, so a browser scopes it to the directory of the sign-in
// route: the API, under whatever base path the browser sees.
func (s *Service) cookie(r *http.Request) *http.Cookie {
	// The page's origin says how the browser is connected, whatever proxies are between.
	page, err := url.Parse(cmp.Or(r.Header.Get("Origin"), s.config.Auth.BaseURL(r)))
	return &http.Cookie{
		Name: sessionCookie, HttpOnly: true, SameSite: http.SameSiteStrictMode,
		Secure: err != nil || page.Scheme != "http",
	}
}

func (s *Service) identity(c *call) error {
	identity := protocol.Identity{Role: string(c.principal.Role), Tenant: c.principal.Tenant}
	tenant := identity.Tenant
	if tenant == "" && !c.principal.AnyTenant {
		tenant = c.query.Get("tenant")
	}
	if tenant == "" {
		return c.reply(identity)
	}
	for _, device := range s.broker.Devices(tenant) {
		if !slices.Contains(identity.Platforms, device.Platform) {
			identity.Platforms = append(identity.Platforms, device.Platform)
		}
	}
	slices.Sort(identity.Platforms)
	return c.reply(identity)
}
