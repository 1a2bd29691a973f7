package relay

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/oklog/run"

	"github.com/device-relay/device-relay/protocol"
)

// Limits on callers' connections.
const (
	headerTimeout = 10 * time.Second
	maxHeaderSize = 64 << 10
	// bodyTimeout holds on routes that set none of their own, as /rpc and uploads do.
	bodyTimeout = time.Minute
	// idleTimeout outlasts a load balancer's usual 60 s, or it would reuse a closed connection.
	idleTimeout = 2 * time.Minute
)

const (
	// lameDuck lets requests that a load balancer has sent already arrive.
	lameDuck = 500 * time.Millisecond
	// lastWords is the time for telling callers that their requests were cut short.
	lastWords = time.Second
)

// Run serves until ctx ends, and then finishes the commands in flight.
func (s *Server) Run(ctx context.Context) error {
	defer s.close()
	requests, cutShort := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cutShort(nil)
	server := &http.Server{
		Handler:           s.routes(),
		ReadHeaderTimeout: headerTimeout, ReadTimeout: bodyTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderSize,
		BaseContext: func(net.Listener) context.Context { return requests },
		// Mostly port scanners' failed TLS handshakes.
		ErrorLog: slog.NewLogLogger(s.config.Logger.Handler(), slog.LevelDebug),
	}

	// The first to return stops all, in the order in which they are added.
	var group run.Group
	add := func(part func(context.Context) error) {
		partCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		group.Add(func() error { return part(partCtx) }, func(error) { cancel() })
	}
	add(func(part context.Context) error {
		select {
		case <-ctx.Done():
		case <-part.Done():
		}
		return nil
	})
	add(s.admin.Run) // its event streams would hold up the drain
	add(s.watchForCutOff)
	group.Add(func() error { return server.Serve(s.local) }, func(error) {})
	group.Add(func() error { return server.Serve(s.public) }, func(error) { s.drain(server, cutShort) })
	add(s.files.Run)
	add(s.auth.Run)
	add(s.broker.Run)
	err := group.Run()
	s.config.Logger.Info("the relay has stopped")
	return err
}

// drain finishes the requests in flight and sends the hosts away.
func (s *Server) drain(server *http.Server, cutShort context.CancelCauseFunc) {
	s.config.Logger.Info("stopping; commands in flight may finish", "grace", s.config.ShutdownGrace)
	s.stopping.Store(true)
	grace, cancel := context.WithTimeout(context.Background(), s.config.ShutdownGrace)
	defer cancel()

	if len(s.broker.Replicas()) > 1 {
		s.files.HandOver(grace)
		_ = s.public.Close()
		// Hosts move to the other replicas at once, and commands follow them there.
		s.hosts.close()
		time.Sleep(lameDuck)
		// Waiters are told to try again, before the end of the grace would leave them unsure.
		end, _ := grace.Deadline()
		defer time.AfterFunc(time.Until(end)-lastWords, s.broker.StopWaiting).Stop()
	} else {
		// With the listener closed, nobody can release a device for those who wait.
		s.broker.StopWaiting()
	}
	drained := server.Shutdown(grace)

	last, cancel := context.WithTimeout(context.Background(), lastWords)
	defer cancel()
	if errors.Is(drained, context.DeadlineExceeded) {
		cutShort(&protocol.Error{
			Status: http.StatusServiceUnavailable, Code: protocol.CodeCommandFailed, Reason: "RELAY_STOPPED",
			Message: "The relay restarted before the request finished. Its outcome is unknown, and it was not retried",
			Hint:    "The lease goes on. Look at the device before you repeat the command.",
		})
		_ = server.Shutdown(last)
	}
	_ = server.Close()
	s.files.HandOver(grace)
	s.hosts.close()
	s.hub.Close()
}
