// Package tunnel carries many streams over one websocket, and knows whether the
// other end is still there. It is the only importer of yamux and websocket.
//
// From the top: a [Stream], yamux, a link that batches yamux's frames, the
// websocket, and a socket that turns each batch into one write. Writers wait for
// room above yamux and never inside it, so that a stalled peer cannot keep
// anyone from giving up.
package tunnel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/yamux"
)

// Lane says what a tunnel is for, which decides its buffers.
type Lane int

// The lanes.
const (
	// Calls carries the control stream and commands.
	Calls Lane = iota
	// Bulk carries builds, downloads and Metro's traffic.
	Bulk
)

// Limits on the streams that one end of a session may have open.
const (
	MaxStreams = 512
	// MaxPeerStreams is for a tunnel between replicas, which serves many hosts.
	MaxPeerStreams   = 16384
	maxNestedStreams = 128
)

// Why a session ended. [Session.Err] wraps one of these.
var (
	ErrClosed     = errors.New("the tunnel was closed from this end")
	ErrPeerClosed = errors.New("the other end closed the connection")
	ErrBroken     = errors.New("the connection broke")
	ErrSilent     = errors.New("the connection went silent")
	ErrViolation  = errors.New("the other end broke the tunnel's protocol")
)

// shape is the sizes of a session.
type shape struct {
	// window is what a stream may have under way, and so what a stalled one holds.
	window uint32
	// chunk is the most that one frame carries.
	chunk int
	// outbound and inbound limit the streams opened by this end and by the other.
	outbound, inbound int
}

func (l Lane) shape(outbound, inbound int) shape {
	if l == Bulk {
		return shape{window: 16 << 20, chunk: maxChunk, outbound: outbound, inbound: inbound}
	}
	return shape{window: 1 << 20, chunk: 64 << 10, outbound: outbound, inbound: inbound}
}

// Session is one end of a tunnel.
type Session struct {
	shape shape
	link  *link
	mux   *yamux.Session
	pulse *pulse
	// slots has an element for each stream that this end has open.
	slots chan struct{}

	ctx    context.Context
	cancel context.CancelCauseFunc

	mu      sync.Mutex // guards streams and inbound
	streams map[uint32]*Stream
	inbound int
}

func newSession(c carrier, shape shape, dialer bool, p *pulse) *Session {
	s := &Session{shape: shape, pulse: p, slots: make(chan struct{}, shape.outbound), streams: map[uint32]*Stream{}}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	s.link = newLink(s, c)
	start := yamux.Server
	if dialer {
		start = yamux.Client
	}
	mux, err := start(s.link, &yamux.Config{
		AcceptBacklog:       max(shape.outbound, shape.inbound),
		MaxStreamWindowSize: shape.window,
		// yamux's own keepalive is off, but it insists on an interval.
		KeepAliveInterval:      time.Hour,
		ConnectionWriteTimeout: time.Minute,
		Logger:                 log.New(io.Discard, "", 0),
	})
	if err != nil {
		panic(err) // only a wrong constant above can cause it
	}
	s.mux = mux
	s.AfterEnd(s.link.shutDown)
	return s
}

// Multiplex runs a session inside stream, which it owns from then on. One end
// passes opener as true and the other as false; both may open streams.
func Multiplex(stream *Stream, opener bool) (*Session, error) {
	if stream.ended() {
		return nil, stream.failure()
	}
	shape := Calls.shape(maxNestedStreams, maxNestedStreams)
	return newSession(nested{stream}, shape, opener, stream.session.pulse), nil
}

// Open starts a stream without waiting for the other end. At the limit of open
// streams it waits for one to close.
func (s *Session) Open(ctx context.Context) (*Stream, error) {
	if err := errors.Join(s.Err(), ctx.Err()); err != nil {
		return nil, err
	}
	select {
	case s.slots <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-s.Done():
		return nil, s.Err()
	}
	return s.adopt(s.mux.OpenStream())
}

// Accept waits for a stream that the other end has opened.
func (s *Session) Accept() (*Stream, error) {
	return s.adopt(s.mux.AcceptStreamWithContext(s.ctx))
}

// announce makes the record of a stream when its first frame passes the link,
// which is before yamux hands it over and before it can be closed.
func (s *Session) announce(id uint32, inbound bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.streams[id] != nil {
		return fmt.Errorf("%w: it reused a stream's number", ErrViolation)
	}
	if inbound {
		if s.inbound >= s.shape.inbound {
			return fmt.Errorf("%w: it opened more than %d streams", ErrViolation, s.shape.inbound)
		}
		s.inbound++
	}
	s.streams[id] = &Stream{session: s, inbound: inbound, done: make(chan struct{}), moved: make(chan struct{}, 1)}
	return nil
}

func (s *Session) adopt(raw *yamux.Stream, err error) (*Stream, error) {
	if err != nil {
		s.end(fmt.Errorf("%w: %w", ErrBroken, err))
		return nil, s.Err()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	stream := s.streams[raw.StreamID()]
	if stream == nil {
		// yamux sends no first frame for a stream that is reset already. The link's
		// shutdown does the rest of what end would, which needs mu.
		s.cancel(fmt.Errorf("%w: it reset a stream before that was opened", ErrViolation))
	}
	if err := s.Err(); err != nil {
		return nil, err
	}
	stream.raw = raw
	if stream.peerClosed.Load() {
		s.retire(stream)
	}
	return stream, nil
}

// closedByPeer notes the other end's last frame on a stream.
func (s *Session) closedByPeer(id uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if stream := s.streams[id]; stream != nil && !stream.peerClosed.Swap(true) && stream.raw != nil {
		s.retire(stream)
	}
}

// retire answers the other end's close at once: yamux only half-closes, which
// would leave a writer here blocked. What has arrived stays readable. The caller
// holds mu.
func (s *Session) retire(stream *Stream) {
	delete(s.streams, stream.raw.StreamID())
	if stream.inbound {
		s.inbound--
	}
	stream.signal()
	go func() {
		stream.sendClose()
		if !stream.inbound {
			<-s.slots
		}
	}()
}

// end records the first reason for the session's end and wakes all who wait.
func (s *Session) end(reason error) {
	s.cancel(reason)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, stream := range s.streams {
		if stream.raw != nil {
			stream.interrupt()
		}
	}
	clear(s.streams)
}

// Close ends the session. It returns once what was written before has been sent,
// or after a second if the other end takes nothing.
func (s *Session) Close() error {
	s.end(ErrClosed)
	<-s.link.flushed
	return nil
}

// Done is closed when the session has ended. What a stream had received by then
// can still be read.
func (s *Session) Done() <-chan struct{} { return s.ctx.Done() }

// Err says why the session ended, in words for an admin. It is nil until then.
func (s *Session) Err() error { return context.Cause(s.ctx) }

// AfterEnd runs f in its own goroutine once the session has ended, unless stop is
// called first.
func (s *Session) AfterEnd(f func()) (stop func() bool) { return context.AfterFunc(s.ctx, f) }

// RTT is the link's round-trip time without queueing, or zero until it is known.
func (s *Session) RTT() time.Duration { return time.Duration(s.pulse.rtt.Load()) }

// Listener accepts the session's streams. Closing it closes the session.
func (s *Session) Listener() net.Listener { return listener{s} }

type listener struct{ *Session }

func (l listener) Accept() (net.Conn, error) {
	stream, err := l.Session.Accept()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", net.ErrClosed, err)
	}
	return stream, nil
}

func (l listener) Addr() net.Addr { return l.link.carrier.LocalAddr() }
