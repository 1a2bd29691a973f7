package broker

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

// A host reports a few times for each lease. One that floods waits, and costs others nothing.
const (
	reportsPerSecond = 20
	reportBurst      = 100
)

// Tunnel is the control stream of one connection from a host.
type Tunnel interface {
	// Receive waits for the next message. Its error is worded for admins.
	Receive() (protocol.HostMessage, error)
	Send(protocol.RelayMessage) error
	// Close says goodbye, unless that is nil, and ends the connection. It is quick
	// even if the host is frozen, and can be called twice.
	Close(goodbye *protocol.Goodbye)
	// Done is closed when the connection has ended.
	Done() <-chan struct{}
	RTT() time.Duration
}

// link keeps a host told of its leases.
type link struct {
	broker *Broker
	hostID string
	tunnel Tunnel
	epoch  int64
	// rttNotedAt is the writer's.
	rttNotedAt time.Time

	// mu guards telling and stale. At most one goroutine tells, and only while there is news.
	mu             sync.Mutex
	telling, stale bool
	told           *protocol.Assignments
}

// ServeHost holds the conversation on a host's tunnel until that ends or ctx does.
func (b *Broker) ServeHost(ctx context.Context, hostID, instance string, tunnel Tunnel) {
	stop := context.AfterFunc(ctx, func() { tunnel.Close(restarting()) })
	defer stop()
	l := &link{broker: b, hostID: hostID, tunnel: tunnel}
	err := l.converse(ctx, instance)

	reason := err.Error()
	switch bad, isBad := errors.AsType[*badReportError](err); {
	case ctx.Err() != nil:
		reason = "the relay that held its tunnel stopped"
	case isBad:
		tunnel.Close(&protocol.Goodbye{Reason: protocol.GoodbyeRefused, Message: bad.Error()})
	}
	tunnel.Close(nil)

	b.mu.Lock()
	if b.links[hostID] == l {
		delete(b.links, hostID)
	}
	b.mu.Unlock()
	// This fails only if the replica stops, which the others notice by themselves.
	_ = b.persist(ctx, nil, func(pool *leasing.Pool, now time.Time) error {
		pool.Disconnect(now, hostID, l.epoch, reason)
		return nil
	})
}

func restarting() *protocol.Goodbye {
	return &protocol.Goodbye{Reason: protocol.GoodbyeRestarting, Message: "the relay asks for a new connection"}
}

func (l *link) converse(ctx context.Context, instance string) error {
	b, pace := l.broker, rate.NewLimiter(reportsPerSecond, reportBurst)
	for first := true; ; first = false {
		message, err := l.tunnel.Receive()
		if err != nil {
			return err
		}
		inventory, leases, err := checkReport(message, first)
		if err != nil {
			return err
		}
		var epoch int64
		err = b.persist(ctx, l.tunnel.Done(), func(pool *leasing.Pool, now time.Time) (err error) {
			if epoch = l.epoch; first {
				if epoch, err = pool.Connect(now, l.hostID, instance, b.self.ID, l.tunnel.RTT()); err != nil {
					return err
				}
			}
			pool.Report(now, l.hostID, epoch, inventory, leases)
			return nil
		})
		if err != nil {
			return err
		}
		if first {
			l.register(epoch)
		}
		if err := pace.Wait(ctx); err != nil {
			return err
		}
	}
}

// persist is [Broker.write] that waits for a store that is away, so that a host's
// tunnel carries commands meanwhile and its news is not lost.
func (b *Broker) persist(ctx context.Context, pointless <-chan struct{}, apply func(*leasing.Pool, time.Time) error) error {
	for {
		err := b.write(context.WithoutCancel(ctx), func(pool *leasing.Pool, now time.Time) error {
			select {
			case <-pointless:
				// A newer tunnel may have been recorded already.
				return errors.New("the connection was closed")
			default:
				return apply(pool, now)
			}
		})
		if failure, ok := errors.AsType[*protocol.Error](err); !ok || !failure.Retriable {
			return err
		}
		if pointless != nil && b.cutOff.Load() {
			return err // the host must dial a replica that can record it, or its leases are lost
		}
		select {
		case <-ctx.Done():
			return err
		case <-b.stopped:
			return err
		case <-pointless:
			return err
		case <-time.After(tick):
		}
	}
}

func (l *link) register(epoch int64) {
	b := l.broker
	b.mu.Lock()
	defer b.mu.Unlock()
	l.epoch = epoch
	other := b.links[l.hostID]
	if other == nil || other.epoch < epoch {
		b.links[l.hostID] = l
	}
	other.wake() // whichever is older says goodbye
	l.wake()
}

// wake has the link look at the view again. It never blocks.
func (l *link) wake() {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stale = true
	if !l.telling {
		l.telling = true
		go l.tell()
	}
}

func (l *link) tell() {
	for l.takeStale() {
		assignments, goodbye := l.news()
		switch {
		case goodbye != nil:
			l.tunnel.Close(goodbye)
		case l.told != nil && l.told.Draining == assignments.Draining && slices.Equal(l.told.Leases, assignments.Leases):
		case l.tunnel.Send(protocol.RelayMessage{Assigned: assignments}) != nil:
			l.tunnel.Close(nil)
		default:
			l.told = assignments
		}
	}
}

func (l *link) takeStale() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.telling, l.stale = l.stale, false
	return l.telling
}

// news returns what the host should have, or why its tunnel must close.
func (l *link) news() (*protocol.Assignments, *protocol.Goodbye) {
	b := l.broker
	b.mu.RLock()
	defer b.mu.RUnlock()
	host, ok := b.view.Host(l.hostID)
	switch {
	case !ok:
		return nil, &protocol.Goodbye{Reason: protocol.GoodbyeRemoved, Message: "an admin removed this host from the pool"}
	case host.Epoch != l.epoch:
		return nil, &protocol.Goodbye{Reason: protocol.GoodbyeReplaced, Message: "a newer connection has this host's credential"}
	case !host.Online() || b.cutOff.Load(): // the other replicas take this one for dead
		return nil, restarting()
	}
	assignments := &protocol.Assignments{Draining: host.Drained}
	for _, lease := range b.view.LeasesOn(host) {
		wish := protocol.WishClean
		switch lease.State { // the others are being cleaned, or on no host
		case leasing.Reserving:
			wish = protocol.WishStart
		case leasing.Active:
			wish = protocol.WishKeep
		}
		assignments.Leases = append(assignments.Leases, protocol.Assignment{Handle: lease.Handle, Wish: wish, OfferID: lease.Offer.ID})
	}
	return assignments, nil
}
