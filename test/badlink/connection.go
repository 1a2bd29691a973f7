package badlink

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	defaultQueue = 64 << 10
	// maxSegment and minSegment bound what is read, and so delivered, at once.
	maxSegment = 64 << 10
	minSegment = 1460
	// maxInFlight bounds the segments that one direction of a connection holds. It
	// is enough for 1 Gbit/s with a delay of 100 ms, and soon fills in a stall.
	maxInFlight = 256
)

// connection is one client's way through the link.
type connection struct {
	link      *Link
	ctx       context.Context
	cancel    context.CancelFunc
	swallowed atomic.Bool
	// ends are the client and, once dialled, the target. link.mu guards the slice.
	ends []net.Conn
}

// segment is some bytes on their way, or the end of them.
type segment struct {
	data    []byte
	err     error
	arrives time.Time
}

func (l *Link) carry(ctx context.Context, client net.Conn) {
	c := &connection{link: l, ends: []net.Conn{client}}
	c.ctx, c.cancel = context.WithCancel(ctx)
	defer c.cancel()
	defer client.Close()
	if !l.admit(c) {
		abort(client)
		return
	}
	defer l.forget(c)
	defer context.AfterFunc(c.ctx, func() { abort(client) })()
	if c.swallowed.Load() {
		_, _ = io.Copy(io.Discard, client) // until the client gives up
		return
	}
	target, err := l.dialer.DialContext(c.ctx, "tcp", l.target)
	if err != nil {
		abort(client)
		return
	}
	defer target.Close()
	defer context.AfterFunc(c.ctx, func() { abort(target) })()
	l.mu.Lock()
	c.ends = append(c.ends, target)
	l.mu.Unlock()

	var pumps sync.WaitGroup
	for direction, ends := range [][2]net.Conn{Up: {client, target}, Down: {target, client}} {
		wire := make(chan segment, maxInFlight)
		pumps.Go(func() { c.receive(Direction(direction), ends[0], wire) })
		pumps.Go(func() { c.deliver(Direction(direction), wire, ends[1]) })
	}
	pumps.Wait()
}

func (l *Link) admit(c *connection) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.refusing {
		c.swallowed.Store(l.swallowing)
		l.connections[c] = struct{}{}
	}
	return !l.refusing
}

func (l *Link) forget(c *connection) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.connections, c)
}

// reset is called with link.mu held. Nothing is delivered once it returns.
func (c *connection) reset() {
	c.cancel()
	for _, end := range c.ends {
		abort(end)
	}
}

// abort closes with a reset rather than an orderly end.
func abort(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // fails only if it is closed already
	}
	conn.Close()
}

// receive puts what one end sends on the wire, and stops reading while its queue is full.
func (c *connection) receive(direction Direction, from net.Conn, wire chan<- segment) {
	buffer := make([]byte, maxSegment)
	for {
		n, err := from.Read(buffer)
		for data := buffer[:n]; len(data) > 0; {
			size, arrives, room := c.link.schedule(direction, len(data))
			if !c.send(wire, segment{data: slices.Clone(data[:size]), arrives: arrives}) || !c.sleepUntil(room) {
				return
			}
			data = data[size:]
		}
		if err != nil {
			_, arrives, _ := c.link.schedule(direction, 0)
			c.send(wire, segment{err: err, arrives: arrives})
			return
		}
	}
}

func (c *connection) send(wire chan<- segment, s segment) bool {
	select {
	case wire <- s:
		return true
	case <-c.ctx.Done():
		return false
	}
}

// schedule takes size of n bytes. It says when they arrive, and when the queue has room for more.
func (l *Link) schedule(direction Direction, n int) (size int, arrives, room time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now, shape := time.Now(), l.shape
	if shape.BitsPerSecond == 0 {
		return n, now.Add(shape.Delay), now
	}
	timeFor := func(bytes int) time.Duration {
		return time.Duration(float64(bytes) * 8 / float64(shape.BitsPerSecond) * float64(time.Second))
	}
	size = min(n, max(minSegment, int(shape.BitsPerSecond/8/1000))) // about a millisecond's worth
	if l.busyUntil[direction].Before(now) {
		l.busyUntil[direction] = now
	}
	sent := l.busyUntil[direction].Add(timeFor(size))
	l.busyUntil[direction] = sent
	return size, sent.Add(shape.Delay), sent.Add(-timeFor(cmp.Or(shape.Queue, defaultQueue)))
}

// deliver hands each segment to the other end when it is due.
func (c *connection) deliver(direction Direction, wire <-chan segment, to net.Conn) {
	for {
		var s segment
		select {
		case s = <-wire:
		case <-c.ctx.Done():
			return
		}
		switch {
		case !c.sleepUntil(s.arrives) || !c.waitOutStall():
			return
		case s.err != nil:
			c.pass(s.err, to)
			return
		case !c.swallowed.Load():
			c.write(direction, s.data, to)
		}
	}
}

// pass tells an end that the other has finished or failed.
func (c *connection) pass(err error, to net.Conn) {
	half, ok := to.(interface{ CloseWrite() error })
	if !c.swallowed.Load() && (!ok || !errors.Is(err, io.EOF) || half.CloseWrite() != nil) {
		c.cancel()
	}
}

func (c *connection) write(direction Direction, data []byte, to net.Conn) {
	allowed, cut := c.link.spend(direction, len(data))
	// Counted first, so that whoever has read the bytes finds them counted.
	c.link.bytes[direction].Add(int64(allowed))
	n, err := to.Write(data[:allowed])
	c.link.bytes[direction].Add(int64(n - allowed))
	if cut {
		c.link.Cut()
	}
	if err != nil {
		c.cancel()
	}
}

// spend counts n bytes towards a planned cut, and says how many come before it.
func (l *Link) spend(direction Direction, n int) (allowed int, cut bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	left := &l.untilCut[direction]
	if *left == 0 {
		return n, false
	}
	allowed = int(min(int64(n), *left))
	*left -= int64(allowed)
	return allowed, *left == 0
}

func (c *connection) waitOutStall() bool {
	c.link.mu.Lock()
	flowing := c.link.flowing
	c.link.mu.Unlock()
	select {
	case <-flowing:
	case <-c.ctx.Done():
	}
	return c.ctx.Err() == nil
}

func (c *connection) sleepUntil(when time.Time) bool {
	if wait := time.Until(when); wait > 0 {
		select {
		case <-time.After(wait):
		case <-c.ctx.Done():
		}
	}
	return c.ctx.Err() == nil
}
