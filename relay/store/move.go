package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
)

// moveBatch is the rows in one INSERT, well within PostgreSQL's 65,535 parameters.
const moveBatch = 1000

// CopyTo copies a whole SQLite store into an unused one, all or nothing.
func (s *Store) CopyTo(ctx context.Context, target *Store) error {
	return s.transact(ctx, func(from *sql.Tx) error {
		tables, err := queryAll(ctx, from, scanOne[string],
			`SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite_%' AND name <> 'migrations' ORDER BY rowid`)
		if err != nil {
			return fmt.Errorf("list tables: %w", err)
		}
		return target.Update(ctx, func(to *Tx) error {
			if to.Revision != 0 {
				return errors.New("the target database holds a pool already; use an empty one")
			}
			for _, table := range tables {
				if err := copyTable(from, to, table); err != nil {
					return fmt.Errorf("copy %s: %w", table, err)
				}
			}
			return nil
		})
	})
}

func copyTable(from *sql.Tx, to *Tx, table string) error {
	if err := to.exec(`DELETE FROM ` + table); err != nil {
		return err
	}
	rows, err := from.QueryContext(to.ctx, `SELECT * FROM `+table) // the name is from our own schema
	if err != nil {
		return err
	}
	defer rows.Close()
	columns, err := rows.Columns()
	if err != nil {
		return err
	}
	var values []any
	for rows.Next() {
		row, into := make([]any, len(columns)), make([]any, len(columns))
		for i := range row {
			into[i] = &row[i]
		}
		if err := rows.Scan(into...); err != nil {
			return err
		}
		if values = append(values, row...); len(values) == moveBatch*len(columns) {
			if err := insertRows(to, table, columns, values); err != nil {
				return err
			}
			values = values[:0]
		}
	}
	return errors.Join(rows.Err(), insertRows(to, table, columns, values))
}

func insertRows(to *Tx, table string, columns []string, values []any) error {
	if len(values) == 0 {
		return nil
	}
	return to.exec(`INSERT INTO `+table+` (`+strings.Join(columns, ", ")+`) `+valuesClause(len(values), len(columns)), values...)
}
