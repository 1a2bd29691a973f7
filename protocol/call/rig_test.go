package call

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/test/simnet"
)

func TestMain(m *testing.M) {
	// The codecs make their channels on first use, which must not be on a simulated clock.
	_, _ = decoder().DecodeAll(encoder().EncodeAll([]byte("x"), nil), nil)
	goleak.VerifyTestMain(m)
}

var wan = simnet.Shape{Delay: 25 * time.Millisecond}

type handler = func(context.Context, *protocol.Call, *Writer) error

// rig is a relay and a host that redials, on the simulated clock.
type rig struct {
	t       *testing.T
	network *simnet.Network
	client  *Client
	handle  handler

	mu     sync.Mutex // guards the following
	server *Server
	// serve replaces the server, for a host that misbehaves.
	serve    func(*tunnel.Session)
	boots    int
	offline  bool
	session  *tunnel.Session
	instance string
	opened   int
	runs     map[string]int
}

func newRig(t *testing.T, shape simnet.Shape, handle handler) *rig {
	t.Helper()
	r := &rig{t: t, handle: handle, runs: map[string]int{}}
	r.network = simnet.Serve(t, shape, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if session, err := tunnel.Accept(w, request, tunnel.AcceptConfig{}); err == nil {
			r.locked(func() { r.session, r.instance = session, request.Header.Get(protocol.HeaderInstance) })
		}
	}))
	r.client = NewClient(r.open)
	r.boot()
	go r.dial()
	t.Cleanup(func() {
		r.client.Close()
		r.server.Close()
	})
	return r
}

func (r *rig) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

// boot starts a run of the host agent.
func (r *rig) boot() {
	server := NewServer(ServerConfig{Logger: slog.New(slog.DiscardHandler), Handle: func(ctx context.Context, c *protocol.Call, w *Writer) error {
		r.locked(func() { r.runs[c.ID]++ })
		return r.handle(ctx, c, w)
	}})
	r.locked(func() { r.server, r.serve, r.boots = server, server.Serve, r.boots+1 })
}

func (r *rig) dial() {
	for ctx := r.t.Context(); ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		r.mu.Lock()
		offline, serve, header := r.offline, r.serve, http.Header{protocol.HeaderInstance: {strconv.Itoa(r.boots)}}
		r.mu.Unlock()
		if offline {
			continue
		}
		limit, cancel := context.WithTimeout(ctx, 5*time.Second)
		session, err := tunnel.Dial(limit, tunnel.DialConfig{URL: "http://relay", Client: r.network.Client, Header: header})
		if cancel(); err == nil {
			serve(session)
		}
	}
}

func (r *rig) open(ctx context.Context, _ string) (*tunnel.Stream, string, error) {
	for retry := (Backoff{}); retry.Wait(ctx) == nil; {
		r.mu.Lock()
		session, instance := r.session, r.instance
		r.mu.Unlock()
		if session == nil {
			continue
		}
		if stream, err := session.Open(ctx); err == nil {
			r.locked(func() { r.opened++ })
			return stream, instance, nil
		}
	}
	return nil, "", ctx.Err()
}

// away keeps the host off the relay for a time.
func (r *rig) away(d time.Duration) {
	r.locked(func() { r.offline = true })
	r.network.Cut()
	time.Sleep(d)
	r.locked(func() { r.offline = false })
}

type outcome struct {
	body []byte
	err  error
}

func (r *rig) start(ctx context.Context, c protocol.Call) <-chan outcome {
	result := make(chan outcome, 1)
	go func() {
		reply, err := r.client.Call(ctx, "mac", &c)
		if err != nil {
			result <- outcome{err: err}
			return
		}
		defer reply.Close()
		body, err := io.ReadAll(reply)
		result <- outcome{body, err}
	}()
	return result
}

func (r *rig) call(id string) <-chan outcome { return r.start(r.t.Context(), protocol.Call{ID: id}) }

func (r *rig) wantBody(got outcome, want []byte) {
	r.t.Helper()
	if got.err != nil || !bytes.Equal(got.body, want) {
		r.t.Errorf("got %d bytes %.40q and %v, want %d bytes %.40q", len(got.body), got.body, got.err, len(want), want)
	}
}

func (r *rig) wantReason(err error, reason string) {
	r.t.Helper()
	if e, ok := errors.AsType[*protocol.Error](err); !ok || e.Reason != reason || e.Retriable != (reason == ReasonHostOffline) {
		r.t.Errorf("got %#v, want %s", err, reason)
	}
}

func (r *rig) wantRuns(id string, want int) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.runs[id] != want {
		r.t.Errorf("%s ran %d times, want %d", id, r.runs[id], want)
	}
}

// wantNothingKeptAfter checks that neither end holds anything after a time.
func (r *rig) wantNothingKeptAfter(d time.Duration) {
	r.t.Helper()
	time.Sleep(d)
	r.server.mu.Lock()
	defer r.server.mu.Unlock()
	r.client.mu.Lock()
	defer r.client.mu.Unlock()
	if s := r.server; len(s.records) != 0 || s.kept.Load() != 0 || s.running.Load() != 0 || len(r.client.pools) != 0 {
		r.t.Errorf("left: %d records, %d bytes, %d handlers, %d pools", len(s.records), s.kept.Load(), s.running.Load(), len(r.client.pools))
	}
}

// text is size bytes that compress to about a third.
func text(seed uint64, size int) []byte {
	random, body := rand.New(rand.NewPCG(seed, 0)), []byte{}
	for len(body) < size {
		body = strconv.AppendUint(append(body, `},{"label":`...), random.Uint64()>>30, 10)
	}
	return body[:size]
}

// answerAfter is a command that takes a time, and answers with its id.
func answerAfter(d time.Duration) handler {
	return func(ctx context.Context, c *protocol.Call, w *Writer) error {
		select {
		case <-time.After(d):
		case <-ctx.Done():
			return ctx.Err()
		}
		_, err := io.WriteString(w, c.ID)
		return err
	}
}
