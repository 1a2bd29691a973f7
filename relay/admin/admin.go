// Package admin serves what a pool's operators use: the API that openapi.yaml
// describes, the dashboard, metrics and health checks.
package admin

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/broker"
	"github.com/device-relay/device-relay/relay/metrics"
	"github.com/device-relay/device-relay/relay/store"
)

// DefaultRetention is how long history and usage are kept.
const DefaultRetention = 90 * store.Day

const tidyInterval = 30 * time.Second

// Config is what a [Service] needs.
type Config struct {
	Logger  *slog.Logger
	Broker  *broker.Broker
	Auth    *auth.Authority
	Store   *store.Store
	Metrics *metrics.Metrics
	Version string
	// URL is where clients reach the relay.
	URL string
	// Retention is zero for DefaultRetention.
	Retention time.Duration
}

// Service answers admins and viewers.
type Service struct {
	config    Config
	broker    *broker.Broker
	catalog   catalog
	crossSite *http.CrossOriginProtection
	// stopping is closed when Run returns.
	stopping chan struct{}
}

// New returns a service that is ready to be mounted.
func New(config Config) *Service {
	config.Retention = cmp.Or(config.Retention, DefaultRetention)
	return &Service{
		config: config, broker: config.Broker,
		crossSite: http.NewCrossOriginProtection(), stopping: make(chan struct{}),
	}
}

// Run keeps the history tidy. Once ctx ends, streams end and the replica is not ready.
func (s *Service) Run(ctx context.Context) error {
	defer close(s.stopping)
	for {
		if err := s.config.Store.TidyHistory(ctx, s.config.Retention); err != nil && ctx.Err() == nil {
			s.config.Logger.Warn("could not tidy the history; will try again", "error", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(tidyInterval):
		}
	}
}

// route is one operation of the API. Without roles it needs no token.
type route struct {
	method, path string
	roles        []auth.Role
	handle       func(*call) error
}

func (s *Service) routes() []route {
	admins := []auth.Role{auth.RoleAdmin}
	anyone := append(readers(), auth.RoleCaller)
	return []route{
		{http.MethodGet, "/openapi.yaml", nil, serveDescription},
		{http.MethodPost, "/session", nil, s.signIn},
		{http.MethodDelete, "/session", nil, s.signOut},
		{http.MethodGet, "/identity", anyone, s.identity},
		{http.MethodGet, "/status", readers(), s.getStatus},
		{http.MethodGet, "/hosts", readers(), s.listHosts},
		{http.MethodGet, "/hosts/{host}", readers(), s.getHost},
		{http.MethodPatch, "/hosts/{host}", admins, s.changeHost},
		{http.MethodDelete, "/hosts/{host}", admins, s.removeHost},
		{http.MethodGet, "/devices", readers(), s.listDevices},
		{http.MethodGet, "/leases", readers(), s.listLeases},
		{http.MethodDelete, "/leases/{id}", admins, s.releaseLease},
		{http.MethodGet, "/queue", readers(), s.listQueue},
		{http.MethodGet, "/tenants", readers(), s.listTenants},
		{http.MethodPatch, "/tenants/{name}", admins, s.changeTenant},
		{http.MethodGet, "/tokens", readers(), s.listTokens},
		{http.MethodPost, "/tokens", admins, s.createToken},
		{http.MethodDelete, "/tokens/{id}", admins, s.revokeToken},
		{http.MethodGet, "/events", readers(), s.listEvents},
		{http.MethodGet, "/events/stream", readers(), s.streamEvents},
		{http.MethodGet, "/changes", readers(), s.streamChanges},
		{http.MethodGet, "/usage", readers(), s.listUsage},
		{http.MethodGet, "/usage.csv", readers(), s.usageCSV},
		{http.MethodGet, "/activity", readers(), s.listActivity},
	}
}

func readers() []auth.Role { return []auth.Role{auth.RoleAdmin, auth.RoleViewer} }

// Mount adds the service's routes to the relay's root mux.
func (s *Service) Mount(mux *http.ServeMux) {
	for _, r := range s.routes() {
		mux.Handle(r.method+" "+protocol.RouteAdmin+r.path, s.guard(r.roles, r.handle))
	}
	mux.Handle(protocol.RouteAdmin+"/", s.guard(nil, func(*call) error {
		return notFound("the admin API has no such operation", "GET "+protocol.RouteAdmin+"/openapi.yaml lists its paths and methods.")
	}))
	scrape := s.config.Metrics.Handler(s.gauges)
	mux.Handle("GET /metrics", s.guard(readers(), func(c *call) error {
		scrape.ServeHTTP(c.w, c.r)
		return nil
	}))
	mux.Handle("GET /livez", s.guard(nil, sayOK))
	mux.Handle("GET /readyz", s.guard(nil, s.ready))
	mountDashboard(mux)
}

func sayOK(c *call) error {
	_, _ = io.WriteString(c.w, "ok\n")
	return nil
}

func (s *Service) ready(c *call) error {
	select {
	case <-s.stopping:
		return notReady("the relay is stopping")
	default:
	}
	// Live leases outlast a short outage of the database, so callers must still be sent here.
	if s.broker.Serving() != nil {
		return notReady("the relay's database does not answer")
	}
	return sayOK(c)
}

func notReady(message string) error {
	return &protocol.Error{
		Code: protocol.CodeCommandFailed, Reason: "NOT_READY", Retriable: true,
		Message: message, Hint: "Try again shortly, or use another replica.",
	}
}

// guard admits a request, and words whatever goes wrong with it.
func (s *Service) guard(roles []auth.Role, handle func(*call) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		c := &call{w: w, r: r, ctx: r.Context(), query: r.URL.Query()}
		err := s.admit(c, roles)
		if err == nil {
			err = handle(c)
		}
		if err == nil {
			return
		}
		refusal, worded := errors.AsType[*protocol.Error](err)
		// Every visit to the sign-in page begins with a request that has no token.
		if worded && refusal.Code == protocol.CodeUnauthorized && refusal.Reason != auth.ReasonTokenMissing {
			s.recordRefusal(c, refusal)
		} else if !worded && c.ctx.Err() == nil {
			s.config.Logger.Error("an admin request failed", "route", r.Pattern,
				"request", w.Header().Get(protocol.HeaderRequestID), "error", err)
		}
		protocol.WriteError(w, err)
	})
}
