package store

import (
	"context"
	"database/sql"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/device-relay/device-relay/leasing"
)

// EventQuery selects history. Zero fields match everything.
type EventQuery struct {
	// After and Before bound the ids, and exclude themselves.
	After, Before int64
	Since         time.Time
	// Kind is a whole kind, or its first word, such as "host".
	Kind, Tenant, Host, Lease string
	// Search lists words, without spaces, that must each be somewhere in the event's text.
	Search      []string
	OldestFirst bool
	Limit       int
}

// Events returns the newest matches first, unless the query says otherwise.
func (s *Store) Events(ctx context.Context, q EventQuery) ([]leasing.Event, error) {
	if !q.Since.IsZero() {
		first, err := s.firstEventSince(ctx, q.Since)
		if err != nil {
			return nil, fmt.Errorf("read the history: %w", err)
		}
		q.After = max(q.After, first-1)
	}
	read := s.matchingEvents
	// Those who ask for the oldest first follow new events, which have no digest yet.
	if len(q.Search) > 0 && !q.OldestFirst {
		read = s.search
	}
	events, err := read(ctx, q)
	if err != nil {
		return nil, fmt.Errorf("read the history: %w", err)
	}
	return events, nil
}

func (s *Store) matchingEvents(ctx context.Context, q EventQuery) ([]leasing.Event, error) {
	var f filter
	f.where("id > ?", q.After)
	if q.Before > 0 {
		f.where("id < ?", q.Before)
	}
	if !q.Since.IsZero() {
		f.where("at + 0 >= ?", q.Since.UnixMilli()) // the sum keeps the planner on the order of ids
	}
	if q.Kind != "" {
		f.where("substr(kind, 1, 4) = substr(?, 1, 4)", storable(q.Kind)+".")
		f.where(`kind || '.' LIKE ? ESCAPE '\'`, likeLiteral(q.Kind)+".%")
	}
	for _, column := range [][2]string{{"tenant", q.Tenant}, {"host", q.Host}, {"lease", q.Lease}} {
		if column[1] != "" {
			f.where(column[0]+" = ?", storable(column[1]))
		}
	}
	if len(q.Search) > 0 {
		f.conditions = append(f.conditions, f.containing(eventText, q.Search))
	}
	order := "DESC"
	if q.OldestFirst {
		order = "ASC"
	}
	return queryAll(ctx, s.db, scanEvent, fmt.Sprintf(
		`SELECT id, at, kind, actor, tenant, run, host, device, lease, reason, detail, waited_ms, held_ms
		FROM events WHERE %s ORDER BY id %s LIMIT %d`, f.String(), order, q.Limit), f.args...)
}

// filter builds a WHERE clause, and the arguments of its statement.
type filter struct {
	conditions []string
	args       []any
}

// bind makes the question mark in an expression stand for value.
func (f *filter) bind(expression string, value any) string {
	f.args = append(f.args, value)
	return strings.ReplaceAll(expression, "?", "$"+strconv.Itoa(len(f.args)))
}

func (f *filter) where(condition string, value any) {
	f.conditions = append(f.conditions, f.bind(condition, value))
}

func (f *filter) String() string { return strings.Join(f.conditions, " AND ") }

// firstEventSince returns an id below which all events are older than since. Ids
// are only roughly in the order of time, so it gives up, with zero, on a long period.
func (s *Store) firstEventSince(ctx context.Context, since time.Time) (first int64, err error) {
	const most = 20_000
	err = s.db.QueryRowContext(ctx, `SELECT CASE WHEN COUNT(*) = $2 THEN 0 ELSE COALESCE(MIN(id), (SELECT last_event_id FROM pool)) END
		FROM (SELECT id FROM events WHERE at >= $1 ORDER BY at LIMIT $2) AS recent`, since.UnixMilli(), most).Scan(&first)
	return first, err
}

// LastEventID is the id of the newest event that was ever committed, or zero.
func (s *Store) LastEventID(ctx context.Context) (id int64, err error) {
	if err := s.db.QueryRowContext(ctx, `SELECT last_event_id FROM pool`).Scan(&id); err != nil {
		return 0, fmt.Errorf("read the history: %w", err)
	}
	return id, nil
}

func likeLiteral(text string) string {
	return strings.NewReplacer(`\`, `\\`, `%`, `\%`, `_`, `\_`).Replace(storable(text))
}

func scanEvent(rows *sql.Rows) (e leasing.Event, err error) {
	var at int64
	err = rows.Scan(&e.ID, &at, &e.Kind, &e.Actor, &e.Tenant, &e.Run, &e.Host, &e.Device, &e.Lease, &e.Reason, &e.Detail,
		(*millis)(&e.Waited), (*millis)(&e.Held))
	e.At = time.UnixMilli(at)
	return e, err
}

// millis reads a duration from a column of milliseconds.
type millis time.Duration

func (m *millis) Scan(column any) error {
	ms, ok := column.(int64)
	if !ok {
		return fmt.Errorf("a duration is stored as %T", column)
	}
	*m = millis(time.Duration(ms) * time.Millisecond)
	return nil
}

// historyBatch is the events that one transaction rolls up or deletes. It is
// small because grants wait for the same lock.
const historyBatch = 1000

// TidyHistory rolls events up into usage, deletes what is older than retention, and
// digests the rest for searches. Any number of replicas may call it at once.
func (s *Store) TidyHistory(ctx context.Context, retention time.Duration) error {
	for _, step := range []func(*Tx, time.Duration) (more bool, err error){(*Tx).rollUpUsage, (*Tx).pruneHistory, (*Tx).digestHistory} {
		for more := true; more; {
			err := s.Update(ctx, func(tx *Tx) (err error) {
				more, err = step(tx, retention)
				return err
			})
			if err != nil {
				return fmt.Errorf("tidy the history: %w", err)
			}
		}
	}
	return nil
}

func (tx *Tx) pruneHistory(retention time.Duration) (more bool, err error) {
	for _, step := range usageSteps() {
		if err := tx.exec(`DELETE FROM usage WHERE step_ms = $1 AND start_at < $2`,
			step.Milliseconds(), oldestKept(tx.Now, step, retention).UnixMilli()); err != nil {
			return false, err
		}
	}
	oldest := tx.Now.Add(-retention).UnixMilli()
	if err := tx.exec(`DELETE FROM digests WHERE oldest_at < $1`, oldest); err != nil {
		return false, err
	}
	result, err := tx.tx.ExecContext(tx.ctx, `DELETE FROM events WHERE id IN (SELECT id FROM events
		WHERE at < $1 AND (id <= (SELECT event_id FROM usage_progress) OR kind NOT LIKE 'lease.%') ORDER BY at LIMIT $2)`,
		oldest, historyBatch)
	if err != nil {
		return false, err
	}
	deleted, err := result.RowsAffected()
	return deleted == historyBatch, err
}
