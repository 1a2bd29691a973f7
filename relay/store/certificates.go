package store

import (
	"context"
	"database/sql"
	"errors"
)

// Certificate returns the PEM text stored under name, or nil.
func (s *Store) Certificate(ctx context.Context, name string) ([]byte, error) {
	var pem []byte
	err := s.db.QueryRowContext(ctx, `SELECT pem FROM certificates WHERE name = $1`, storable(name)).Scan(&pem)
	if errors.Is(err, sql.ErrNoRows) {
		return nil, nil
	}
	return pem, err
}

// PutCertificate stores PEM text under name.
func (s *Store) PutCertificate(ctx context.Context, name string, pem []byte) error {
	_, err := s.db.ExecContext(ctx,
		`INSERT INTO certificates (name, pem) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET pem = excluded.pem`, name, string(pem))
	return err
}

// DeleteCertificate forgets what is stored under name.
func (s *Store) DeleteCertificate(ctx context.Context, name string) error {
	_, err := s.db.ExecContext(ctx, `DELETE FROM certificates WHERE name = $1`, name)
	return err
}
