// Package hub holds a replica's tunnels, and reaches any host of the pool: down its
// own tunnel, or through the replica that has it.
package hub

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/call"
	"github.com/device-relay/device-relay/protocol/tunnel"
)

const (
	// controlWait is how long a host may take to open its control stream.
	controlWait = 10 * time.Second
	// locateWait is how long a bulk tunnel waits for news of its calls tunnel.
	locateWait = 5 * time.Second
)

var (
	errAbsent = errors.New("the host has no tunnel here")
	errClosed = errors.New("the relay is stopping")
)

// Config configures a [Hub].
type Config struct {
	Logger *slog.Logger
	// Locate returns the URL of another replica that has the host's tunnel, or "".
	Locate func(hostID string) (peerURL string)
	// PeerClient reaches other replicas, and authenticates itself.
	PeerClient *http.Client
}

// Hub is the registry of tunnels.
type Hub struct {
	config Config
	calls  *call.Client
	ctx    context.Context
	cancel context.CancelFunc
	group  sync.WaitGroup

	mu sync.RWMutex // guards the maps and the fields of their values
	// hosts has each host's open connections. The last is used; one before it serves
	// again if that ends, as when the broker has chosen the other of two that raced.
	hosts map[string][]*host
	peers map[peerKey]*peer
	// sessions is every open tunnel, including those replaced and those of replicas.
	sessions map[*tunnel.Session]struct{}
}

// host is one connection of a host agent. Its bulk tunnel ends with its calls tunnel.
type host struct {
	instance    string
	calls, bulk *tunnel.Session
}

// New returns an empty hub.
func New(config Config) *Hub {
	h := &Hub{config: config, hosts: map[string][]*host{}, peers: map[peerKey]*peer{}, sessions: map[*tunnel.Session]struct{}{}}
	h.ctx, h.cancel = context.WithCancel(context.Background())
	h.calls = call.NewClient(func(ctx context.Context, hostID string) (*tunnel.Stream, string, error) {
		return h.open(ctx, hostID, tunnel.Calls)
	})
	return h
}

// Close closes every tunnel. Requests that wait for a host fail.
func (h *Hub) Close() {
	h.mu.Lock()
	h.cancel()
	for session := range h.sessions {
		h.group.Go(func() { _ = session.Close() })
	}
	h.mu.Unlock()
	h.calls.Close()
	h.group.Wait()
}

// track has Close close session. Under mu it runs added now, and removed after the end.
func (h *Hub) track(session *tunnel.Session, added, removed func()) error {
	h.mu.Lock()
	if h.ctx.Err() != nil {
		h.mu.Unlock()
		return errors.Join(errClosed, session.Close())
	}
	defer h.mu.Unlock()
	h.sessions[session] = struct{}{}
	added()
	session.AfterEnd(func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.sessions, session)
		removed()
	})
	return nil
}

// AcceptCalls turns a host's authenticated request into its calls tunnel, and
// returns that with the control stream. New calls go down it at once; closing an
// older tunnel of the host is up to the caller. On failure the request is answered.
func (h *Hub) AcceptCalls(w http.ResponseWriter, r *http.Request, hostID string) (*tunnel.Session, *tunnel.Stream, error) {
	session, err := tunnel.Accept(w, r, tunnel.AcceptConfig{Lane: tunnel.Calls, Inbound: 1})
	if err != nil {
		return nil, nil, err
	}
	timer := time.AfterFunc(controlWait, func() { _ = session.Close() })
	control, err := session.Accept()
	if !timer.Stop() {
		return nil, nil, fmt.Errorf("the host opened no control stream within %v", controlWait)
	}
	if err != nil {
		return nil, nil, err
	}
	entry := &host{instance: r.Header.Get(protocol.HeaderInstance), calls: session}
	err = h.track(session, func() { h.hosts[hostID] = append(h.hosts[hostID], entry) }, func() {
		h.hosts[hostID] = slices.DeleteFunc(h.hosts[hostID], func(other *host) bool { return other == entry })
		if len(h.hosts[hostID]) == 0 {
			delete(h.hosts, hostID)
		}
	})
	if err != nil {
		return nil, nil, err
	}
	return session, control, nil
}

// newest returns the host's connection, or nil. It needs mu.
func (h *Hub) newest(hostID string) *host {
	if open := h.hosts[hostID]; len(open) > 0 {
		return open[len(open)-1]
	}
	return nil
}

// ServeBulk turns a host's authenticated request into its bulk tunnel. If another
// replica has the calls tunnel, it passes the websocket there until that ends.
func (h *Hub) ServeBulk(w http.ResponseWriter, r *http.Request, hostID string) {
	ctx, cancel := context.WithTimeout(r.Context(), locateWait)
	defer cancel()
	for retry := (call.Backoff{}); retry.Wait(ctx) == nil && h.ctx.Err() == nil; {
		if h.acceptBulk(w, r, hostID) {
			return
		}
		if peerURL := h.locate(hostID); peerURL != "" {
			h.forwardBulk(w, r, hostID, peerURL)
			return
		}
	}
	protocol.WriteError(w, noCallsTunnel())
}

// acceptBulk reports whether the host is here, and so whether it answered.
func (h *Hub) acceptBulk(w http.ResponseWriter, r *http.Request, hostID string) bool {
	h.mu.RLock()
	entry := h.newest(hostID)
	h.mu.RUnlock()
	if entry == nil {
		return false
	}
	session, err := tunnel.Accept(w, r, tunnel.AcceptConfig{Lane: tunnel.Bulk, Beside: entry.calls})
	if err != nil {
		h.config.Logger.Warn("cannot accept a bulk tunnel", "host", hostID, "error", err)
		return true
	}
	var older *tunnel.Session
	untie := entry.calls.AfterEnd(func() { _ = session.Close() })
	_ = h.track(session, func() { older, entry.bulk = entry.bulk, session }, func() {
		untie()
		if entry.bulk == session {
			entry.bulk = nil
		}
	})
	if older != nil {
		_ = older.Close()
	}
	return true
}

func noCallsTunnel() *protocol.Error {
	return &protocol.Error{
		Code: protocol.CodeCommandFailed, Reason: call.ReasonHostOffline, Retriable: true,
		Message: "The relay has no calls tunnel of this host to put a bulk tunnel beside",
		Hint:    "The host agent dials both again by itself.",
	}
}

// Call runs a command on a host, at most once. It resumes through dropped tunnels
// and lost replicas while ctx lasts; see [call.Client.Call].
func (h *Hub) Call(ctx context.Context, hostID string, command *protocol.Call) (*call.Reply, error) {
	return h.calls.Call(ctx, hostID, command)
}

// Bulk starts a stream on a host's bulk tunnel, which the end of ctx closes. It
// tries for [call.OfflineWait], besides the time that the host spends on its reply;
// every request is safe to repeat. A reply's Error is returned as the error.
func (h *Hub) Bulk(ctx context.Context, hostID string, request protocol.BulkRequest) (*tunnel.Stream, protocol.BulkReply, error) {
	deadline := time.Now().Add(call.OfflineWait)
	for retry := (call.Backoff{}); retry.Wait(ctx) == nil; {
		patience, cancel := context.WithDeadline(ctx, deadline)
		stream, _, err := h.open(patience, hostID, tunnel.Bulk)
		cancel()
		if err != nil {
			break
		}
		var reply protocol.BulkReply
		left := time.Until(deadline)
		switch err = ask(ctx, stream, request, &reply); {
		case errors.Is(err, tunnel.ErrBadMessage):
			return nil, protocol.BulkReply{}, fmt.Errorf("bulk request to host %s: %w", hostID, err)
		case err != nil:
			deadline = time.Now().Add(left)
		case reply.Error != nil:
			_ = stream.Close()
			return nil, reply, reply.Error
		default:
			go closeWith(ctx, stream)
			return stream, reply, nil
		}
	}
	if err := ctx.Err(); err != nil {
		return nil, protocol.BulkReply{}, err
	}
	return nil, protocol.BulkReply{}, call.HostOffline()
}

// ask sends a stream's first message and reads the answer. A failure closes the stream.
func ask(ctx context.Context, stream *tunnel.Stream, question, answer any) error {
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	defer stop()
	err := stream.Send(question)
	if err == nil {
		err = stream.Receive(answer)
	}
	if err != nil {
		_ = stream.Close()
	}
	return err
}

// closeWith leaves nothing behind on a ctx that outlives the stream.
func closeWith(ctx context.Context, stream *tunnel.Stream) {
	select {
	case <-ctx.Done():
		_ = stream.Close()
	case <-stream.Done():
	}
}

// open opens a stream to a host, wherever it is, waiting for as long as ctx lasts.
// It polls, because news of a host on another replica comes by no event.
func (h *Hub) open(ctx context.Context, hostID string, lane tunnel.Lane) (*tunnel.Stream, string, error) {
	for retry := (call.Backoff{}); h.ctx.Err() == nil; {
		if err := retry.Wait(ctx); err != nil {
			return nil, "", err
		}
		stream, instance, err := h.openHere(ctx, hostID, lane)
		if errors.Is(err, errAbsent) {
			if peerURL := h.locate(hostID); peerURL != "" {
				stream, instance, err = h.openThrough(ctx, peerKey{peerURL, lane}, hostID)
			}
		}
		if err == nil {
			return stream, instance, nil
		}
	}
	return nil, "", errClosed
}

func (h *Hub) openHere(ctx context.Context, hostID string, lane tunnel.Lane) (*tunnel.Stream, string, error) {
	var entry host
	h.mu.RLock()
	if known := h.newest(hostID); known != nil {
		entry = *known
	}
	h.mu.RUnlock()
	session := entry.calls
	if lane == tunnel.Bulk {
		session = entry.bulk
	}
	if session == nil {
		return nil, "", errAbsent
	}
	stream, err := session.Open(ctx)
	return stream, entry.instance, err
}

func (h *Hub) locate(hostID string) string {
	if h.config.Locate == nil {
		return ""
	}
	return h.config.Locate(hostID)
}
