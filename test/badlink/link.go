// Package badlink is a TCP link on loopback that is as slow or as broken as a
// test wants it. A client dials the link instead of its server.
package badlink

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Direction is one way along a link.
type Direction int

// Up is from whoever dials to the target, and Down is back.
const (
	Up Direction = iota
	Down
)

// Shape is how each direction of a link carries bytes. The zero value is as fast
// as loopback.
type Shape struct {
	// Delay is one way: half the round trip.
	Delay time.Duration
	// BitsPerSecond caps all of the link's connections together. Zero is no cap.
	BitsPerSecond int64
	// Queue is how many bytes of one connection may wait for the cap, as in a
	// router's buffer. Bytes of other connections wait behind them. The default is 64 KiB.
	Queue int
}

// socketOptions keeps a capped link's queue out of the kernel, where loopback's
// large segments and buffers would let megabytes wait.
func (s Shape) socketOptions(_, _ string, socket syscall.RawConn) error {
	if s.BitsPerSecond == 0 {
		return nil
	}
	const receiveBuffer = 32 << 10
	var optionErr error
	err := socket.Control(func(fd uintptr) {
		optionErr = errors.Join(
			syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG, minSegment),
			syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, receiveBuffer))
	})
	return errors.Join(err, optionErr)
}

// Link forwards connections to a target.
type Link struct {
	listener net.Listener
	target   string
	dialer   net.Dialer
	stop     context.CancelFunc
	running  sync.WaitGroup
	accepted atomic.Int64
	bytes    [2]atomic.Int64

	mu          sync.Mutex
	connections map[*connection]struct{}
	shape       Shape
	// busyUntil is when each direction will have sent all that is queued.
	busyUntil [2]time.Time
	// untilCut counts down the bytes to a planned cut. Zero is no plan.
	untilCut [2]int64
	// flowing is closed unless the link is stalled.
	flowing chan struct{}
	// swallowing and refusing are the fate of new connections.
	swallowing, refusing bool
}

// Listen opens a link to target, a host:port, on a free loopback port.
func Listen(target string, shape Shape) (*Link, error) {
	config := net.ListenConfig{Control: shape.socketOptions}
	config.SetMultipathTCP(false) // it takes no segment size
	listener, err := config.Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	return Serve(listener, target, shape), nil
}

// Serve opens a link from a listener, which it then owns, to target.
func Serve(listener net.Listener, target string, shape Shape) *Link {
	ctx, stop := context.WithCancel(context.Background())
	l := &Link{
		listener: listener, target: target, stop: stop, shape: shape, dialer: net.Dialer{Control: shape.socketOptions},
		connections: map[*connection]struct{}{}, flowing: make(chan struct{}),
	}
	close(l.flowing)
	l.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			l.accepted.Add(1)
			l.running.Go(func() { l.carry(ctx, client) })
		}
	})
	return l
}

// Addr is the host:port to dial.
func (l *Link) Addr() string { return l.listener.Addr().String() }

// URL is Addr as an http URL.
func (l *Link) URL() string { return "http://" + l.Addr() }

// Close cuts every connection and waits for the link's goroutines.
func (l *Link) Close() {
	l.listener.Close()
	l.stop()
	l.running.Wait()
}

// Bytes counts what has been delivered in one direction.
func (l *Link) Bytes(direction Direction) int64 { return l.bytes[direction].Load() }

// Accepted counts the connections that have been made to the link.
func (l *Link) Accepted() int { return int(l.accepted.Load()) }

// Open counts the connections that it is carrying.
func (l *Link) Open() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.connections)
}

// SetShape applies to bytes that enter the link from now on. Under a cap that
// [Listen] did not know of, the kernel's buffers add to the queue.
func (l *Link) SetShape(shape Shape) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.shape = shape
}

// Cut resets every connection at both ends, and loses what was on its way. New
// connections work.
func (l *Link) Cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.connections {
		c.reset()
	}
}

// CutAfter plans one [Link.Cut] for when n more bytes have gone in a direction.
func (l *Link) CutAfter(direction Direction, n int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.untilCut[direction] = max(n, 1)
}

// Refuse is a [Link.Cut] that also resets new connections, until [Link.Restore].
func (l *Link) Refuse() {
	l.mu.Lock()
	l.refusing = true
	l.mu.Unlock()
	l.Cut()
}

// Stall delivers nothing until [Link.Restore], and loses nothing. Senders block
// once the buffers are full.
func (l *Link) Stall() {
	l.mu.Lock()
	defer l.mu.Unlock()
	select {
	case <-l.flowing:
		l.flowing = make(chan struct{})
	default:
	}
}

// BlackHole silently drops all that is sent, as a NAT does that has forgotten its
// connections: neither end hears from the other again, not even that it has
// closed. So it goes for connections made before [Link.Restore] too.
func (l *Link) BlackHole() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.swallowing = true
	for c := range l.connections {
		c.swallowed.Store(true)
	}
}

// Restore ends a stall, and lets new connections through.
func (l *Link) Restore() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.swallowing, l.refusing = false, false
	select {
	case <-l.flowing:
	default:
		close(l.flowing)
	}
}
