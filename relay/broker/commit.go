package broker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay/store"
)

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
