package broker

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store"
)

const (
	// OutageLimit is how long live leases work without the store. A replica that
	// cannot hear of releases and revocations must not serve for ever.
	OutageLimit = 10 * time.Minute

	// tick is how often time is acted on, renewals are written, and other
	// replicas' commits are looked for.
	tick = 500 * time.Millisecond
	// renewalLag is how late another replica's renewal may be stored.
	renewalLag = 4 * tick
	// replicaSilence is how long a replica may miss its ticks before it counts as dead.
	replicaSilence = 10 * time.Second
	// hangTimeout bounds each step of a transaction. A bound on the whole would fail
	// a large one again and again. A relay that starts has more patience.
	hangTimeout, startTimeout = 5 * time.Second, time.Minute
	// rttEvery keeps unsteady links from having their hosts' records written all the time.
	rttEvery = 30 * time.Second
	// reloadAfter is well within the time for which ended leases and removed hosts stay in the store.
	reloadAfter = 30 * time.Minute
	forgetEvery = time.Minute
	maxBatch    = 500
)

// writer is the state of the goroutine that commits.
type writer struct {
	draft *leasing.Pool
	// revision is the store's revision that the view has reached.
	revision int64
	// took is how long the last transaction that worked held the lock.
	took time.Duration
	// stalledAt and resumedAt are the ends of the last short and long gap between transactions.
	stalledAt, resumedAt, forgottenAt time.Time
}

// change is one caller's part of a transaction. If apply fails, it has changed nothing.
type change struct {
	apply func(pool *leasing.Pool, now time.Time) error
	// tick asks for a sweep first.
	tick bool
	err  error
	done chan struct{}
}

// errWentBack stops the relay. If it carried on, then once other replicas' commits had
// passed its revision, it would act on leases that the database has lost.
var errWentBack = errors.New("the database has gone back to an earlier state, as after a restore or a failover; start the relay again to load it")

func errStoreAway() error {
	return &protocol.Error{
		Status: http.StatusServiceUnavailable, Code: protocol.CodeCommandFailed, Reason: "STORE_UNAVAILABLE", Retriable: true,
		Message: "The relay cannot write to its database, so it can grant or change nothing just now",
		Hint:    "Try again shortly. If this lasts, the pool's admin finds the cause in the relay's log: a full disk, or a database that is down, locked or damaged.",
	}
}

// write applies a change and returns once it is stored and in the view. Once
// begun it is seen through, so that the caller knows what became of it.
func (b *Broker) write(ctx context.Context, apply func(*leasing.Pool, time.Time) error) error {
	return b.submit(ctx, &change{apply: apply})
}

// writeInTurn is [Broker.write] for a tenant's change that may look at every host.
func (b *Broker) writeInTurn(ctx context.Context, tenant string, apply func(*leasing.Pool, time.Time) error) error {
	done, waited := b.writeTurns.take(tenant)
	defer done()
	// Or each turn in a long line would wait out a store that hangs.
	if err := b.Ready(); waited && err != nil {
		return err
	}
	return b.write(ctx, apply)
}

func (b *Broker) submit(ctx context.Context, c *change) error {
	c.done = make(chan struct{})
	select {
	case b.changes <- c:
		<-c.done
		return c.err
	case <-b.stopped:
		return errStopping()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// catchUp brings the view up to date before something is refused on its word:
// another replica may have answered the caller a moment ago.
func (b *Broker) catchUp(ctx context.Context) error {
	if !b.config.Store.Shared() {
		return nil
	}
	if err := b.Ready(); err != nil {
		return err
	}
	return b.submit(ctx, &change{})
}

// Run commits changes until ctx ends, or the store has lost some that it had confirmed.
func (b *Broker) Run(ctx context.Context) error {
	defer close(b.stopped)
	announced := make(chan int64, 1)
	var listener sync.WaitGroup
	defer listener.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if b.config.Store.Shared() {
		listener.Go(func() { b.listen(ctx, announced) })
		defer b.leave(context.WithoutCancel(ctx))
	}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		var batch []*change
		var ticked bool
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
			ticked = true
		case revision := <-announced:
			if revision <= b.writer.revision {
				continue
			}
		case c := <-b.changes:
			batch = append(batch, c)
		}
		batch = b.gather(batch)
		ticked = ticked || slices.ContainsFunc(batch, func(c *change) bool { return c.tick })
		var err error
		if ticked || !b.needsNoCommit(ctx, batch) {
			err = b.commit(context.WithoutCancel(ctx), batch, ticked)
		}
		for _, c := range batch {
			if err != nil {
				c.err = errStoreAway()
			}
			close(c.done)
		}
		if errors.Is(err, errWentBack) {
			return err
		}
	}
}

// needsNoCommit reports whether the batch only asks to catch up, and there is no news.
// Any caller can ask for that with an unknown id, so it must not take the pool's lock.
func (b *Broker) needsNoCommit(ctx context.Context, batch []*change) bool {
	if len(batch) == 0 || slices.ContainsFunc(batch, func(c *change) bool { return c.apply != nil }) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, tick)
	defer cancel()
	revision, err := b.config.Store.Revision(ctx)
	return err == nil && revision == b.writer.revision
}

// gather adds the changes that are waiting, so that a burst shares one write to disk.
func (b *Broker) gather(batch []*change) []*change {
	for len(batch) < maxBatch {
		select {
		case c := <-b.changes:
			batch = append(batch, c)
		default:
			return batch
		}
	}
	return batch
}

func (b *Broker) listen(ctx context.Context, announced chan int64) {
	for {
		err := b.config.Store.Listen(ctx, func(revision int64) {
			select {
			case <-announced: // only the newest matters
			default:
			}
			announced <- revision
		})
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Second):
			b.config.Logger.Debug("listening for commits again", "error", err)
		}
	}
}

func (b *Broker) leave(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if err := b.config.Store.Update(ctx, func(tx *store.Tx) error { return tx.DropReplica(b.self.ID) }); err != nil {
		b.config.Logger.Warn("could not tell the other replicas that this one stops", "error", err)
	}
}
