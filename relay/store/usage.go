package store

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/device-relay/device-relay/leasing"
)

// Day is the longest step of usage. Days are those of UTC.
const Day = 24 * time.Hour

func usageSteps() []time.Duration { return []time.Duration{time.Minute, time.Hour, Day} }

// fineStepsKept is how many minutes, and how many hours, of usage are kept for charts.
const fineStepsKept = 180

// oldestKept is the start of the first period of a step that is still kept.
func oldestKept(now time.Time, step, retention time.Duration) time.Time {
	if step < Day {
		retention = min(retention, fineStepsKept*step)
	}
	return now.Add(-retention).Truncate(step)
}

// settleTime keeps new events out of the roll-up for much longer than a replica
// can lag. So a lease that a replica takes for running either is, or has its end
// among the events that [Store.Usage] reads one by one.
const settleTime = time.Minute

// Usage is one tenant's use in one period.
type Usage struct {
	Start  time.Time
	Tenant string
	// Leases counts grants, and Unserved the waits that ended without one.
	Leases, Unserved int64
	// Held is split between the periods that a lease spans. A wait counts in the one where it ends.
	Held, Waited, LongestWait time.Duration
}

// Add adds other's figures to u's.
func (u *Usage) Add(other Usage) {
	u.Leases += other.Leases
	u.Unserved += other.Unserved
	u.Held += other.Held
	u.Waited += other.Waited
	u.LongestWait = max(u.LongestWait, other.LongestWait)
}

// UsageQuery selects the periods that start at or after From, and before To.
type UsageQuery struct {
	// Step is a minute, an hour or a Day. From is a multiple of it.
	Step     time.Duration
	From, To time.Time
	// Leases are the unfinished ones. Those that are active count up to Now.
	Leases []*leasing.Lease
	Now    time.Time
}

// Usage returns each tenant's use in each period, by time and then by tenant.
func (s *Store) Usage(ctx context.Context, q UsageQuery) ([]Usage, error) {
	// One statement, so that the sums and the event that they reach are of one moment.
	var rolledUpTo int64
	stored, err := queryAll(ctx, s.db, func(rows *sql.Rows) (u Usage, err error) {
		var start int64
		err = rows.Scan(&rolledUpTo, &start, &u.Tenant, &u.Leases, &u.Unserved,
			(*millis)(&u.Held), (*millis)(&u.Waited), (*millis)(&u.LongestWait))
		u.Start = time.UnixMilli(start)
		return u, err
	}, `SELECT event_id, start_at, tenant, leases, unserved, held_ms, waited_ms, longest_wait_ms
		FROM usage_progress, usage WHERE step_ms = $1 AND start_at >= $2 AND start_at < $3
		UNION ALL SELECT event_id, -1, '', 0, 0, 0, 0, 0 FROM usage_progress`,
		q.Step.Milliseconds(), q.From.UnixMilli(), q.To.UnixMilli())
	if err != nil {
		return nil, fmt.Errorf("read usage: %w", err)
	}
	sums := newTally(q.Step, q.From, q.To)
	for _, u := range stored {
		if u.Start.UnixMilli() >= 0 {
			sums.add(u)
		}
	}
	running := map[string]*leasing.Lease{}
	for _, lease := range q.Leases {
		if lease.State == leasing.Active {
			running[lease.Handle] = lease
		}
	}
	for more := true; more; {
		events, err := usageEvents(ctx, s.db, rolledUpTo)
		if err != nil {
			return nil, fmt.Errorf("read usage: %w", err)
		}
		for _, e := range events {
			sums.addEvent(e)
			if rolledUpTo = e.ID; e.Kind == leasing.EventLeaseEnded {
				delete(running, e.Lease)
			}
		}
		more = len(events) == historyBatch
	}
	for _, lease := range running {
		sums.addHeld(lease.Tenant, lease.GrantedAt, q.Now)
	}
	return sums.sorted(), nil
}

// usageEvents reads the next batch of grants and ends, with only what usage needs of them.
func usageEvents(ctx context.Context, q querier, after int64) ([]leasing.Event, error) {
	return queryAll(ctx, q, scanEvent, `SELECT id, at, kind, '', tenant, '', '', '', lease, reason, '', waited_ms, held_ms
		FROM events WHERE substr(kind, 1, 4) = 'leas' AND id > $1 ORDER BY id LIMIT $2`, after, historyBatch)
}

func (tx *Tx) rollUpUsage(retention time.Duration) (more bool, err error) {
	var progress int64
	if err := tx.tx.QueryRowContext(tx.ctx, `SELECT event_id FROM usage_progress`).Scan(&progress); err != nil {
		return false, err
	}
	events, err := usageEvents(tx.ctx, tx.tx, progress)
	if err != nil {
		return false, err
	}
	// An event from far ahead, written under a wrong clock, must not hold up the rest.
	if i := slices.IndexFunc(events, func(e leasing.Event) bool { return tx.Now.Sub(e.At).Abs() < settleTime }); i >= 0 {
		events = events[:i]
	}
	if len(events) == 0 {
		return false, nil
	}
	for _, step := range usageSteps() {
		sums := newTally(step, oldestKept(tx.Now, step, retention), tx.Now.Add(Day))
		for _, e := range events {
			sums.addEvent(e)
		}
		if err := tx.addUsage(step, sums.sorted()); err != nil {
			return false, err
		}
	}
	return len(events) == historyBatch, tx.exec(`UPDATE usage_progress SET event_id = $1`, events[len(events)-1].ID)
}

func (tx *Tx) addUsage(step time.Duration, sums []Usage) error {
	return execEach(tx, `INSERT INTO usage (step_ms, start_at, tenant, leases, unserved, held_ms, waited_ms, longest_wait_ms)`,
		`ON CONFLICT (step_ms, start_at, tenant) DO UPDATE SET
		leases = usage.leases + excluded.leases, unserved = usage.unserved + excluded.unserved,
		held_ms = usage.held_ms + excluded.held_ms, waited_ms = usage.waited_ms + excluded.waited_ms,
		longest_wait_ms = CASE WHEN usage.longest_wait_ms > excluded.longest_wait_ms
			THEN usage.longest_wait_ms ELSE excluded.longest_wait_ms END`,
		sums, func(u Usage) ([]any, error) {
			return []any{
				step.Milliseconds(), u.Start.UnixMilli(), u.Tenant, u.Leases, u.Unserved,
				u.Held.Milliseconds(), u.Waited.Milliseconds(), u.LongestWait.Milliseconds(),
			}, nil
		})
}

// tally adds use up by tenant and period, and leaves out what is not between from and to.
type tally struct {
	step     time.Duration
	from, to time.Time
	sums     map[tallyKey]Usage
}

type tallyKey struct {
	start  int64
	tenant string
}

func newTally(step time.Duration, from, to time.Time) *tally {
	return &tally{step: step, from: from, to: to, sums: map[tallyKey]Usage{}}
}

// add counts u in the period that holds u.Start.
func (t *tally) add(u Usage) {
	u.Start = u.Start.Truncate(t.step).UTC()
	if !u.Start.Before(t.from) && u.Start.Before(t.to) {
		key := tallyKey{u.Start.UnixMilli(), u.Tenant}
		u.Add(t.sums[key])
		t.sums[key] = u
	}
}

func (t *tally) addEvent(e leasing.Event) {
	wait := Usage{Start: e.At, Tenant: e.Tenant, Waited: e.Waited, LongestWait: e.Waited}
	goesOn := e.Reason == string(leasing.CauseMoved) || e.Reason == string(leasing.CauseRetried)
	switch {
	case e.Kind == leasing.EventLeaseGranted:
		wait.Leases = 1
		t.add(wait)
	case e.Kind != leasing.EventLeaseEnded:
	case e.Held > 0:
		t.addHeld(e.Tenant, e.At.Add(-e.Held), e.At)
	case e.Waited > 0 && !goesOn:
		wait.Unserved = 1
		t.add(wait)
	}
}

func (t *tally) addHeld(tenant string, from, to time.Time) {
	if from.Before(t.from) {
		from = t.from
	}
	for from.Before(to) && from.Before(t.to) {
		held := min(to.Sub(from), from.Truncate(t.step).Add(t.step).Sub(from))
		t.add(Usage{Start: from, Tenant: tenant, Held: held})
		from = from.Add(held)
	}
}

func (t *tally) sorted() []Usage {
	return slices.SortedFunc(maps.Values(t.sums), func(a, b Usage) int {
		return cmp.Or(a.Start.Compare(b.Start), cmp.Compare(a.Tenant, b.Tenant))
	})
}
