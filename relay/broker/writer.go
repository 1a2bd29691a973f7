package broker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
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

// outcome is what a transaction read and wrote.
type outcome struct {
	theirs, ours leasing.Records
	events       []leasing.Event
	replicas     []store.Replica
	revision     int64
	forgot       bool
	health       health
}

func (b *Broker) commit(ctx context.Context, batch []*change, ticked bool) error {
	last, patience := b.health.Load(), hangTimeout
	if last.syncedAt.IsZero() {
		patience = startTimeout
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(patience, func() { cancel(fmt.Errorf("the database gave no answer for %s", patience)) })
	defer watchdog.Stop()

	var out *outcome
	err := b.config.Store.Update(ctx, func(tx *store.Tx) error {
		tx.Progress = func() { watchdog.Reset(patience) }
		tx.Progress()
		out = &outcome{health: health{storeTime: tx.Now, syncedAt: time.Now()}, replicas: b.Replicas()}
		if err := b.readTheirs(tx, out, tx.Now.Sub(last.storeTime) > reloadAfter); err != nil {
			return err
		}
		b.allowForGap(last, tx.Now)
		// After a failure, the waits that could not be ended must not be granted first.
		return b.decide(tx, out, batch, ticked || last.err != nil)
	})
	if err != nil {
		err = errors.Join(err, context.Cause(ctx))
		b.fail(last, err, out != nil)
		return err
	}
	if last.err != nil {
		b.config.Logger.Info("the database works again")
	}
	b.writer.took = time.Since(out.health.syncedAt)
	b.publish(out)
	return nil
}

// allowForGap keeps the time since the last transaction from counting against
// those who could not write meanwhile.
func (b *Broker) allowForGap(last *health, now time.Time) {
	w, gap := &b.writer, now.Sub(last.storeTime)
	if gap > renewalLag/2 {
		w.stalledAt = now
	}
	if last.err != nil || gap > hangTimeout {
		w.resumedAt = now
	}
	// Nobody could renew or reconnect, or the clock has jumped. A commit that was only
	// slow is no such time, and writing every lease would make the next one slower.
	if last.err != nil || gap-w.took > hangTimeout {
		w.draft.Resume(now)
	}
}

func (b *Broker) readTheirs(tx *store.Tx, out *outcome, reload bool) (err error) {
	since := b.writer.revision
	if tx.Revision < since {
		return errWentBack
	}
	if reload {
		since = 0
	}
	if out.theirs, err = tx.RecordsSince(since); err != nil {
		return err
	}
	if reload {
		out.theirs.Hosts = append(out.theirs.Hosts, vanishedHosts(b.writer.draft.Hosts(), out.theirs.Hosts, tx.Now)...)
		out.theirs.Leases = append(out.theirs.Leases, vanishedLeases(b.writer.draft.Leases(), out.theirs.Leases)...)
	}
	b.writer.draft.Load(out.theirs)
	return nil
}

// vanishedHosts returns, as removed, the hosts that the store forgot while this replica was cut off.
func vanishedHosts(known, stored []*leasing.Host, now time.Time) (removed []*leasing.Host) {
	for _, host := range missing(known, stored, func(h *leasing.Host) string { return h.ID }) {
		removed = append(removed, &leasing.Host{ID: host.ID, Name: host.Name, RemovedAt: now})
	}
	return removed
}

// vanishedLeases does the same for leases, which it returns as ended.
func vanishedLeases(known, stored []*leasing.Lease) (ended []*leasing.Lease) {
	for _, lease := range missing(known, stored, func(l *leasing.Lease) string { return l.Handle }) {
		gone := *lease
		gone.State, gone.ClaimedHost, gone.Detail = leasing.Ended, "", "it ended long ago"
		ended = append(ended, &gone)
	}
	return ended
}

// missing reduces known to the records that are not stored.
func missing[T any](known, stored []T, key func(T) string) []T {
	keys := make(map[string]bool, len(stored))
	for _, record := range stored {
		keys[key(record)] = true
	}
	return slices.DeleteFunc(known, func(record T) bool { return keys[key(record)] })
}

func (b *Broker) decide(tx *store.Tx, out *outcome, batch []*change, ticked bool) error {
	draft := b.writer.draft
	var refusals []leasing.Event
	if ticked {
		refusals = b.refusals.take()
		if err := b.keepHouse(tx, out); err != nil {
			return err
		}
		b.sweep(draft, tx.Now, out.replicas)
	}
	for _, c := range batch {
		if c.apply != nil {
			c.err = c.apply(draft, tx.Now)
			tx.Progress()
		}
	}
	draft.Collect(b.isAwaited)
	draft.Schedule(tx.Now)
	out.ours, out.events = draft.TakeChanges()
	if err := tx.PutRecords(out.ours); err != nil {
		return err
	}
	if err := tx.AppendEvents(slices.Concat(refusals, out.events)...); err != nil {
		return err
	}
	out.revision = tx.Revision
	return nil
}

// keepHouse finds out which replicas are alive, and drops what is old.
func (b *Broker) keepHouse(tx *store.Tx, out *outcome) (err error) {
	if out.forgot = tx.Now.Sub(b.writer.forgottenAt) > forgetEvery; out.forgot {
		b.writer.forgottenAt = tx.Now
		b.writer.draft.Forget(tx.Now)
		if err := tx.Forget(); err != nil {
			return err
		}
	}
	if !b.config.Store.Shared() {
		out.replicas = []store.Replica{b.self}
		return nil
	}
	// After an outage the others need time to come back too.
	if tx.Now.Sub(b.writer.resumedAt) > replicaSilence {
		if err := tx.DropSilentReplicas(replicaSilence); err != nil {
			return err
		}
	}
	out.replicas, err = tx.TouchReplica(b.self)
	return err
}

// sweep writes down this replica's renewals, and then acts on the time.
func (b *Broker) sweep(draft *leasing.Pool, now time.Time, replicas []store.Replica) {
	b.mu.RLock()
	defer b.mu.RUnlock()
	for handle, activity := range b.activities {
		// Another replica may have ended it, even so long ago that it is forgotten.
		if lease := draft.LeaseByHandle(handle); lease != nil {
			if renewal, news := activity.since(lease, now); news {
				_, _ = draft.Renew(handle, renewal)
			}
		}
	}
	for hostID, link := range b.links {
		if rtt := link.tunnel.RTT(); rtt > 0 && now.Sub(link.rttNotedAt) > rttEvery {
			link.rttNotedAt = now
			draft.NoteRTT(hostID, link.epoch, rtt)
		}
	}
	lag := b.renewalLag()
	if lag > 0 && now.Sub(b.writer.stalledAt) < lag {
		lag = replicaSilence // the others were held up too, and have renewals to write
	}
	draft.Sweep(now, leasing.Facts{
		ReplicaLives: func(id string) bool {
			return slices.ContainsFunc(replicas, func(r store.Replica) bool { return r.ID == id })
		},
		Awaited:      func(l *leasing.Lease) bool { return l.Replica != b.self.ID || b.awaited[l.ID] != nil },
		TokenRevoked: b.config.TokenRevoked,
		RenewalLag:   lag,
		// A wait outlives its caller only if the store failed.
		MayHaveOrphans: now.Sub(b.writer.resumedAt) < replicaSilence,
	})
}

func (b *Broker) renewalLag() time.Duration {
	if b.config.Store.Shared() {
		return renewalLag
	}
	return 0
}

// fail throws away a draft that was not stored. If the commit did go through, the
// next transaction reads it back like any other replica's.
func (b *Broker) fail(last *health, err error, drafted bool) {
	if last.err == nil && !last.syncedAt.IsZero() {
		b.config.Logger.Error("the database failed; live leases go on, and nothing can be granted", "error", err)
	}
	b.health.Store(&health{storeTime: last.storeTime, syncedAt: last.syncedAt, err: err})
	if drafted {
		b.writer.draft = leasing.NewPool(b.config.Limits, rand.Reader)
		b.writer.draft.Load(read(b, (*leasing.Pool).Records))
	}
}
