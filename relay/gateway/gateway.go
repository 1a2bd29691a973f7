// Package gateway is what agent-device's clients talk to: /health and /rpc.
//
// A request is read once, and what is known to be safe is rebuilt for the lease's
// daemon; the caller's own bytes never reach a host. Calls about leases, and
// those that need no device, are answered here. A host is trusted no more than a
// caller, so its reply is checked before the client acts on it.
package gateway

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/broker"
	"github.com/device-relay/device-relay/relay/files"
	"github.com/device-relay/device-relay/relay/hub"
	"github.com/device-relay/device-relay/relay/memory"
	"github.com/device-relay/device-relay/relay/metrics"
	"github.com/device-relay/device-relay/relay/refusal"
)

// Config is what a [Gateway] needs.
type Config struct {
	Logger  *slog.Logger
	Broker  *broker.Broker
	Hub     *hub.Hub
	Auth    *auth.Authority
	Files   *files.Service
	Metrics *metrics.Metrics
	Memory  memory.Cap
	// Version is the relay's, for /health.
	Version string
}

// Gateway serves agent-device's RPC.
type Gateway struct {
	config Config
	budgets
	exchanges    sync.Pool
	replyBuffers buffers
}

// New returns a gateway. It has no goroutines of its own.
func New(config Config) *Gateway {
	return &Gateway{
		config:    config,
		budgets:   newBudgets(config.Memory),
		exchanges: sync.Pool{New: func() any { return new(exchange) }},
	}
}

// Mount adds the routes.
func (g *Gateway) Mount(mux *http.ServeMux) {
	mux.HandleFunc("GET /health", g.serveHealth)
	mux.HandleFunc("POST /rpc", g.serveRPC)
	mux.HandleFunc("GET /rpc", g.serveRPC)
}

// health names no rpcProtocolVersion, which each client would hold against its own.
type health struct {
	OK      bool   `json:"ok"`
	Service string `json:"service"`
	Version string `json:"version"`
	// InstanceID spares a long-lived client a probe before every call. Leases
	// outlive a relay and work through any replica, so all are one instance.
	InstanceID string `json:"instanceId"`
}

func (g *Gateway) serveHealth(w http.ResponseWriter, _ *http.Request) {
	protocol.WriteJSON(w, http.StatusOK, health{OK: true, Service: "device-relay", Version: g.config.Version, InstanceID: "device-relay"})
}

// exchange is one call on /rpc. Exchanges are reused for their buffers.
type exchange struct {
	*Gateway
	request
	http *http.Request
	out  *responder
	// id is the relay's name for the call, in errors and in both sides' logs.
	id     string
	caller auth.Principal
	// lease is the call's lease, once that is known.
	lease *leasing.Lease
	// forwarded is set once a host may have heard of the call; failed, if it says so.
	forwarded, failed bool
	// body holds the request as sent, then as rebuilt, then progress on its way out.
	// reply holds what the host sends.
	body, reply []byte
	// bodyShare and replyShare are what those two have taken of their budgets.
	bodyShare, replyShare share
}

func (g *Gateway) serveRPC(w http.ResponseWriter, r *http.Request) {
	started := time.Now()
	x := g.exchanges.Get().(*exchange) // the pool holds nothing else
	x.Gateway, x.http, x.out, x.id = g, r, &responder{w: w}, w.Header().Get(protocol.HeaderRequestID)
	defer x.recycle()
	if err := x.serve(); err != nil {
		x.failed = true
		x.fail(err)
	}
	written := x.out.close()
	if x.caller.TokenID != "" && x.command.Name != "" {
		g.config.Metrics.Command(x.command.Name, time.Since(started), x.failed)
		g.config.Metrics.Bytes(metrics.RPC, int64(len(x.text))+written)
	}
}

func (x *exchange) recycle() {
	x.out.close() // also after a panic
	x.bodyShare.release()
	x.replyShare.release()
	x.replyBuffers.put(x.reply)
	if pool := &x.exchanges; cap(x.body) <= smallReply && len(x.text) <= smallBody {
		*x = exchange{request: x.emptied(), body: x.body[:0]}
		pool.Put(x)
	}
}

// serve answers the call, unless it returns an error.
func (x *exchange) serve() error {
	if err := x.receive(); err != nil {
		// Otherwise the server would wait for the rest of the body before it answers.
		x.out.w.Header().Set("Connection", "close")
		return err
	}
	if err := x.read(x.body); err != nil {
		return err
	}
	var err error
	// Nothing that is kept may be a part of the request's text, which it would keep too.
	if x.caller, err = x.config.Auth.Caller(x.http, &auth.RPC{Token: strings.Clone(x.token), Body: x.body}); err != nil {
		return err
	}
	if err := x.adoptTenant(); err != nil {
		return err
	}
	if x.refused != nil {
		return x.refused
	}
	inFlight := share{of: x.commands, key: x.caller.Tenant}
	if x.command.Is(protocol.AtRelay) {
		inFlight.of = x.leaseCalls
	}
	if !inFlight.grow(1) {
		return errTooManyRequests(inFlight.of.perKey)
	}
	defer inFlight.release()

	ctx, stop := x.config.Auth.Watch(x.http.Context(), x.caller)
	defer stop()
	return causeOf(ctx, x.dispatch(ctx))
}

func (x *exchange) dispatch(ctx context.Context) error {
	switch x.command.Name {
	case protocol.CommandAllocate:
		return x.allocate(ctx)
	case protocol.CommandHeartbeat:
		return x.heartbeat(ctx)
	case protocol.CommandRelease:
		return x.release(ctx)
	}
	deadline := time.Now().Add(x.waitOr(commandWait))
	if err := x.admit(ctx, deadline); err != nil {
		return err
	}
	switch {
	case x.command.Name == protocol.CommandDevices:
		return x.listDevices(ctx)
	case x.lease == nil:
		return x.answerWithoutLease()
	case x.command.Name == protocol.CommandTakeover:
		return x.takeover(ctx)
	}
	return x.execute(ctx, deadline)
}

// causeOf replaces the error of work that ctx cut short with the reason for that.
func causeOf(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// fail answers with err, and records it if it is a refusal.
func (x *exchange) fail(err error) {
	if errors.Is(context.Cause(x.http.Context()), context.Canceled) {
		// Nobody is left to tell, and an end notice must not be spent on nobody.
		return
	}
	failure := refusal.Of(x.tellEnd(err))
	level := slog.LevelInfo
	switch {
	case x.caller.TokenID == "" || failure.Status == http.StatusTooManyRequests:
		level = slog.LevelDebug // a flood must not fill the log
	case failure.Code == protocol.CodeCommandFailed:
		level = slog.LevelWarn
	}
	x.config.Logger.Log(x.http.Context(), level, "a call failed", "request", x.id, "command", x.command.Name,
		"tenant", x.caller.Tenant, "lease", x.handle(), "reason", failure.Reason, "error", loggable(err, failure))
	if !x.forwarded {
		x.record(failure)
	}
	x.answerError(failure)
}

// loggable is err, unless its words may be the caller's own.
func loggable(err error, failure *protocol.Error) any {
	if failure.Code == protocol.CodeCommandFailed {
		return err
	}
	return failure.Code
}

func (x *exchange) record(failure *protocol.Error) {
	event := refusal.Event(x.caller, failure, x.id)
	if x.lease != nil {
		event.Lease, event.Run = x.lease.Handle, x.lease.Run
	}
	if x.command.Name != "" {
		event.Detail = x.command.Name + ", " + event.Detail
	}
	x.config.Broker.Record(event)
}

func (x *exchange) handle() string {
	if x.lease == nil {
		return ""
	}
	return x.lease.Handle
}
