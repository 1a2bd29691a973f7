package tunnel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	maxChunk = 512 << 10
	// flushTimeout is how long an ended session tries to send what is queued.
	flushTimeout = time.Second
	// lingerTimeout is how long it then waits for the other end to hang up. Closing
	// first could reset the connection and destroy the last message on its way.
	lingerTimeout = 2 * time.Second
	// maxPings between two ticks is far above what an honest peer sends. yamux
	// starts a goroutine for each.
	maxPings = 32
)

// header starts each yamux frame; see spec.md in yamux.
type header [12]byte

const (
	typeData         = 0
	typeWindowUpdate = 1
	typePing         = 2

	flagSYN = 1
	flagFIN = 4
	flagRST = 8
)

func (h *header) kind() byte     { return h[1] }
func (h *header) stream() uint32 { return binary.BigEndian.Uint32(h[4:]) }

// marks reports whether this is a stream's frame with one of the flags.
func (h *header) marks(flags byte) bool { return h.kind() <= typeWindowUpdate && h[3]&flags != 0 }

// body is the number of bytes that follow.
func (h *header) body() int {
	if h.kind() != typeData {
		return 0
	}
	return int(binary.BigEndian.Uint32(h[8:]))
}

// carrier is what a link runs over: a websocket, or a stream of another session.
type carrier interface {
	io.Reader
	LocalAddr() net.Addr
	RemoteAddr() net.Addr
	// send delivers a batch of whole frames. An empty one is a heartbeat.
	send(batch []byte) error
	// hangUp closes politely, and abort at once. abort wakes every other method.
	hangUp()
	abort()
}

// link is yamux's connection. It joins the frames of all streams into batches,
// and reads the frames' headers in passing for what yamux neither tells nor limits.
type link struct {
	session *Session
	carrier carrier
	// wake has an element while a batch waits, and turn while one is being sent.
	wake, turn chan struct{}
	// flushed is closed when the session has ended and nothing more will be sent.
	flushed chan struct{}
	// sends counts the starts and ends of sends, so it is odd during one.
	sends atomic.Uint64
	pings atomic.Int32

	// unread is what yamux has yet to read of frame. Only Read uses these.
	incoming header
	frame    *[]byte
	unread   []byte

	// outgoing waits for its body. Only Write uses these.
	outgoing header
	split    bool

	mu      sync.Mutex // guards the following
	pending *[]byte
	room    chan struct{}
	pumping bool
}

func newLink(s *Session, c carrier) *link {
	return &link{session: s, carrier: c, wake: make(chan struct{}, 1), turn: make(chan struct{}, 1), flushed: make(chan struct{})}
}

// Write queues a frame's header or its body: yamux writes each whole. It never blocks.
func (l *link) Write(p []byte) (int, error) {
	var head []byte
	if l.split {
		head, l.split = l.outgoing[:], false
	} else {
		l.outgoing = header(p)
		if l.outgoing.marks(flagSYN) {
			if err := l.session.announce(l.outgoing.stream(), false); err != nil {
				l.session.end(err)
			}
		}
		if l.split = l.outgoing.body() > 0; l.split {
			return len(p), nil
		}
	}
	l.queue(head, p)
	return len(p), nil
}

// queue adds to the next batch. With nothing, it asks for a heartbeat.
func (l *link) queue(head, body []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.pending == nil {
		l.pending = takeBuffer()
		notify(l.wake)
	}
	*l.pending = append(append(*l.pending, head...), body...)
	if !l.pumping {
		l.pumping = true
		go l.pump()
	}
}

// full returns nil if more may be queued, or else a channel that is closed when it may.
func (l *link) full() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.pending == nil || len(*l.pending) < l.session.shape.chunk {
		return nil
	}
	if l.room == nil {
		l.room = make(chan struct{})
	}
	return l.room
}

// pump sends batches. It leaves after a heartbeat, so that an idle session spends
// no memory on its stack, and stays otherwise, so that a busy one need not grow another.
func (l *link) pump() {
	for {
		select {
		case <-l.wake:
		case <-l.session.Done():
			return
		}
		sent, err := l.flush()
		if err != nil {
			// The reader may yet find a last message, and a better reason.
			time.AfterFunc(flushTimeout, func() { l.session.end(describe(err)) })
			return
		}
		if sent == 0 && l.rest() {
			return
		}
	}
}

func (l *link) rest() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pumping = l.pending != nil
	return !l.pumping
}

func (l *link) flush() (sent int, err error) {
	l.turn <- struct{}{}
	defer func() { <-l.turn }()
	l.mu.Lock()
	batch := l.pending
	l.pending = nil
	select {
	case <-l.wake:
	default:
	}
	if l.room != nil {
		close(l.room)
		l.room = nil
	}
	l.mu.Unlock()
	if batch == nil {
		return 0, nil
	}
	defer returnBuffer(batch)
	l.sends.Add(1)
	defer l.sends.Add(1)
	return len(*batch), l.carrier.send(*batch)
}

// shutDown takes the connection down once the session has ended: politely, if it
// was closed from this end.
func (l *link) shutDown() {
	polite := errors.Is(l.session.Err(), ErrClosed)
	timer := time.AfterFunc(flushTimeout, l.carrier.abort)
	if polite {
		_, err := l.flush()
		polite = err == nil
	}
	close(l.flushed)
	if polite {
		timer.Reset(lingerTimeout)
		l.carrier.hangUp()
	}
	timer.Stop()
	_ = l.session.mux.Close()
}

// Read hands yamux a frame only once all of it is here. yamux locks a stream while
// it reads a frame's body, so a slow one would keep that stream's reader from giving up.
func (l *link) Read(p []byte) (int, error) {
	if len(l.unread) == 0 {
		if err := l.receive(); err != nil {
			l.session.end(err)
			return 0, err
		}
	}
	n := copy(p, l.unread)
	if l.unread = l.unread[n:]; len(l.unread) == 0 {
		returnBuffer(l.frame)
		l.frame, l.unread = nil, nil
	}
	return n, nil
}

func (l *link) receive() error {
	h := &l.incoming
	if _, err := io.ReadFull(l.carrier, h[:]); err != nil {
		return describe(err)
	}
	if h.body() > maxChunk {
		return fmt.Errorf("%w: it sent a frame of %d bytes", ErrViolation, h.body())
	}
	size := len(h) + h.body()
	l.frame = takeBuffer()
	*l.frame = slices.Grow(*l.frame, size)[:size]
	if _, err := io.ReadFull(l.carrier, (*l.frame)[copy(*l.frame, h[:]):]); err != nil {
		return describe(err)
	}
	l.unread = *l.frame
	return l.admit(h)
}

func (l *link) admit(h *header) error {
	switch {
	case h.kind() > typePing:
		return fmt.Errorf("%w: it sent a frame of type %d", ErrViolation, h.kind())
	case h.kind() == typePing && l.pings.Add(1) > maxPings:
		return fmt.Errorf("%w: it sent a flood of pings", ErrViolation)
	case h.marks(flagSYN):
		if err := l.session.announce(h.stream(), true); err != nil {
			return err
		}
	}
	if h.marks(flagFIN | flagRST) {
		l.session.closedByPeer(h.stream())
	}
	return nil
}

// Close is called by yamux when it stops, for whatever reason.
func (l *link) Close() error {
	l.session.end(ErrViolation)
	l.carrier.abort()
	return nil
}

// nested carries a session inside a stream.
type nested struct{ *Stream }

func (n nested) send(batch []byte) error {
	_, err := n.Write(batch)
	return err
}

func (n nested) hangUp() { _ = n.Close() }
func (n nested) abort()  { _ = n.Close() }

// buffers are shared by all sessions, so that an idle one holds none.
var buffers = sync.Pool{New: func() any { return new([]byte) }}

func takeBuffer() *[]byte { return buffers.Get().(*[]byte) } // the pool holds nothing else

func returnBuffer(b *[]byte) {
	if cap(*b) <= 8*maxChunk {
		*b = (*b)[:0]
		buffers.Put(b)
	}
}
