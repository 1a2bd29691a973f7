// Package store keeps the pool's state in SQLite or PostgreSQL. All queries are
// shared; sqlite.go and postgres.go hold the little that differs.
package store

import (
	"context"
	"database/sql"
	"fmt"
	"strconv"
	"time"
)

// Config says which database to open. A DatabaseURL wins over the DataDir.
type Config struct {
	DataDir     string
	DatabaseURL string
}

// dialect is the SQL that differs between the databases.
type dialect struct {
	// lockPool returns the revision, the last event's id and the time in epoch ms,
	// and keeps other writers out until the transaction ends.
	lockPool string
	// lockSchema does the same for migrations, before there is a table to lock.
	lockSchema string
	// announce tells other replicas of a commit.
	announce string
}

// Store is safe for concurrent use.
type Store struct {
	db      *sql.DB
	dialect dialect
	// url is empty on SQLite.
	url string
	// writer queues this process's transactions, since SQLite would make them poll.
	writer chan struct{}
}

// Open connects to the database and brings its schema up to date.
func Open(ctx context.Context, config Config) (*Store, error) {
	s := &Store{url: config.DatabaseURL, writer: make(chan struct{}, 1)}
	var where string
	var err error
	if s.Shared() {
		where, s.dialect = "the PostgreSQL database", postgresDialect()
		s.db, err = openPostgres(config.DatabaseURL)
	} else {
		where, s.dialect = "the database "+SQLitePath(config.DataDir), sqliteDialect()
		s.db, err = openSQLite(config.DataDir)
	}
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", where, err)
	}
	if err := s.migrate(ctx); err != nil {
		_ = s.db.Close()
		return nil, fmt.Errorf("open %s: %w", where, err)
	}
	return s, nil
}

// Shared reports whether other replicas may use the database too.
func (s *Store) Shared() bool { return s.url != "" }

// Close waits for queries in flight.
func (s *Store) Close() error { return s.db.Close() }

// Tx is a transaction that holds the pool-wide write lock.
type Tx struct {
	ctx context.Context
	tx  *sql.Tx
	// Now is the database's time, which all replicas agree on.
	Now time.Time
	// Revision counts the commits that changed records or history.
	Revision int64
	// Progress is called before each write and for each record read, so that a
	// transaction that is slow can be told from one that hangs.
	Progress    func()
	lastEventID int64
	advanced    bool
}

// Update runs change in a transaction, and returns nil once that is durable.
func (s *Store) Update(ctx context.Context, change func(*Tx) error) error {
	select {
	case s.writer <- struct{}{}:
		defer func() { <-s.writer }()
	case <-ctx.Done():
		return fmt.Errorf("wait for the database: %w", ctx.Err())
	}
	return s.transact(ctx, func(sqlTx *sql.Tx) error {
		tx := &Tx{ctx: ctx, tx: sqlTx, Progress: func() {}}
		var now int64
		if err := sqlTx.QueryRowContext(ctx, s.dialect.lockPool).Scan(&tx.Revision, &tx.lastEventID, &now); err != nil {
			return fmt.Errorf("lock the pool: %w", err)
		}
		tx.Now = time.UnixMilli(now)
		if err := change(tx); err != nil || !tx.advanced {
			return err
		}
		err := tx.exec(`UPDATE pool SET revision = $1, last_event_id = $2`, tx.Revision, tx.lastEventID)
		if err == nil && s.dialect.announce != "" {
			err = tx.exec(s.dialect.announce, fmt.Sprint(tx.Revision))
		}
		return err
	})
}

func (s *Store) transact(ctx context.Context, work func(*sql.Tx) error) error {
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return fmt.Errorf("begin a transaction: %w", err)
	}
	defer func() { _ = tx.Rollback() }() // does nothing after a commit
	if err := work(tx); err != nil {
		return err
	}
	if err := tx.Commit(); err != nil {
		return fmt.Errorf("commit: %w", err)
	}
	return nil
}

// advance moves to the revision that this transaction will commit.
func (tx *Tx) advance() {
	if !tx.advanced {
		tx.advanced = true
		tx.Revision++
	}
}

func (tx *Tx) exec(query string, args ...any) error {
	tx.Progress()
	_, err := tx.tx.ExecContext(tx.ctx, query, args...)
	return err
}

// maxValues bounds one statement, since SQLite parses long lists of parameters slowly.
const maxValues = 250

// execEach runs an INSERT of one row for each item, with the VALUES between head and tail.
// Items must differ in their keys: many share a statement, to spare round trips while
// the pool is locked.
func execEach[T any](tx *Tx, head, tail string, items []T, arguments func(T) ([]any, error)) error {
	var values []any
	for i, item := range items {
		tx.advance()
		row, err := arguments(item)
		if err != nil {
			return err
		}
		if values = append(values, row...); i < len(items)-1 && len(values)+len(row) <= maxValues {
			continue
		}
		if err := tx.exec(head+" "+valuesClause(len(values), len(row))+" "+tail, values...); err != nil {
			return err
		}
		values = values[:0]
	}
	return nil
}

// valuesClause has count parameters, in rows of width.
func valuesClause(count, width int) string {
	clause := []byte("VALUES ($1")
	for i := 1; i < count; i++ {
		separator := ", $"
		if i%width == 0 {
			separator = "), ($"
		}
		clause = strconv.AppendInt(append(clause, separator...), int64(i+1), 10)
	}
	return string(clause) + ")"
}

// querier is a database or a transaction.
type querier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// queryAll returns every row of a query, each read by scan.
func queryAll[T any](ctx context.Context, q querier, scan func(*sql.Rows) (T, error), query string, args ...any) ([]T, error) {
	rows, err := q.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	var all []T
	for rows.Next() {
		item, err := scan(rows)
		if err != nil {
			return nil, err
		}
		all = append(all, item)
	}
	return all, rows.Err()
}
