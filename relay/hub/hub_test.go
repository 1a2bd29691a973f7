package hub_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/call"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/relay/hub"
	"github.com/device-relay/device-relay/test/simnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	hostID   = "mac"
	fileSize = 60 << 20
)

// pool is replicas named by letters, which find each other at http://<letter>, and one host.
type pool struct {
	t        *testing.T
	client   *http.Client
	hubs     map[string]*hub.Hub
	networks map[string]*simnet.Network
	// home is where the host is said to be.
	home       atomic.Value
	server     *call.Server
	runs       atomic.Int32
	peerDials  atomic.Int32
	downloaded chan error
}

func (p *pool) RoundTrip(r *http.Request) (*http.Response, error) {
	return p.networks[r.URL.Host].Client.Transport.RoundTrip(r)
}

func newPool(t *testing.T, names ...string) *pool {
	t.Helper()
	p := &pool{t: t, hubs: map[string]*hub.Hub{}, networks: map[string]*simnet.Network{}, downloaded: make(chan error, 8)}
	p.client = &http.Client{Transport: p}
	p.home.Store("")
	logger := slog.New(slog.DiscardHandler)
	for _, name := range names {
		h := hub.New(hub.Config{Logger: logger, PeerClient: p.client, Locate: func(string) string {
			if home := p.home.Load().(string); home != name && home != "" {
				return "http://" + home
			}
			return ""
		}})
		mux := http.NewServeMux()
		mux.HandleFunc(protocol.RouteCalls, func(w http.ResponseWriter, r *http.Request) { _, _, _ = h.AcceptCalls(w, r, hostID) })
		mux.HandleFunc(protocol.RouteBulk, func(w http.ResponseWriter, r *http.Request) { h.ServeBulk(w, r, hostID) })
		mux.HandleFunc(hub.RoutePeerTunnel, func(w http.ResponseWriter, r *http.Request) {
			p.peerDials.Add(1)
			h.ServePeer(w, r)
		})
		p.hubs[name], p.networks[name] = h, simnet.Serve(t, simnet.Shape{Delay: 100 * time.Microsecond}, mux)
		t.Cleanup(h.Close)
	}
	p.server = call.NewServer(call.ServerConfig{Logger: logger, Handle: func(_ context.Context, c *protocol.Call, w *call.Writer) error {
		p.runs.Add(1)
		w.Start(http.StatusOK, true)
		for _, letter := range c.Body {
			time.Sleep(time.Second)
			_, _ = w.Write([]byte{letter})
		}
		return nil
	}})
	t.Cleanup(p.server.Close)
	return p
}

func (p *pool) connect(replica, instance string) *tunnel.Session {
	p.t.Helper()
	session, err := tunnel.Dial(p.t.Context(), tunnel.DialConfig{
		URL: "http://" + replica + protocol.RouteCalls, Client: p.client, Header: http.Header{protocol.HeaderInstance: {instance}},
	})
	if err != nil {
		p.t.Fatal(err)
	}
	if _, err := session.Open(p.t.Context()); err != nil {
		p.t.Fatal(err)
	}
	go p.server.Serve(session)
	p.home.Store(replica)
	return session
}

// connectBulk serves one file of zeros, which is larger than a window.
func (p *pool) connectBulk(replica string) (*tunnel.Session, error) {
	session, err := tunnel.Dial(p.t.Context(), tunnel.DialConfig{URL: "http://" + replica + protocol.RouteBulk, Client: p.client, Lane: tunnel.Bulk})
	if err != nil {
		return nil, err
	}
	go func() {
		for stream, err := session.Accept(); err == nil; stream, err = session.Accept() {
			var request protocol.BulkRequest
			if _ = stream.Receive(&request); request.Download == nil {
				_ = stream.Send(protocol.BulkReply{Error: &protocol.Error{Code: protocol.CodeInvalidArgs, Reason: "NO_FILE"}})
			} else {
				_ = stream.Send(protocol.BulkReply{Size: fileSize})
				_, err := stream.Write(make([]byte, fileSize-request.Download.Offset))
				p.downloaded <- err
			}
			_ = stream.Close()
		}
	}()
	return session, nil
}

// spell runs a command that answers with a letter each second.
func (p *pool) spell(replica, word string) <-chan error {
	result := make(chan error, 1)
	go func() {
		reply, err := p.hubs[replica].Call(p.t.Context(), hostID, &protocol.Call{ID: word, Body: []byte(word)})
		if err == nil {
			var got []byte
			if got, err = io.ReadAll(reply); err == nil && !bytes.Equal(got, []byte(word)) {
				err = errors.New("got " + string(got))
			}
			_ = reply.Close()
		}
		result <- err
	}()
	return result
}

func (p *pool) want(err error, reason string) {
	p.t.Helper()
	if (err == nil) != (reason == "") || err != nil && protocol.AsError(err).Reason != reason {
		p.t.Fatalf("got %v, want the reason %q", err, reason)
	}
}

func TestEveryReplicaReachesTheHostOverOneTunnel(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		p := newPool(t, "a", "b")
		early := p.spell("b", "early")
		time.Sleep(5 * time.Second)
		p.connect("a", "1")
		for _, result := range []<-chan error{early, p.spell("a", "here"), p.spell("b", "one"), p.spell("b", "two")} {
			p.want(<-result, "")
		}
		if dials := p.peerDials.Load(); dials != 1 {
			t.Errorf("%d tunnels between the replicas", dials)
		}
	})
}

func TestCallFollowsItsHostFromALostReplica(t *testing.T) {
	for name, test := range map[string]struct {
		lose                   func(*simnet.Network)
		home, instance, reason string
	}{
		"killed":                {lose: (*simnet.Network).Cut, home: "c", instance: "1"},
		"frozen":                {lose: (*simnet.Network).BlackHole, home: "b", instance: "1"},
		"with a new host agent": {lose: (*simnet.Network).Cut, home: "c", instance: "2", reason: call.ReasonOutcomeUnknown},
	} {
		t.Run(name, func(t *testing.T) {
			simnet.Test(t, func(t *testing.T) {
				p := newPool(t, "a", "b", "c")
				session := p.connect("a", "1")
				result := p.spell("b", "uninterrupted")
				time.Sleep(3500 * time.Millisecond)
				test.lose(p.networks["a"])
				<-session.Done()
				time.Sleep(time.Second)
				p.connect(test.home, test.instance)
				if p.want(<-result, test.reason); p.runs.Load() != 1 {
					t.Errorf("ran %d times", p.runs.Load())
				}
			})
		})
	}
}

func TestOlderTunnelServesIfTheNewerEndsFirst(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		p := newPool(t, "a")
		p.connect("a", "1")
		time.Sleep(time.Second)
		newer := p.connect("a", "2")
		time.Sleep(time.Second)
		_ = newer.Close()
		time.Sleep(time.Second)
		p.want(<-p.spell("a", "here"), "")
	})
}

func TestStaleLocationIsARetriableError(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		p := newPool(t, "a", "b")
		p.home.Store("a")
		p.want(<-p.spell("b", "nobody"), call.ReasonHostOffline)
		_, _, err := p.hubs["b"].Bulk(t.Context(), hostID, protocol.BulkRequest{})
		p.want(err, call.ReasonHostOffline)
		for replica := range p.hubs {
			_, err = p.connectBulk(replica)
			p.want(err, call.ReasonHostOffline)
		}
	})
}

func TestNewerTunnelTakesOver(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		p := newPool(t, "a")
		older := p.connect("a", "1")
		p.connect("a", "1")
		time.Sleep(time.Second)
		_ = older.Close()
		time.Sleep(time.Second)
		p.want(<-p.spell("a", "still"), "")
	})
}

func TestBulkThroughAnyReplica(t *testing.T) {
	for _, route := range []struct{ dialled, asked string }{{"a", "a"}, {"b", "c"}} {
		simnet.Test(t, func(t *testing.T) {
			p := newPool(t, "a", "b", "c")
			calls := p.connect("a", "1")
			bulk, err := p.connectBulk(route.dialled)
			p.want(err, "")
			time.Sleep(time.Minute)
			asked := p.hubs[route.asked]

			stream, reply, err := asked.Bulk(t.Context(), hostID, protocol.BulkRequest{Download: &protocol.Download{Offset: fileSize - 1e6}})
			p.want(err, "")
			if n, err := io.Copy(io.Discard, stream); n != 1e6 || reply.Size != fileSize || errors.Join(err, <-p.downloaded) != nil {
				t.Errorf("got %d bytes of %+v: %v", n, reply, err)
			}

			_, _, err = asked.Bulk(t.Context(), hostID, protocol.BulkRequest{})
			p.want(err, "NO_FILE")

			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			stream, _, err = asked.Bulk(ctx, hostID, protocol.BulkRequest{Download: &protocol.Download{}})
			p.want(err, "")
			if err := <-p.downloaded; !errors.Is(err, io.ErrClosedPipe) {
				t.Errorf("the host's end of a cancelled download: %v", err)
			}
			if _, err := stream.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
				t.Errorf("the relay's end of a cancelled download: %v", err)
			}

			_ = calls.Close()
			time.Sleep(time.Second)
			if bulk.Err() == nil {
				t.Error("the bulk tunnel outlived the calls tunnel")
			}
		})
	}
}

func TestBulkOutlastsACutAfterALongWaitForItsReply(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		p := newPool(t, "a")
		p.connect("a", "1")
		mute, err := tunnel.Dial(t.Context(), tunnel.DialConfig{URL: "http://a" + protocol.RouteBulk, Client: p.client, Lane: tunnel.Bulk})
		p.want(err, "")
		time.AfterFunc(2*call.OfflineWait, func() {
			_ = mute.Close()
			time.Sleep(time.Second)
			_, _ = p.connectBulk("a")
		})
		_, _, err = p.hubs["a"].Bulk(t.Context(), hostID, protocol.BulkRequest{})
		p.want(err, "NO_FILE")
	})
}

func TestHostWithoutAControlStreamIsDropped(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		p := newPool(t, "a")
		session, err := tunnel.Dial(t.Context(), tunnel.DialConfig{URL: "http://a" + protocol.RouteCalls, Client: p.client})
		p.want(err, "")
		time.Sleep(11 * time.Second)
		if !errors.Is(session.Err(), tunnel.ErrPeerClosed) {
			t.Errorf("got %v", session.Err())
		}
	})
}

func TestCloseEndsCallsAndDoesNotWaitForAFrozenHost(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		p := newPool(t, "a")
		p.connect("a", "1")
		result := p.spell("a", "unfinished")
		time.Sleep(2 * time.Second)
		p.networks["a"].BlackHole()
		began := time.Now()
		p.hubs["a"].Close()
		if p.want(<-result, call.ReasonOutcomeUnknown); time.Since(began) > time.Second {
			t.Errorf("took %v", time.Since(began))
		}
	})
}
