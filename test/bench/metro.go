package main

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"

	"github.com/coder/websocket"

	"github.com/device-relay/device-relay/test/harness"
)

// measureMetro fetches from the device's side, through agent-device's own companion.
// The server stands in for a Metro that has its bundle cached.
func measureMetro(b *bench, t harness.T) {
	files := map[string][]byte{"/status": []byte("packager-status:running"), "/index.bundle": snapshotData(scaled(b, 50_000_000))}
	metro := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = w.Write(files[r.URL.Path]) }))
	t.Cleanup(metro.Close)
	r := b.start(t, ours, nil)
	harness.StartCompanion(t, r.lease.Client, r.lease, metro.URL)
	bridge := harness.AwaitBridge(t, r.lease.Client, r.lease)
	withoutGzip := harness.Client{URL: bridge.URL, Header: http.Header{"Accept-Encoding": {"identity"}}}
	companion := startLoneCompanion(t, r.lease, metro.URL)
	for _, row := range []struct {
		name, path string
		count      int
	}{{"a small request", "/status", 100}, {"a 50 MB bundle", "/index.bundle", 3}} {
		fetch := func(name string, way harness.Client) float64 {
			var reply harness.Reply
			took := timed(func() { reply = way.Do(t, http.MethodGet, row.path, "") })
			if !bytes.Equal(reply.Body, files[row.path]) {
				t.Fatalf("%s: %s gave %d other bytes", name, row.path, len(reply.Body))
			}
			return millis(took)
		}
		for range b.rounds * row.count {
			b.record(measure{name: row.name + ", ms"}, direct, fetch(direct, harness.Client{URL: metro.URL}))
			before := r.cpuTime()
			b.record(measure{name: row.name + ", ms"}, ours, fetch(ours, bridge))
			b.record(measure{name: row.name + ", CPU ms"}, ours, millis(r.cpuTime()-before))
			if row.path == "/index.bundle" {
				b.record(measure{name: row.name + " without gzip, ms"}, ours, fetch(ours, withoutGzip))
			}
			var size int64
			b.record(measure{name: "floor: " + row.name + " from the companion alone, ms"}, ours, millis(timed(func() { size = companion.fetch(t, row.path) })))
			if size < int64(base64.StdEncoding.EncodedLen(len(files[row.path]))) {
				t.Fatalf("the companion answered %s with only %d bytes", row.path, size)
			}
		}
	}
}

// loneCompanion is a companion that talks to the bench, with no relay or host behind it.
type loneCompanion struct{ socket *websocket.Conn }

func startLoneCompanion(t harness.T, lease harness.Lease, metroURL string) loneCompanion {
	sockets := make(chan *websocket.Conn, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			fmt.Fprintf(w, `{"ok":true,"data":{"ws_url":"ws://%s"}}`, r.Host)
		} else if socket, err := websocket.Accept(w, r, nil); err == nil {
			sockets <- socket
		}
	}))
	t.Cleanup(server.Close)
	harness.StartCompanion(t, harness.Client{URL: server.URL, Token: "unchecked"}, lease, metroURL)
	harness.Eventually(t, "the companion to dial", func() bool { return len(sockets) > 0 })
	socket := <-sockets
	t.Cleanup(func() { _ = socket.CloseNow() })
	socket.SetReadLimit(-1)
	return loneCompanion{socket}
}

// fetch returns the size of the companion's answer, which it does not decode.
func (c loneCompanion) fetch(t harness.T, path string) int64 {
	ctx, cancel := context.WithTimeout(context.Background(), harness.Patience)
	defer cancel()
	harness.Check(t, c.socket.Write(ctx, websocket.MessageText, fmt.Appendf(nil, `{"type":"http-request","requestId":"1","method":"GET","path":%q}`, path)))
	_, answer, err := c.socket.Reader(ctx)
	harness.Check(t, err)
	size, err := io.Copy(io.Discard, answer)
	harness.Check(t, err)
	return size
}
