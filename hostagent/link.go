package hostagent

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/call"
	"github.com/device-relay/device-relay/protocol/tunnel"
)

const (
	// quickRetry is the longest pause between dials, so a relay that returns has
	// its hosts back within about a second, and spread over that second.
	quickRetry = time.Second
	// slowRetry is for refusals that last until a person acts.
	slowRetry = 30 * time.Second
	// remindEvery is how often a failure that has not changed is logged again.
	remindEvery = 10 * time.Minute
	// firstScanWait is how long the first report waits for the devices to be known.
	firstScanWait = time.Minute
	// farewellWait is how long a stopping host waits to hear that its last report arrived.
	farewellWait = 2 * time.Second
)

// link keeps the host connected to its relay.
type link struct {
	*agent
	logger *slog.Logger
	relay  *relay
	calls  *call.Server
	// enrolment is replaced when the relay renews the credential.
	enrolment atomic.Pointer[Enrolment]
}

func newLink(a *agent, r *relay) *link {
	return &link{agent: a, logger: a.config.Logger, relay: r}
}

// Run joins, then dials for ever.
func (l *link) Run(ctx context.Context) error {
	l.calls = call.NewServer(call.ServerConfig{Logger: l.logger, Handle: l.leases.handleCall})
	defer l.calls.Close()
	retry := retrier{logger: l.logger}
	for l.enrolment.Load() == nil {
		enrolment, err := l.relay.enrol(ctx, l.config)
		switch refusal := protocol.AsError(err); {
		case err == nil:
			l.enrolment.Store(&enrolment)
		case !refusal.Retriable && refusal.Reason != protocol.ReasonVersionMismatch:
			return err
		case !retry.wait(ctx, refusal):
			return nil
		}
	}
	l.awaitFirstScan(ctx)
	for {
		failure := l.connect(ctx, &retry)
		if failure.Reason == protocol.ReasonHostRemoved {
			return &protocol.Error{Code: protocol.CodeUnauthorized, Message: "this host was removed from the pool", Hint: joinHint}
		}
		if !retry.wait(ctx, failure) {
			return nil
		}
	}
}

// awaitFirstScan keeps a host that has just started from looking empty, which
// would fail the requests that are waiting for its devices.
func (l *link) awaitFirstScan(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, firstScanWait)
	defer cancel()
	if _, err := l.listing.await(ctx); err != nil {
		return
	}
	select {
	case <-l.devices.Scanned():
	case <-ctx.Done():
	}
}

// connect serves one tunnel, and says why it could not be had or has ended.
func (l *link) connect(ctx context.Context, retry *retrier) *protocol.Error {
	enrolment := l.enrolment.Load()
	session, err := l.relay.dial(ctx, protocol.RouteCalls, enrolment.Credential, tunnel.DialConfig{Lane: tunnel.Calls})
	if err != nil {
		refusal := protocol.AsError(err)
		if refusal.Code == protocol.CodeUnauthorized {
			refusal.Hint = "If --relay is right, this host must join again. " + joinHint
		}
		return refusal
	}
	var parts sync.WaitGroup
	defer parts.Wait()
	defer session.Close()
	control, err := session.Open(ctx)
	if err != nil {
		return lost(err)
	}
	parts.Go(func() { l.calls.Serve(session) })
	parts.Go(func() { l.keepBulk(session) })
	parts.Go(func() {
		l.report(ctx, control)
		if ctx.Err() != nil {
			_ = session.Close()
		}
	})
	began := time.Now()
	for first := true; ; first = false {
		var message protocol.RelayMessage
		if err := control.Receive(&message); err != nil {
			if time.Since(began) > quickRetry && !first {
				retry.hasten()
			}
			return lost(session.Err(), err)
		}
		if message.Goodbye != nil {
			return dismissed(*message.Goodbye)
		}
		if first {
			retry.reset()
			l.logger.Info("connected to the relay", "relay", l.relay.url, "host", enrolment.Name)
		}
		l.obey(message)
	}
}

func (l *link) obey(message protocol.RelayMessage) {
	if message.Assigned != nil {
		l.leases.reconcile(*message.Assigned)
	}
	if message.Credential != "" {
		renewed := *l.enrolment.Load()
		renewed.Credential = message.Credential
		l.enrolment.Store(&renewed)
		if err := renewed.store(l.config.StateDir); err != nil {
			l.logger.Error("could not store the renewed credential; after a restart this host may have to join again", "error", err)
		}
	}
}

// report sends the host's state whenever it changes. When ctx ends it goes on
// until the relay has taken the last leases back, so that their holders hear why.
func (l *link) report(ctx context.Context, control *tunnel.Stream) {
	var sent protocol.HostMessage
	var farewell <-chan time.Time
	for stop := ctx.Done(); ; {
		if state := l.state(); !reflect.DeepEqual(state, sent) {
			message := state
			if reflect.DeepEqual(state.Inventory, sent.Inventory) {
				message.Inventory = nil
			}
			if sent = state; control.Send(message) != nil {
				_ = control.Close()
				return
			}
		}
		if farewell != nil && len(sent.Leases) == 0 {
			return
		}
		select {
		case <-l.changed:
		case <-l.devices.Changed():
		case <-stop:
			stop, farewell = nil, time.After(farewellWait)
		case <-farewell:
			return
		case <-control.Done():
			return
		}
	}
}

// lost words the end of a tunnel by the first cause that is known.
func lost(causes ...error) *protocol.Error {
	return &protocol.Error{
		Reason: "TUNNEL_LOST", Retriable: true, Message: fmt.Sprintf("lost the tunnel to the relay: %v", cmp.Or(causes...)),
	}
}

func dismissed(goodbye protocol.Goodbye) *protocol.Error {
	failure := &protocol.Error{Reason: string(goodbye.Reason), Message: "the relay closed the tunnel: " + goodbye.Message}
	switch goodbye.Reason {
	case protocol.GoodbyeRemoved:
		failure.Reason = protocol.ReasonHostRemoved
	case protocol.GoodbyeRestarting, protocol.GoodbyeReplaced:
		// If another machine has the credential, the next dial is refused and says so.
		failure.Retriable = true
	}
	return failure
}

// retrier spaces attempts, and logs each kind of failure once rather than each time.
type retrier struct {
	logger *slog.Logger
	// logged holds when each kind of failure was last logged.
	logged map[failureKind]time.Time
	// soon shortens the next pause.
	soon bool
}

type failureKind struct {
	status int
	reason string
}

func (r *retrier) reset()  { r.logged = nil }
func (r *retrier) hasten() { r.soon = true }

// wait pauses after a failure, and reports whether to try again.
func (r *retrier) wait(ctx context.Context, failure *protocol.Error) bool {
	if ctx.Err() != nil {
		return false
	}
	if kind := (failureKind{failure.Status, failure.Reason}); time.Since(r.logged[kind]) > remindEvery {
		if r.logged == nil {
			r.logged = map[failureKind]time.Time{}
		}
		r.logged[kind] = time.Now()
		logger := r.logger
		if failure.Hint != "" {
			logger = logger.With("next", failure.Hint)
		}
		logger.Warn(failure.Message + "; trying again")
	}
	pause := longestPause(failure)
	if r.soon {
		pause, r.soon = pause/5, false
	}
	return sleep(ctx, pause/10+rand.N(pause*9/10))
}

func longestPause(failure *protocol.Error) time.Duration {
	switch {
	case failure.Reason == protocol.ReasonHostDuplicate, failure.Reason == protocol.ReasonVersionMismatch,
		failure.Reason == string(protocol.GoodbyeRefused), failure.Code == protocol.CodeUnauthorized:
		return slowRetry
	case failure.Status == http.StatusTooManyRequests, failure.Reason == reasonCertificate:
		return 5 * quickRetry
	}
	// A proxy in front answers in many ways while the relay is down.
	return quickRetry
}

// sleep reports whether it slept for all of pause.
func sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(pause):
		return true
	}
}
