package store

import (
	"context"
	"database/sql"
	"embed"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
)

//go:embed migrations/*.sql
var migrations embed.FS

// migrate applies, in one transaction, each numbered file that the database lacks.
func (s *Store) migrate(ctx context.Context) error {
	files, err := fs.Glob(migrations, "migrations/*.sql")
	if err != nil {
		return err
	}
	return s.transact(ctx, func(tx *sql.Tx) error {
		applied, err := s.appliedVersions(ctx, tx)
		if err != nil {
			return err
		}
		if len(applied) > 0 && slices.Max(applied) > migrationVersion(files[len(files)-1]) {
			return fmt.Errorf("its schema, version %d, is newer than this device-relay knows; upgrade device-relay", slices.Max(applied))
		}
		for _, file := range files {
			if slices.Contains(applied, migrationVersion(file)) {
				continue
			}
			if err := applyMigration(ctx, tx, file); err != nil {
				return fmt.Errorf("apply %s: %w", file, err)
			}
		}
		return nil
	})
}

func (s *Store) appliedVersions(ctx context.Context, tx *sql.Tx) ([]int, error) {
	if s.dialect.lockSchema != "" {
		if _, err := tx.ExecContext(ctx, s.dialect.lockSchema); err != nil {
			return nil, err
		}
	}
	if _, err := tx.ExecContext(ctx, `CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)`); err != nil {
		return nil, err
	}
	return queryAll(ctx, tx, scanOne[int], `SELECT version FROM migrations`)
}

func applyMigration(ctx context.Context, tx *sql.Tx, file string) error {
	script, err := migrations.ReadFile(file)
	if err != nil {
		return err
	}
	if _, err := tx.ExecContext(ctx, string(script)); err != nil {
		return err
	}
	_, err = tx.ExecContext(ctx, `INSERT INTO migrations (version) VALUES ($1)`, migrationVersion(file))
	return err
}

func migrationVersion(file string) int {
	digits, _, _ := strings.Cut(strings.TrimPrefix(file, "migrations/"), "_")
	version, _ := strconv.Atoi(digits) // the names are our own
	return version
}

// scanOne reads a row of one column.
func scanOne[T any](rows *sql.Rows) (value T, err error) {
	err = rows.Scan(&value)
	return value, err
}
