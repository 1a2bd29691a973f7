// Package metro lets a React Native app on a leased device load its code from the
// Metro server in the caller's sandbox.
//
// The conversation, in order:
//
//  1. The CLI asks for the bridge. The relay gives the lease a host of its own,
//     has the host open a loopback port, and answers that no companion is there.
//  2. The CLI starts its companion beside Metro. The companion registers, and
//     dials the websocket address that it is given.
//  3. The replica that takes that websocket attaches to the host's port. From then
//     on it turns the device's requests and websockets into the companion's messages.
//  4. The CLI asks again, and gets the hints that name the port.
package metro

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/coder/websocket"
	"github.com/go-json-experiment/json"
	"golang.org/x/sync/singleflight"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/broker"
	"github.com/device-relay/device-relay/relay/hub"
	"github.com/device-relay/device-relay/relay/refusal"
)

const (
	routeSocket = "/api/metro/companion/socket/"
	maxScope    = 64 << 10
	// isolateWait is a little less than the 180 s for which the CLI asks again and again.
	isolateWait = 170 * time.Second
	// answerWithin is a little less than the 5 s that a companion allows its registration.
	answerWithin = 4 * time.Second
)

// Config describes a [Service].
type Config struct {
	Logger *slog.Logger
	Broker *broker.Broker
	Hub    *hub.Hub
	Auth   *auth.Authority
}

// Service is the server half of agent-device's Metro bridge. A companion's
// websocket ends with its lease, its token or its host's tunnel.
type Service struct {
	config    Config
	isolating singleflight.Group
}

// New returns a service that is ready to mount.
func New(config Config) *Service { return &Service{config: config} }

// Mount adds the routes that the CLI and its companion use.
func (s *Service) Mount(mux *http.ServeMux) {
	mux.Handle("POST /api/metro/bridge", s.admit(s.describeBridge))
	mux.Handle("POST /api/metro/companion/register", s.admit(s.register))
	mux.HandleFunc("GET "+routeSocket+"{pass}", func(w http.ResponseWriter, r *http.Request) {
		if err := s.serveCompanion(w, r); err != nil {
			s.refuse(w, r, auth.Principal{}, err)
		}
	})
}

// scope is what every request of the CLI and its companion states.
type scope struct {
	Tenant  string `json:"tenantId"`
	Run     string `json:"runId"`
	LeaseID string `json:"leaseId"`
}

// handler answers a request under a lease that has its host to itself.
type handler func(http.ResponseWriter, *http.Request, auth.Principal, *leasing.Lease) error

func (s *Service) admit(serve handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(stallLimit)) // on a dead connection the read fails too
		caller, err := s.config.Auth.Caller(r, nil)
		var lease *leasing.Lease
		if err == nil {
			lease, err = s.statedLease(w, r, caller)
		}
		if err == nil {
			lease, err = s.isolate(r.Context(), lease)
		}
		if err == nil {
			err = serve(w, r, caller, lease)
		}
		if err != nil {
			s.refuse(w, r, caller, err)
		}
	}
}

func (s *Service) refuse(w http.ResponseWriter, r *http.Request, caller auth.Principal, err error) {
	refused := refusal.Of(err)
	switch {
	case r.Context().Err() != nil:
	case refused.Retriable:
		// Part of every start, so no refusal for the history. Without this header a
		// companion waits up to a minute between its tries.
		w.Header().Set("Retry-After", "1")
	default:
		requestID := w.Header().Get(protocol.HeaderRequestID)
		if refused.Code == protocol.CodeCommandFailed {
			s.config.Logger.Warn("a Metro request failed", "route", r.Pattern, "request", requestID, "error", err)
		}
		s.config.Broker.Record(refusal.Event(caller, err, requestID))
	}
	protocol.WriteError(w, refused)
}

func (s *Service) statedLease(w http.ResponseWriter, r *http.Request, caller auth.Principal) (*leasing.Lease, error) {
	var stated scope
	if err := json.UnmarshalRead(http.MaxBytesReader(w, r.Body, maxScope), &stated); err != nil || stated.Tenant == "" || stated.Run == "" || stated.LeaseID == "" {
		return nil, &protocol.Error{
			Code: protocol.CodeInvalidArgs, Reason: "LEASE_SCOPE_REQUIRED",
			Message: "The body must be one JSON object of at most 64 KiB with tenantId, runId and leaseId",
			Hint:    `Connect with a profile from "device-relay profile --metro"; the CLI then sends them.`,
		}
	}
	var err error
	if caller.Tenant, err = caller.TenantFor(stated.Tenant); err != nil {
		return nil, err
	}
	return refusal.Lease(r.Context(), s.config.Broker, caller, stated.LeaseID, stated.Run)
}

// isolate gives the lease a host with no other tenant, whose apps could reach the
// port. A move can take longer than a client waits, so it goes on between requests.
func (s *Service) isolate(ctx context.Context, lease *leasing.Lease) (*leasing.Lease, error) {
	moved := s.isolating.DoChan(lease.ID, func() (any, error) {
		return s.config.Broker.Isolate(context.WithoutCancel(ctx), lease, isolateWait)
	})
	select {
	case result := <-moved:
		isolated, _ := result.Val.(*leasing.Lease)
		return isolated, result.Err
	case <-time.After(answerWithin):
		return nil, errWaiting()
	}
}

func errWaiting() error {
	return &protocol.Error{
		Code: protocol.CodeDeviceInUse, Reason: "METRO_HOST_SHARED", Retriable: true,
		Message: "The lease needs a host with no other tenant for its Metro bridge, and is moving to one or waiting for the others to leave",
		Hint:    `Ask again; the CLI does so by itself. A lease can move only before its first device command, so run "devices" and "metro prepare" before "install".`,
	}
}

// reply is the envelope of both answers.
type reply[Data any] struct {
	OK   bool `json:"ok"`
	Data Data `json:"data"`
}

// description is the answer from which the CLI takes its runtime hints.
type description struct {
	Enabled   bool     `json:"enabled"`
	BaseURL   string   `json:"base_url"`
	StatusURL string   `json:"status_url"`
	IOS       hints    `json:"ios_runtime"`
	Android   hints    `json:"android_runtime"`
	Upstream  struct{} `json:"upstream"`
	Probe     struct {
		Reachable bool `json:"reachable"`
	} `json:"probe"`
}

type hints struct {
	Host      string `json:"metro_host"`
	Port      int    `json:"metro_port"`
	BundleURL string `json:"metro_bundle_url"`
}

func (s *Service) describeBridge(w http.ResponseWriter, r *http.Request, _ auth.Principal, lease *leasing.Lease) error {
	ctx, done, err := s.config.Broker.Use(r.Context(), lease, "metro")
	if err != nil {
		return err
	}
	defer done()
	stream, state, err := s.dialBridge(ctx, w, lease, protocol.BridgeRequest{})
	if err != nil {
		return err
	}
	_ = stream.Close() // it has said all
	if !state.Attached {
		return &protocol.Error{
			Code: protocol.CodeCommandFailed, Reason: "METRO_NOT_CONNECTED", Retriable: true,
			// The CLI starts its companion on these words.
			Message: "Metro companion is not connected, or Metro does not answer it",
			Hint:    "Look at the logs of Metro and its companion, under .agent-device in the project.",
		}
	}
	// React Native's debug builds allow plain HTTP to this name, and not always to its address.
	const host = "localhost"
	base := "http://" + host + ":" + strconv.Itoa(state.Port)
	hintsFor := func(platform string) hints {
		return hints{host, state.Port, fmt.Sprintf("%s/index.bundle?platform=%s&dev=true&minify=false", base, platform)}
	}
	bridge := description{Enabled: true, BaseURL: base, StatusURL: base + "/status", IOS: hintsFor("ios"), Android: hintsFor("android")}
	bridge.Probe.Reachable = state.Attached
	protocol.WriteJSON(w, http.StatusOK, reply[description]{true, bridge})
	return nil
}

func (s *Service) dialBridge(ctx context.Context, w http.ResponseWriter, lease *leasing.Lease, request protocol.BridgeRequest) (*tunnel.Stream, protocol.BulkReply, error) {
	stream, state, err := s.config.Hub.Bulk(ctx, lease.HostID, protocol.BulkRequest{
		Lease: lease.Handle, RequestID: w.Header().Get(protocol.HeaderRequestID), Bridge: &request,
	})
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return stream, state, err
}

type registration struct {
	SocketURL string `json:"ws_url"`
}

func (s *Service) register(w http.ResponseWriter, r *http.Request, caller auth.Principal, lease *leasing.Lease) error {
	base, err := s.config.Auth.URLForSecrets(r)
	if err != nil {
		return err
	}
	issued := pass{Lease: lease.Handle, TokenID: caller.TokenID, Until: s.config.Broker.Now().Add(passLife).Unix()}
	address := "ws" + strings.TrimPrefix(base, "http") + routeSocket + issued.sign(s.config.Auth)
	w.Header().Set("Cache-Control", "no-store")
	protocol.WriteJSON(w, http.StatusOK, reply[registration]{true, registration{address}})
	return nil
}

// serveCompanion returns an error only before it has taken the websocket.
func (s *Service) serveCompanion(w http.ResponseWriter, r *http.Request) error {
	shown, err := checkPass(s.config.Auth, r.PathValue("pass"), s.config.Broker.Now())
	if err != nil {
		return err
	}
	lease, err := s.config.Broker.LeaseByHandle(r.Context(), shown.Lease)
	if err != nil {
		return err
	}
	if lease.State != leasing.Active {
		return &leasing.EndedError{Lease: lease}
	}
	ctx, cancel := s.config.Auth.Watch(r.Context(), auth.Principal{TokenID: shown.TokenID})
	defer cancel()
	// Metro's traffic does not renew the lease: an idle app would keep it for ever.
	ctx, stop := s.config.Broker.Watch(ctx, lease)
	defer stop()
	stream, _, err := s.dialBridge(ctx, w, lease, protocol.BridgeRequest{Attach: true})
	if err != nil {
		return err
	}
	defer stream.Close()
	session, err := tunnel.Multiplex(stream, false)
	if err != nil {
		return err
	}
	defer session.Close()
	socket, err := websocket.Accept(w, r, nil)
	if err != nil {
		return nil // Accept has answered
	}
	// Whatever ends this, a tunnel cut too, the companion registers and dials again.
	defer socket.CloseNow() //nolint:errcheck // it may be closed already
	s.config.Logger.Info("a Metro companion connected", "lease", lease.Handle)
	err = newCompanion(ctx, socket).serveDevice(session.Listener())
	s.config.Logger.Info("a Metro companion left", "lease", lease.Handle, "reason", err)
	return nil
}
