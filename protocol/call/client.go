package call

import (
	"context"
	"sync"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
)

const (
	// OfflineWait is how long a request that was never sent waits for its host.
	OfflineWait = 20 * time.Second
	// maxInFlight calls to one host leave streams free for cancels. More wait their turn.
	maxInFlight = tunnel.MaxStreams - 32
	// idleLife is the least time for which an unused stream is kept; the most is twice that.
	idleLife = 10 * time.Second
)

// Opener opens a stream to a host, waiting for the host for as long as ctx lasts.
// instance names the run of the host agent at the other end.
type Opener func(ctx context.Context, hostID string) (stream *tunnel.Stream, instance string, err error)

// Client is the relay's end, for all hosts.
type Client struct {
	open   Opener
	ctx    context.Context
	cancel context.CancelFunc
	group  sync.WaitGroup

	mu    sync.Mutex // guards pools and their fields
	pools map[string]*pool
}

// pool holds the streams to a host that was called lately.
type pool struct {
	hostID string
	// turns has an element for each call in flight.
	turns chan struct{}
	users int
	// idle is a stack. The first stale of them have not been used since the last sweep.
	idle  []line
	stale int
	timer *time.Timer
}

// line is a stream and the run of the host agent that it leads to.
type line struct {
	*tunnel.Stream
	instance string
}

// NewClient returns a client that reaches hosts through open.
func NewClient(open Opener) *Client {
	c := &Client{open: open, pools: map[string]*pool{}}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// Call sends a command and waits for its reply to begin. ctx covers the reading
// too, and its end cancels the command. The error is a [*protocol.Error] or ctx's.
// The command's Body must not change until Call returns.
func (c *Client) Call(ctx context.Context, hostID string, command *protocol.Call) (*Reply, error) {
	if !fits(command) {
		return nil, tooLarge()
	}
	p := c.join(hostID)
	if err := p.takeTurn(ctx); err != nil {
		c.leave(p, line{})
		return nil, err
	}
	return begin(ctx, c, p, command)
}

func (p *pool) takeTurn(ctx context.Context) error {
	select {
	case p.turns <- struct{}{}:
		return nil
	default:
	}
	select {
	case p.turns <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(OfflineWait):
		return hostBusy()
	}
}

// Close closes the idle streams, and stops delivering cancels.
func (c *Client) Close() {
	c.mu.Lock()
	c.cancel()
	for _, p := range c.pools {
		p.timer.Stop()
		for _, l := range p.idle {
			_ = l.Close()
		}
		p.idle = nil
	}
	c.mu.Unlock()
	c.group.Wait()
}

func (c *Client) join(hostID string) *pool {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.pools[hostID]
	if p == nil {
		p = &pool{hostID: hostID, turns: make(chan struct{}, maxInFlight)}
		p.timer = time.AfterFunc(idleLife, func() { c.sweep(p) })
		c.pools[hostID] = p
	}
	p.users++
	return p
}

// leave undoes join, and keeps l if it is a stream.
func (c *Client) leave(p *pool, l line) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p.users--
	switch {
	case l.Stream == nil:
	case c.ctx.Err() != nil:
		_ = l.Close()
	default:
		p.idle = append(p.idle, l)
	}
}

// take returns an idle stream that is still open, or else opens one within patience.
func (c *Client) take(ctx context.Context, p *pool, patience time.Duration) (line, error) {
	c.mu.Lock()
	for last := len(p.idle) - 1; last >= 0; last-- {
		l := p.idle[last]
		p.idle[last] = line{}
		p.idle, p.stale = p.idle[:last], min(p.stale, last)
		select {
		case <-l.Done():
		default:
			c.mu.Unlock()
			return l, nil
		}
	}
	c.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	stream, instance, err := c.open(ctx, p.hostID)
	return line{stream, instance}, err
}

func (c *Client) sweep(p *pool) {
	c.mu.Lock()
	if c.ctx.Err() != nil {
		c.mu.Unlock()
		return
	}
	stale := p.idle[:p.stale]
	p.idle = append([]line(nil), p.idle[p.stale:]...)
	if p.stale = len(p.idle); p.stale == 0 && p.users == 0 {
		delete(c.pools, p.hostID)
	} else {
		p.timer.Reset(idleLife)
	}
	c.mu.Unlock()
	deadline := time.Now().Add(idleLife)
	for _, l := range stale {
		// Without this the host would take the close for a drop, and keep the last reply.
		_ = l.SetWriteDeadline(deadline)
		_ = (&request{kind: kindDone}).write(l)
		_ = l.Close()
	}
}

// hangUp tells the host to cancel a call, in the background and through reconnects.
// After ResumeWindow the host has cancelled it anyway.
func (c *Client) hangUp(hostID, id string, attempts uint32) {
	p := c.join(hostID)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return
	}
	c.group.Go(func() {
		ctx, cancel := context.WithTimeout(c.ctx, ResumeWindow)
		defer cancel()
		q := request{kind: kindCancel, attempt: attempts, call: protocol.Call{ID: id}}
		for retry := (Backoff{}); retry.Wait(ctx) == nil; {
			l, err := c.take(ctx, p, ResumeWindow)
			if err != nil {
				break
			}
			if q.attempt++; l.exchange(ctx, &q) {
				c.leave(p, l)
				return
			}
			_ = l.Close()
		}
		c.leave(p, line{})
	})
}

// exchange sends q and reports whether the host gave a final answer.
func (l line) exchange(ctx context.Context, q *request) bool {
	stop := context.AfterFunc(ctx, func() { _ = l.Close() })
	defer stop()
	if q.write(l) != nil {
		return false
	}
	answer, err := readPart(l, new([]byte))
	return err == nil && answer.flags&flagEnd != 0
}

// Backoff spaces the tries at reaching a host. Its zero value is ready.
type Backoff struct{ next time.Duration }

// Wait returns at once the first time, and then pauses ever longer, up to 100 ms.
func (b *Backoff) Wait(ctx context.Context) error {
	if b.next > 0 {
		select {
		case <-time.After(b.next):
		case <-ctx.Done():
		}
	}
	b.next = min(2*b.next+time.Millisecond, 100*time.Millisecond)
	return ctx.Err()
}
