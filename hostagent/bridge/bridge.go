// Package bridge gives a lease's device a loopback port that leads to the Metro
// server in the caller's sandbox.
//
// The relay that holds the sandbox's connection attaches a stream, and serves
// HTTP in a session nested in it. The bridge splices each connection to its port
// into that session. It is also where any replica learns whether Metro answers.
package bridge

import (
	"bufio"
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
)

const (
	// maxConnections leaves room for a probe among the streams of a nested session.
	maxConnections = 120
	// maxCompanions may be attached at once. The newest serves; the others wait, so
	// that two of them do not replace each other for ever.
	maxCompanions = 4
	// reattachWait is how long after a companion has left a device waits for it. A
	// companion dials again after one second.
	reattachWait = 3 * time.Second
	// answerTimeout bounds a probe, and the reading of a request that is to be refused.
	answerTimeout = 3 * time.Second
)

const noCompanion = `Metro is not connected to this device.

The agent-device companion in the sandbox has stopped, or the link to the relay is down.
Reload in a moment. If that fails, run "agent-device connect --remote-config <profile> --force"
and "agent-device open <app> --relaunch" in the sandbox.
`

// Config describes a [Bridge].
type Config struct {
	Logger *slog.Logger
	// Reverse makes the device's own port of this number lead to the host's. It may
	// be called again for the same port.
	Reverse func(ctx context.Context, port int) error
}

// Bridge is one lease's port.
type Bridge struct {
	config  Config
	closed  context.Context
	close   context.CancelFunc
	running sync.WaitGroup

	mu         sync.Mutex
	listener   net.Listener
	companions []*tunnel.Session
	// attached is closed when a companion arrives, and then replaced.
	attached chan struct{}
	leftAt   time.Time
}

// New returns a bridge that opens its port when it is first asked to.
func New(config Config) *Bridge {
	b := &Bridge{config: config, attached: make(chan struct{})}
	b.closed, b.close = context.WithCancel(context.Background())
	return b
}

// Serve answers request and closes stream. For an attachment it returns only
// when the companion has gone, ctx has ended or the bridge is closed.
func (b *Bridge) Serve(ctx context.Context, stream *tunnel.Stream, request protocol.BridgeRequest) {
	defer stream.Close()
	port, err := b.open(ctx)
	if err != nil {
		b.config.Logger.Warn("cannot open a Metro bridge", "error", err)
		_ = stream.Send(protocol.BulkReply{Error: &protocol.Error{ // the relay asks again if it hears nothing
			Code: protocol.CodeCommandFailed, Reason: "METRO_BRIDGE_FAILED", Retriable: true,
			Message: "The host could not give the device a port for Metro",
			Hint:    "Try again. If it keeps happening, ask the pool's admin to look at the host's log.",
		}})
		return
	}
	if !request.Attach {
		_ = stream.Send(protocol.BulkReply{Port: port, Attached: b.probe(ctx)}) // as above
		return
	}
	if stream.Send(protocol.BulkReply{Port: port, Attached: true}) != nil {
		return
	}
	companion, err := tunnel.Multiplex(stream, true)
	if err != nil {
		return
	}
	defer companion.Close()
	b.attach(companion)
	defer b.detach(companion)
	select {
	case <-companion.Done():
	case <-ctx.Done():
	case <-b.closed.Done():
	}
}

// Close closes the port and its connections, and waits for them.
func (b *Bridge) Close() {
	b.mu.Lock()
	b.close()
	if b.listener != nil {
		_ = b.listener.Close() // a second Close fails, harmlessly
	}
	b.mu.Unlock()
	b.running.Wait()
}

func (b *Bridge) open(ctx context.Context) (int, error) {
	port, err := b.listen(ctx)
	if err != nil {
		return 0, err
	}
	// Each time, since a device forgets its reversed ports when adb restarts.
	return port, b.config.Reverse(ctx, port)
}

func (b *Bridge) listen(ctx context.Context) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed.Err() != nil {
		return 0, net.ErrClosed
	}
	if b.listener == nil {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
		if err != nil {
			return 0, err
		}
		b.listener = netutil.LimitListener(listener, maxConnections)
		b.running.Go(b.accept)
	}
	return b.listener.Addr().(*net.TCPAddr).Port, nil // it listens on TCP
}

func (b *Bridge) accept() {
	for b.closed.Err() == nil {
		device, err := b.listener.Accept()
		if err == nil {
			b.running.Go(func() { b.splice(device) })
			continue
		}
		select { // out of descriptors, for one
		case <-b.closed.Done():
		case <-time.After(time.Second):
		}
	}
}

func (b *Bridge) attach(companion *tunnel.Session) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.companions) == maxCompanions {
		go b.companions[0].Close() // never fails; its Serve waits for it too
		b.companions = slices.Delete(b.companions, 0, 1)
	}
	b.companions = append(b.companions, companion)
	close(b.attached)
	b.attached = make(chan struct{})
}

func (b *Bridge) detach(companion *tunnel.Session) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.companions = slices.DeleteFunc(b.companions, func(other *tunnel.Session) bool { return other == companion })
	b.leftAt = time.Now()
}

// dial opens a stream to the newest companion, or returns nil and a channel that
// is closed when another arrives.
func (b *Bridge) dial(ctx context.Context) (stream *tunnel.Stream, attached <-chan struct{}, patience time.Duration) {
	b.mu.Lock()
	companions, attached, patience := slices.Clone(b.companions), b.attached, reattachWait-time.Since(b.leftAt)
	b.mu.Unlock()
	for _, companion := range slices.Backward(companions) {
		if stream, err := companion.Open(ctx); err == nil {
			return stream, nil, 0
		}
		patience = reattachWait // it is leaving just now
	}
	return nil, attached, patience
}

// probe reports whether Metro itself answers. A companion may be attached whose
// Metro has stopped or moved, and the CLI starts another only if it hears so.
func (b *Bridge) probe(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	stream, _, _ := b.dial(ctx)
	if stream == nil {
		return false
	}
	defer stream.Close()
	defer closeWith(ctx, stream)()
	if _, err := io.WriteString(stream, "GET /status HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"); err != nil {
		return false
	}
	answer, err := http.ReadResponse(bufio.NewReader(stream), nil)
	if err != nil {
		return false
	}
	defer answer.Body.Close()
	return answer.StatusCode < http.StatusInternalServerError
}

func (b *Bridge) splice(device net.Conn) {
	defer device.Close()
	defer closeWith(b.closed, device)()
	stream, attached, patience := b.dial(b.closed)
	if stream == nil {
		select {
		case <-attached:
			stream, _, _ = b.dial(b.closed)
		case <-time.After(patience):
		case <-b.closed.Done():
		}
	}
	if stream == nil {
		refuse(device)
		return
	}
	defer stream.Close()
	b.running.Go(func() {
		_, _ = io.Copy(stream, device) // however it ends, the connection is over
		_ = stream.Close()
	})
	_, _ = io.Copy(device, stream)
}

// refuse answers in plain text, which React Native shows on its error screen.
func refuse(device net.Conn) {
	_ = device.SetDeadline(time.Now().Add(answerTimeout))
	// An unread request would turn our close into a reset, and hide the answer.
	if request, err := http.ReadRequest(bufio.NewReader(io.LimitReader(device, http.DefaultMaxHeaderBytes))); err == nil {
		_, _ = io.Copy(io.Discard, request.Body)
	}
	answer := http.Response{
		StatusCode: http.StatusBadGateway, ProtoMajor: 1, ProtoMinor: 1, Close: true,
		Header: http.Header{"Content-Type": {"text/plain; charset=utf-8"}},
		Body:   io.NopCloser(strings.NewReader(noCompanion)), ContentLength: int64(len(noCompanion)),
	}
	_ = answer.Write(device) // the device may have given up
}

func closeWith(ctx context.Context, conn net.Conn) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = conn.Close() })
}
