package hub_test

import (
	"context"
	"crypto/rand"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/call"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/relay/hub"
)

// These are for profiles of the tunnel alone, both ends in one process, over TLS.

func connected(b *testing.B, reply []byte) (h *hub.Hub, bulk *tunnel.Session) {
	b.Helper()
	logger := slog.New(slog.DiscardHandler)
	h = hub.New(hub.Config{Logger: logger})
	b.Cleanup(h.Close)
	relay := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == protocol.RouteBulk {
			h.ServeBulk(w, r, hostID)
		} else {
			_, _, _ = h.AcceptCalls(w, r, hostID)
		}
	}))
	relay.Listener = tunnel.Listen(relay.Listener)
	relay.StartTLS()
	b.Cleanup(relay.Close)
	dial := func(route string, lane tunnel.Lane) *tunnel.Session {
		client := tunnel.NewClient(relay.Client().Transport.(*http.Transport).TLSClientConfig)
		session, err := tunnel.Dial(b.Context(), tunnel.DialConfig{URL: relay.URL + route, Client: client, Lane: lane})
		if err != nil {
			b.Fatal(err)
		}
		return session
	}
	calls := dial(protocol.RouteCalls, tunnel.Calls)
	_, _ = calls.Open(b.Context())
	server := call.NewServer(call.ServerConfig{Logger: logger, Handle: func(_ context.Context, _ *protocol.Call, w *call.Writer) error {
		_, err := w.Write(reply)
		return err
	}})
	b.Cleanup(server.Close)
	go server.Serve(calls)
	return h, dial(protocol.RouteBulk, tunnel.Bulk)
}

func BenchmarkCall(b *testing.B) {
	for _, shape := range []struct{ size, callersPerCPU int }{{200, 0}, {200, 32}, {200_000, 0}} {
		b.Run(strconv.Itoa(shape.size)+"B/x"+strconv.Itoa(shape.callersPerCPU), func(b *testing.B) {
			h, _ := connected(b, make([]byte, shape.size))
			var ids atomic.Int64
			body := make([]byte, 400)
			once := func() {
				reply, err := h.Call(b.Context(), hostID, &protocol.Call{ID: strconv.FormatInt(ids.Add(1), 10), Command: "press", Body: body})
				if err != nil {
					b.Error(err)
					return
				}
				defer reply.Close()
				if n, err := io.Copy(io.Discard, reply); n != int64(shape.size) {
					b.Errorf("got %d bytes: %v", n, err)
				}
			}
			b.ReportAllocs()
			if shape.callersPerCPU == 0 {
				for b.Loop() {
					once()
				}
				return
			}
			b.SetParallelism(shape.callersPerCPU)
			b.RunParallel(func(pb *testing.PB) {
				for pb.Next() {
					once()
				}
			})
		})
	}
}

func BenchmarkDownload(b *testing.B) {
	const size = 64 << 20
	h, bulk := connected(b, nil)
	file := make([]byte, size)
	_, _ = rand.Read(file)
	go func() {
		for stream, err := bulk.Accept(); err == nil; stream, err = bulk.Accept() {
			_, _ = stream.Receive(new(protocol.BulkRequest)), stream.Send(protocol.BulkReply{})
			_, _ = stream.Write(file)
			_ = stream.Close()
		}
	}()
	b.SetBytes(size)
	b.ReportAllocs()
	for b.Loop() {
		stream, _, err := h.Bulk(b.Context(), hostID, protocol.BulkRequest{})
		if err != nil {
			b.Fatal(err)
		}
		if n, err := io.Copy(io.Discard, stream); n != size {
			b.Fatalf("got %d bytes: %v", n, err)
		}
	}
}
