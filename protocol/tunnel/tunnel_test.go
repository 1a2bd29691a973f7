package tunnel_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/test/simnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// door accepts tunnels for a test.
type door struct {
	config   tunnel.AcceptConfig
	accepted chan *tunnel.Session
}

func newDoor() *door {
	return &door{config: tunnel.AcceptConfig{Inbound: tunnel.MaxStreams}, accepted: make(chan *tunnel.Session, 1)}
}

func (d *door) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if session, err := tunnel.Accept(w, r, d.config); err == nil {
		d.accepted <- session
	}
}

func (d *door) dial(t *testing.T, config tunnel.DialConfig) (host, relay *tunnel.Session) {
	t.Helper()
	d.config.Lane = config.Lane
	host, err := tunnel.Dial(t.Context(), config)
	if err != nil {
		t.Fatal(err)
	}
	relay = <-d.accepted
	t.Cleanup(func() { _, _ = host.Close(), relay.Close() })
	return host, relay
}

// simulated connects two sessions on the simulated clock.
func simulated(t *testing.T, shape simnet.Shape) (network *simnet.Network, host, relay *tunnel.Session) {
	t.Helper()
	d := newDoor()
	network = simnet.Serve(t, shape, d)
	host, relay = d.dial(t, tunnel.DialConfig{URL: "http://relay", Client: network.Client})
	return network, host, relay
}

// overTLS connects two sessions through real sockets.
func overTLS(t *testing.T, lane tunnel.Lane) (host, relay *tunnel.Session) {
	t.Helper()
	d := newDoor()
	server := httptest.NewUnstartedServer(d)
	server.Listener = tunnel.Listen(server.Listener)
	server.StartTLS()
	t.Cleanup(server.Close)
	roots := server.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
	return d.dial(t, tunnel.DialConfig{URL: server.URL, Client: tunnel.NewClient(&tls.Config{RootCAs: roots}), Lane: lane})
}

func connect(t *testing.T, from, to *tunnel.Session) (opened, accepted *tunnel.Stream) {
	t.Helper()
	opened, err := from.Open(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if accepted, err = to.Accept(); err != nil {
		t.Fatal(err)
	}
	return opened, accepted
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func background(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return result
}

func flood(w io.Writer) <-chan error {
	return background(func() error {
		_, err := io.Copy(w, rand.NewChaCha8([32]byte{}))
		return err
	})
}

func drain(r io.Reader) <-chan error {
	return background(func() error {
		_, err := io.Copy(io.Discard, r)
		return err
	})
}

func wantError(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestStreamsCarryTheirOwnBytesBothWays(t *testing.T) {
	for _, lane := range []tunnel.Lane{tunnel.Calls, tunnel.Bulk} {
		host, relay := overTLS(t, lane)
		var group sync.WaitGroup
		for i, size := range []int{0, 1, 3999, 4096, 70_000, 3 << 20} {
			near, far := connect(t, relay, host)
			sent := noise(byte(i), size)
			group.Go(func() {
				_, _ = io.CopyN(far, far, int64(size))
				_ = far.Close()
			})
			group.Go(func() { _, _ = near.Write(sent) })
			group.Go(func() {
				if got, err := io.ReadAll(near); err != nil || !bytes.Equal(got, sent) {
					t.Errorf("lane %d: %d of %d bytes came back: %v", lane, len(got), size, err)
				}
			})
		}
		group.Wait()
	}
}

func TestLastMessageSurvivesClose(t *testing.T) {
	for range 10 {
		host, relay := overTLS(t, tunnel.Calls)
		control, accepted := connect(t, host, relay)
		// Unread bytes at the closing end are what makes a kernel reset the connection.
		busy, _ := connect(t, host, relay)
		flooding := flood(busy)
		if err := accepted.Send(protocol.Goodbye{Reason: protocol.GoodbyeRestarting}); err != nil {
			t.Fatal(err)
		}
		_ = relay.Close()
		<-host.Done()
		var goodbye protocol.Goodbye
		if err := control.Receive(&goodbye); err != nil || goodbye.Reason != protocol.GoodbyeRestarting {
			t.Fatalf("got %+v, %v", goodbye, err)
		}
		wantError(t, "the relay's end", relay.Err(), tunnel.ErrClosed)
		wantError(t, "the host's end", host.Err(), tunnel.ErrPeerClosed)
		<-flooding
	}
}

func TestRefusalKeepsItsReason(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/moved" {
			http.Redirect(w, r, "/", http.StatusFound)
			return
		}
		protocol.WriteError(w, &protocol.Error{Code: protocol.CodeUnauthorized, Reason: protocol.ReasonHostRemoved, Message: "gone"})
	}))
	defer server.Close()
	client := tunnel.NewClient(nil)
	defer client.CloseIdleConnections()
	for path, want := range map[string]protocol.Error{"/": {Status: 401, Reason: protocol.ReasonHostRemoved}, "/moved": {Status: 302}} {
		_, err := tunnel.Dial(t.Context(), tunnel.DialConfig{URL: server.URL + path, Client: client})
		if got := protocol.AsError(err); got.Status != want.Status || got.Reason != want.Reason {
			t.Errorf("%s: got %+v, want %+v", path, got, want)
		}
	}
}

func TestCloseWakesBothEnds(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		_, host, relay := simulated(t, simnet.Shape{Delay: 25 * time.Millisecond})
		near, far := connect(t, relay, host)
		farWrite, nearWrite := flood(far), flood(near)
		idle, idleFar := connect(t, relay, host)
		nearRead, farRead := drain(idle), drain(idleFar)
		time.Sleep(time.Second)
		_, _ = near.Close(), idle.Close()
		wantError(t, "a write here", <-nearWrite, net.ErrClosed)
		wantError(t, "a read here", <-nearRead, net.ErrClosed)
		wantError(t, "a write there", <-farWrite, io.ErrClosedPipe)
		wantError(t, "a read there", <-farRead, nil)

		// What had arrived stays readable, however late the reader is.
		time.Sleep(10 * time.Minute)
		if n, err := io.Copy(io.Discard, far); n != 1<<20 || err != nil {
			t.Errorf("read %d bytes of a full window: %v", n, err)
		}
	})
}

func TestLostSessionIsNoEOF(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		network, host, relay := simulated(t, simnet.Shape{})
		near, _ := connect(t, relay, host)
		reading := drain(near)
		network.Cut()
		wantError(t, "a read", <-reading, tunnel.ErrPeerClosed)
		_, err := relay.Open(t.Context())
		wantError(t, "Open", err, tunnel.ErrPeerClosed)
	})
}

func TestDeadlines(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		// So slow that writers wait for the link, and not for their window.
		_, host, relay := simulated(t, simnet.Shape{BytesPerSecond: 8 << 10})
		near, far := connect(t, relay, host)
		reading, writing := drain(near), flood(near)
		time.Sleep(time.Second)
		deadline := time.Now().Add(time.Second)
		_ = near.SetDeadline(deadline)
		wantError(t, "a read", <-reading, os.ErrDeadlineExceeded)
		wantError(t, "a write", <-writing, os.ErrDeadlineExceeded)
		if late := time.Since(deadline); late != 0 {
			t.Errorf("woke %v after the deadline", late)
		}
		_ = near.SetDeadline(time.Time{})
		_, _ = far.Write([]byte("x"))
		if _, err := near.Read(make([]byte, 1)); err != nil {
			t.Errorf("a read after the deadline was lifted: %v", err)
		}

		began := time.Now()
		_ = relay.Close()
		if took := time.Since(began); took > time.Second {
			t.Errorf("closing a clogged tunnel took %v", took)
		}
	})
}

func TestOpenWaitsAtTheLimit(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		_, host, relay := simulated(t, simnet.Shape{Delay: time.Millisecond})
		var far *tunnel.Stream
		for range tunnel.MaxStreams {
			_, far = connect(t, relay, host)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err := relay.Open(ctx)
		wantError(t, "one stream too many", err, context.DeadlineExceeded)
		for range 20 {
			_ = far.Close()
			_, far = connect(t, relay, host)
		}
	})
}

func TestMessages(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		_, host, relay := simulated(t, simnet.Shape{})
		near, far := connect(t, relay, host)
		wantError(t, "sending too much", near.Send(strings.Repeat("x", protocol.MaxControlMessage)), tunnel.ErrBadMessage)
		_ = near.Send("héllo")
		_, _ = near.Write([]byte("raw"))
		_ = near.Close()
		var text string
		err := far.Receive(&text)
		if rest, _ := io.ReadAll(far); err != nil || text != "héllo" || string(rest) != "raw" {
			t.Errorf("got %q and then %q: %v", text, rest, err)
		}

		for wire, want := range map[string]error{
			"":                  io.EOF,
			"\x00\x00\x00\x05":  io.ErrUnexpectedEOF,
			"\x00\x00\x00\x01{": tunnel.ErrBadMessage,
			"\xff\xff\xff\xff":  tunnel.ErrBadMessage,
		} {
			near, far := connect(t, relay, host)
			_, _ = near.Write([]byte(wire))
			_ = near.Close()
			wantError(t, "receiving "+wire, far.Receive(&text), want)
		}
	})
}

func TestHTTPOverANestedSession(t *testing.T) {
	host, relay := overTLS(t, tunnel.Bulk)
	near, far := connect(t, relay, host)
	opener, _ := tunnel.Multiplex(far, true)
	acceptor, _ := tunnel.Multiplex(near, false)
	bundle := noise(1, 3<<20)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(bundle) })}
	serving := background(func() error { return server.Serve(acceptor.Listener()) })
	client := http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return opener.Open(ctx) },
	}}
	for range 2 {
		response, err := client.Get("http://metro/index.bundle")
		if err != nil {
			t.Fatal(err)
		}
		got, err := io.ReadAll(response.Body)
		_ = response.Body.Close()
		if err != nil || !bytes.Equal(got, bundle) {
			t.Fatalf("got %d bytes: %v", len(got), err)
		}
	}
	_ = host.Close()
	wantError(t, "the nested server", <-serving, net.ErrClosed)
	<-opener.Done()
}
