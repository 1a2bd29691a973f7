package tunnel_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/test/simnet"
)

// The types and flags of yamux's frames.
const (
	data, window, ping, goAway = 0, 1, 2, 3
	syn                        = 1
)

func frame(kind, flags byte, stream, length uint32) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32([]byte{0, kind, 0, flags}, stream), length)
}

// rogue connects a bare websocket, which reads nothing, to a session that takes one stream.
func rogue(t *testing.T) (send func([]byte) error, relay *tunnel.Session) {
	t.Helper()
	d := newDoor()
	d.config.Inbound = 1
	network := simnet.Serve(t, simnet.Shape{}, d)
	conn, _, err := websocket.Dial(t.Context(), "http://relay", &websocket.DialOptions{HTTPClient: network.Client})
	if err != nil {
		t.Fatal(err)
	}
	relay = <-d.accepted
	t.Cleanup(func() { _, _ = conn.CloseNow(), relay.Close() })
	return func(wire []byte) error { return conn.Write(context.Background(), websocket.MessageBinary, wire) }, relay
}

func TestMisbehavingPeerLosesItsSession(t *testing.T) {
	full := append(frame(data, 0, 1, 256<<10), make([]byte, 256<<10)...)
	for name, wire := range map[string][]byte{
		"too many streams": append(frame(window, syn, 1, 0), frame(window, syn, 3, 0)...),
		"a huge frame":     frame(data, syn, 1, 1<<30),
		"past its window":  bytes.Join([][]byte{frame(window, syn, 1, 0), full, full}, nil),
		"a flood of pings": bytes.Repeat(frame(ping, syn, 0, 1), 1000),
		"an unused type":   frame(goAway, 0, 0, 0),
		"not yamux":        []byte("GET / HTTP/1.1\r\n\r\n"),
	} {
		simnet.Test(t, func(t *testing.T) {
			send, relay := rogue(t)
			_ = send(wire)
			<-relay.Done()
			wantError(t, name, relay.Err(), tunnel.ErrViolation)
		})
	}
}

func TestHalfSentFrameDoesNotHoldItsReader(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		send, relay := rogue(t)
		_ = send(append(frame(window, syn, 1, 0), append(frame(data, 0, 1, 100_000), make([]byte, 50_000)...)...))
		stream, err := relay.Accept()
		if err != nil {
			t.Fatal(err)
		}
		reading := drain(stream)
		time.Sleep(time.Second)
		_ = stream.Close()
		wantError(t, "the read", <-reading, net.ErrClosed)
		wantError(t, "the session", relay.Err(), nil)
	})
}

func TestPeerThatTalksButDoesNotListenIsDropped(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		send, relay := rogue(t)
		_ = send(frame(window, syn, 1, 1<<30))
		stream, err := relay.Accept()
		if err != nil {
			t.Fatal(err)
		}
		writing, began := flood(stream), time.Now()
		for relay.Err() == nil && time.Since(began) < time.Hour {
			_ = send(nil)
			time.Sleep(time.Second)
		}
		wantError(t, "the write", <-writing, tunnel.ErrSilent)
		if took := time.Since(began); took < 2*time.Minute || took > 3*time.Minute {
			t.Errorf("gave up after %v", took)
		}
	})
}
