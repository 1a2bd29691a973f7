package relay

import (
	"context"
	"fmt"
	"os"

	"github.com/device-relay/device-relay/relay/store"
)

// Backup writes a copy of a SQLite pool to a new file. The relay may be running.
func Backup(ctx context.Context, dataDir, path string) error {
	db, err := openExisting(ctx, dataDir)
	if err != nil {
		return err
	}
	defer db.Close()
	return db.Backup(ctx, path)
}

// MoveToPostgres copies a SQLite pool into an unused PostgreSQL database. The
// relay must be stopped, so that nothing it does is left behind.
func MoveToPostgres(ctx context.Context, dataDir, databaseURL string) error {
	from, err := openExisting(ctx, dataDir)
	if err != nil {
		return err
	}
	defer from.Close()
	lock, err := lockDataDir(dataDir)
	if err != nil {
		return err
	}
	defer lock.Close()
	to, err := store.Open(ctx, store.Config{DatabaseURL: databaseURL})
	if err != nil {
		return err
	}
	defer to.Close()
	return from.CopyTo(ctx, to)
}

// openExisting keeps a mistyped directory from passing for an empty pool.
func openExisting(ctx context.Context, dataDir string) (*store.Store, error) {
	if _, err := os.Stat(store.SQLitePath(dataDir)); err != nil {
		return nil, fmt.Errorf("there is no SQLite pool in %s: %w", dataDir, err)
	}
	return store.Open(ctx, store.Config{DataDir: dataDir})
}
