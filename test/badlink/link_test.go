package badlink_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type fixture struct {
	*badlink.Link
	server net.Listener
}

func open(t *testing.T, shape badlink.Shape) fixture {
	t.Parallel()
	server, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Check(t, err)
	t.Cleanup(func() { server.Close() })
	link, err := badlink.Listen(server.Addr().String(), shape)
	harness.Check(t, err)
	t.Cleanup(link.Close)
	return fixture{link, server}
}

func keep(t *testing.T, get func() (net.Conn, error)) net.Conn {
	conn, err := get()
	harness.Check(t, err)
	t.Cleanup(func() { conn.Close() })
	harness.Check(t, conn.SetDeadline(time.Now().Add(harness.Patience)))
	return conn
}

func (f fixture) connect(t *testing.T) (client, server net.Conn) {
	client = keep(t, func() (net.Conn, error) { return net.Dial("tcp", f.Addr()) })
	return client, keep(t, f.server.Accept)
}

func sendAndClose(conn net.Conn, data []byte) {
	_, _ = conn.Write(data) // the reader notices what is missing
	conn.Close()
}

func wantSilence(t *testing.T, conn net.Conn) {
	t.Helper()
	harness.Check(t, conn.SetReadDeadline(time.Now().Add(200*time.Millisecond)))
	if n, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("read %d bytes and %v, want silence", n, err)
	}
	harness.Check(t, conn.SetReadDeadline(time.Now().Add(harness.Patience)))
}

func wantAll(t *testing.T, conn net.Conn, want []byte) {
	t.Helper()
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("read %d bytes and %v, want the %d sent", len(got), err, len(want))
	}
}

func TestConnectionsShareTheCapAndPayTheDelay(t *testing.T) {
	f := open(t, badlink.Shape{Delay: 100 * time.Millisecond, BitsPerSecond: 8_000_000})
	data := make([]byte, 150_000)
	rand.Read(data)
	client1, server1 := f.connect(t)
	client2, server2 := f.connect(t)
	start := time.Now()
	go sendAndClose(client1, data)
	go sendAndClose(client2, data)
	wantAll(t, server1, data)
	wantAll(t, server2, data)
	if took := time.Since(start); took < 399*time.Millisecond {
		t.Errorf("300 kB at 1 MB/s and 100 ms away took only %v", took)
	}
	if up, down := f.Bytes(badlink.Up), f.Bytes(badlink.Down); up != 300_000 || down != 0 {
		t.Errorf("counted %d up and %d down", up, down)
	}
}

func TestStallLosesNothing(t *testing.T) {
	f := open(t, badlink.Shape{})
	client, server := f.connect(t)
	f.Stall()
	sendAndClose(server, []byte("late"))
	wantSilence(t, client)
	f.Restore()
	wantAll(t, client, []byte("late"))
}

func TestBlackHoleHidesEvenTheClose(t *testing.T) {
	f := open(t, badlink.Shape{})
	client, server := f.connect(t)
	f.BlackHole()
	sendAndClose(client, []byte("lost"))
	f.Restore()
	wantSilence(t, server)
	client, server = f.connect(t)
	sendAndClose(client, []byte("new"))
	wantAll(t, server, []byte("new"))
}

func TestPlannedCutResetsEveryConnectionOnce(t *testing.T) {
	f := open(t, badlink.Shape{})
	client, server := f.connect(t)
	bystander, _ := f.connect(t)
	f.CutAfter(badlink.Up, 1000)
	go sendAndClose(client, make([]byte, 5000))
	for _, conn := range []net.Conn{server, bystander} {
		if _, err := io.ReadAll(conn); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("the connection ended with %v, want a reset", err)
		}
	}
	if up := f.Bytes(badlink.Up); up != 1000 {
		t.Errorf("%d bytes passed, want 1000", up)
	}
	client, server = f.connect(t)
	go sendAndClose(client, make([]byte, 5000))
	wantAll(t, server, make([]byte, 5000))
}

func TestRefuseLastsUntilRestore(t *testing.T) {
	f := open(t, badlink.Shape{})
	f.Refuse()
	if conn, err := net.Dial("tcp", f.Addr()); err == nil {
		defer conn.Close()
		if _, err := io.ReadAll(conn); err == nil {
			t.Error("a new connection was not reset")
		}
	}
	f.Restore()
	client, server := f.connect(t)
	sendAndClose(client, []byte("back"))
	wantAll(t, server, []byte("back"))
}
