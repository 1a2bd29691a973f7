package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
)

const (
	postgresConnections    = 12
	postgresConnectTimeout = 5 * time.Second
)

func postgresDialect() dialect {
	return dialect{
		// The outer query reads the clock after the wait for the lock.
		lockPool: `SELECT revision, last_event_id, (extract(epoch FROM clock_timestamp()) * 1000)::bigint
			FROM (SELECT revision, last_event_id FROM pool FOR UPDATE) AS locked`,
		lockSchema: `SELECT pg_advisory_xact_lock(hashtext('device-relay schema'))`,
		announce:   `SELECT pg_notify('device_relay', $1)`,
	}
}

func postgresConfig(url string) (*pgx.ConnConfig, error) {
	config, err := pgx.ParseConfig(url)
	if err != nil {
		// The parser's own message quotes the URL, and may miss a password in a broken one.
		return nil, errors.New("--database-url is not a URL like postgres://user:password@host:5432/database, or names a file that cannot be read")
	}
	config.ConnectTimeout = postgresConnectTimeout
	// A replica that freezes or is cut off with the pool's lock must not stop the others.
	config.RuntimeParams["idle_in_transaction_session_timeout"] = "3000"
	return config, nil
}

func openPostgres(url string) (*sql.DB, error) {
	config, err := postgresConfig(url)
	if err != nil {
		return nil, err
	}
	db := stdlib.OpenDB(*config)
	db.SetMaxOpenConns(postgresConnections)
	db.SetMaxIdleConns(postgresConnections)
	return db, nil
}

// Listen calls committed with the revision of each commit on any replica, until
// ctx ends or the connection breaks. It only speeds up polling: commits can be missed.
func (s *Store) Listen(ctx context.Context, committed func(revision int64)) error {
	config, err := postgresConfig(s.url)
	if err != nil {
		return err
	}
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return fmt.Errorf("listen for commits: %w", err)
	}
	defer conn.Close(ctx)
	if _, err := conn.Exec(ctx, `LISTEN device_relay`); err != nil {
		return fmt.Errorf("listen for commits: %w", err)
	}
	for {
		notification, err := conn.WaitForNotification(ctx)
		if err != nil {
			return fmt.Errorf("listen for commits: %w", err)
		}
		if revision, err := strconv.ParseInt(notification.Payload, 10, 64); err == nil {
			committed(revision)
		}
	}
}
