package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"

	_ "modernc.org/sqlite" // registers the driver
)

// SQLitePath is the database file in a data directory.
func SQLitePath(dataDir string) string { return filepath.Join(dataDir, "relay.db") }

func sqliteDialect() dialect {
	// Every transaction begins by taking the file's write lock, so reading is enough.
	return dialect{lockPool: `SELECT revision, last_event_id, CAST(unixepoch('subsec') * 1000 AS INTEGER) FROM pool`}
}

func openSQLite(dataDir string) (*sql.DB, error) {
	path, err := filepath.Abs(SQLitePath(dataDir))
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dataDir, 0o700); err != nil {
		return nil, err
	}
	// The file holds the signing keys. SQLite gives its journal the same mode.
	if err := createPrivate(path); err != nil && !errors.Is(err, os.ErrExist) {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, err
	}
	source := url.URL{Scheme: "file", Path: path, RawQuery: url.Values{
		"_txlock": {"immediate"},
		"_pragma": {"busy_timeout(3000)", "journal_mode(WAL)", "synchronous(FULL)", "journal_size_limit(16777216)"},
	}.Encode()}
	db, err := sql.Open("sqlite", source.String())
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(8)
	db.SetMaxIdleConns(4)
	return db, nil
}

func createPrivate(path string) error {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	return file.Close()
}

// Backup writes a consistent copy of a SQLite store to a new file, while the relay runs.
func (s *Store) Backup(ctx context.Context, path string) error {
	if err := createPrivate(path); err != nil {
		return fmt.Errorf("back up: %w", err)
	}
	if _, err := s.db.ExecContext(ctx, `VACUUM INTO $1`, path); err != nil {
		return errors.Join(fmt.Errorf("back up to %s: %w", path, err), os.Remove(path))
	}
	return nil
}

// Settle empties SQLite's log into the database file, so that a stopped relay's
// file is whole. SQLite does so when its last connection closes, but that of a
// cancelled query closes in the background, which an exit does not wait for.
func (s *Store) Settle() error {
	if s.Shared() {
		return nil
	}
	_, err := s.db.Exec(`PRAGMA wal_checkpoint(TRUNCATE)`)
	return err
}
