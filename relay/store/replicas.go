package store

import (
	"database/sql"
	"fmt"
	"time"
)

// Replica is one running relay.
type Replica struct {
	ID string
	// URL is where other replicas reach it.
	URL string
}

// TouchReplica records that a replica is alive, and returns all that are not yet dropped.
func (tx *Tx) TouchReplica(self Replica) ([]Replica, error) {
	err := tx.exec(`INSERT INTO replicas (id, url, seen_at) VALUES ($1, $2, $3)
		ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at`, self.ID, self.URL, tx.Now.UnixMilli())
	if err != nil {
		return nil, fmt.Errorf("record this replica: %w", err)
	}
	replicas, err := queryAll(tx.ctx, tx.tx, func(rows *sql.Rows) (r Replica, err error) {
		err = rows.Scan(&r.ID, &r.URL)
		return r, err
	}, `SELECT id, url FROM replicas ORDER BY id`)
	if err != nil {
		return nil, fmt.Errorf("read the replicas: %w", err)
	}
	return replicas, nil
}

// DropSilentReplicas forgets the replicas that have not been seen for a while.
func (tx *Tx) DropSilentReplicas(silence time.Duration) error {
	return tx.exec(`DELETE FROM replicas WHERE seen_at < $1`, tx.Now.Add(-silence).UnixMilli())
}

// DropReplica forgets a replica that stops.
func (tx *Tx) DropReplica(id string) error {
	return tx.exec(`DELETE FROM replicas WHERE id = $1`, id)
}
