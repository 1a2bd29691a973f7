package hub

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
)

// RoutePeerTunnel is where [Hub.ServePeer] is mounted.
const RoutePeerTunnel = protocol.RoutePeer + "tunnel"

const (
	// headerLane is "bulk" on a replica's bulk tunnel.
	headerLane = "X-Device-Relay-Lane"
	// headerBulkOf names the host whose own bulk tunnel a replica passes on.
	headerBulkOf = "X-Device-Relay-Bulk-Of"

	peerDialTimeout = 5 * time.Second
	// peerRedial is how long a failed dial stands for further ones.
	peerRedial = 250 * time.Millisecond
	// hopTimeout limits the talk before a stream is spliced.
	hopTimeout = 10 * time.Second
)

// hopRequest starts a stream between replicas. After a hopReply that is Found,
// the stream leads to the host, on the same lane.
type hopRequest struct {
	HostID string `json:"hostId"`
}

type hopReply struct {
	Found    bool   `json:"found"`
	Instance string `json:"instance,omitzero"`
}

type peerKey struct {
	url  string
	lane tunnel.Lane
}

// peer is a tunnel to another replica. Its fields are set before dialled is closed.
type peer struct {
	dialled chan struct{}
	session *tunnel.Session
	err     error
}

func (h *Hub) openThrough(ctx context.Context, key peerKey, hostID string) (*tunnel.Stream, string, error) {
	session, err := h.peerSession(ctx, key)
	if err != nil {
		return nil, "", err
	}
	stream, err := session.Open(ctx)
	if err != nil {
		return nil, "", err
	}
	var reply hopReply
	if err := ask(ctx, stream, hopRequest{HostID: hostID}, &reply); err != nil {
		return nil, "", err
	}
	if !reply.Found {
		_ = stream.Close()
		return nil, "", errAbsent
	}
	return stream, reply.Instance, nil
}

// peerSession returns the tunnel to a replica. All who need it share one dial.
func (h *Hub) peerSession(ctx context.Context, key peerKey) (*tunnel.Session, error) {
	h.mu.Lock()
	if h.ctx.Err() != nil {
		h.mu.Unlock()
		return nil, errClosed
	}
	p := h.peers[key]
	if p == nil {
		p = &peer{dialled: make(chan struct{})}
		h.peers[key] = p
		h.group.Go(func() { h.dialPeer(key, p) })
	}
	h.mu.Unlock()
	select {
	case <-p.dialled:
		return p.session, p.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (h *Hub) dialPeer(key peerKey, p *peer) {
	ctx, cancel := context.WithTimeout(h.ctx, peerDialTimeout)
	defer cancel()
	header := http.Header{}
	if key.lane == tunnel.Bulk {
		header.Set(headerLane, "bulk")
	}
	forget := func() { delete(h.peers, key) }
	p.session, p.err = tunnel.Dial(ctx, tunnel.DialConfig{
		URL: peerTunnelURL(key.url), Header: header, Client: h.config.PeerClient, Lane: key.lane, Peer: true,
	})
	if p.err == nil {
		p.err = h.track(p.session, func() {}, forget)
	}
	close(p.dialled)
	if p.err == nil || h.ctx.Err() != nil {
		return
	}
	h.config.Logger.Warn("cannot reach another replica; check its --advertise-url", "url", key.url, "error", p.err)
	select {
	case <-time.After(peerRedial):
	case <-h.ctx.Done():
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	forget()
}

func peerTunnelURL(peerURL string) string { return strings.TrimSuffix(peerURL, "/") + RoutePeerTunnel }

// ServePeer accepts a tunnel from another replica, which the caller has
// authenticated. It leads only to hosts that are here, so there is one hop at most.
func (h *Hub) ServePeer(w http.ResponseWriter, r *http.Request) {
	if hostID := r.Header.Get(headerBulkOf); hostID != "" {
		if !h.acceptBulk(w, r, hostID) {
			protocol.WriteError(w, noCallsTunnel())
		}
		return
	}
	lane := tunnel.Calls
	if r.Header.Get(headerLane) == "bulk" {
		lane = tunnel.Bulk
	}
	session, err := tunnel.Accept(w, r, tunnel.AcceptConfig{Lane: lane, Inbound: tunnel.MaxPeerStreams})
	if err != nil {
		h.config.Logger.Warn("cannot accept another replica's tunnel", "error", err)
		return
	}
	_ = h.track(session, func() {
		h.group.Go(func() {
			for stream, err := session.Accept(); err == nil; stream, err = session.Accept() {
				h.group.Go(func() { h.hop(stream, lane) })
			}
		})
	}, func() {})
}

func (h *Hub) hop(near *tunnel.Stream, lane tunnel.Lane) {
	defer near.Close()
	ctx, cancel := context.WithTimeout(h.ctx, hopTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = near.Close() })
	var request hopRequest
	if near.Receive(&request) != nil {
		return
	}
	far, instance, err := h.openHere(ctx, request.HostID, lane)
	// If this fails, so does the copying.
	_ = near.Send(hopReply{Found: err == nil, Instance: instance})
	if err != nil {
		return
	}
	stop()
	h.group.Go(func() { pour(far, near) })
	pour(near, far)
}

// pour copies from until it ends, and passes the end on. If to has ended first, the
// rest is dropped, so that what to had sent can still get through the other way.
func pour(to, from *tunnel.Stream) {
	if _, err := io.Copy(to, from); err != nil {
		_, _ = io.Copy(io.Discard, from)
	}
	_ = to.Close()
}

// forwardBulk passes a host's websocket to the replica that has its calls tunnel.
func (h *Hub) forwardBulk(w http.ResponseWriter, r *http.Request, hostID, peerURL string) {
	fail := func(w http.ResponseWriter, _ *http.Request, err error) {
		h.config.Logger.Warn("cannot pass a bulk tunnel to another replica", "host", hostID, "url", peerURL, "error", err)
		protocol.WriteError(w, noCallsTunnel())
	}
	target, err := url.Parse(peerTunnelURL(peerURL))
	if err != nil {
		fail(w, r, err)
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(h.ctx, cancel)()
	// A replica that is frozen would otherwise hold the host's dial.
	timer := time.AfterFunc(peerDialTimeout, cancel)
	defer timer.Stop()
	proxy := httputil.ReverseProxy{
		Transport: h.config.PeerClient.Transport,
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL, p.Out.Host = target, ""
			p.Out.Header.Del("Authorization")
			p.Out.Header.Set(headerBulkOf, hostID)
		},
		ModifyResponse: func(*http.Response) error {
			timer.Stop()
			return nil
		},
		ErrorHandler: fail,
		ErrorLog:     slog.NewLogLogger(h.config.Logger.Handler(), slog.LevelDebug),
	}
	proxy.ServeHTTP(w, r.WithContext(ctx))
}
