package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/device-relay/device-relay/leasing"
)

// Revision returns the revision of the last commit, without waiting for the pool's lock.
func (s *Store) Revision(ctx context.Context) (revision int64, err error) {
	err = s.db.QueryRowContext(ctx, `SELECT revision FROM pool`).Scan(&revision)
	return revision, err
}

// RecordsSince returns the records that were written after a revision.
func (tx *Tx) RecordsSince(revision int64) (records leasing.Records, err error) {
	if revision == tx.Revision {
		return records, nil
	}
	if records.Hosts, err = recordsSince[leasing.Host](tx, "hosts", revision); err != nil {
		return records, err
	}
	if records.Tenants, err = recordsSince[leasing.Tenant](tx, "tenants", revision); err != nil {
		return records, err
	}
	records.Leases, err = recordsSince[leasing.Lease](tx, "leases", revision)
	return records, err
}

func recordsSince[T any](tx *Tx, table string, revision int64) ([]*T, error) {
	records, err := queryAll(tx.ctx, tx.tx, func(rows *sql.Rows) (*T, error) {
		tx.Progress()
		var text sql.RawBytes
		if err := rows.Scan(&text); err != nil {
			return nil, err
		}
		record := new(T)
		return record, json.Unmarshal(text, record)
	}, `SELECT record FROM `+table+` WHERE revision > $1`, revision)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", table, err)
	}
	return records, nil
}

// PutRecords writes records, replacing their older versions.
func (tx *Tx) PutRecords(records leasing.Records) error {
	err := execEach(tx, `INSERT INTO hosts (revision, record, id, forget_at)`,
		`ON CONFLICT (id) DO UPDATE SET revision = excluded.revision, record = excluded.record, forget_at = excluded.forget_at`,
		records.Hosts, func(h *leasing.Host) ([]any, error) {
			return tx.row(h, h.ID, sql.NullInt64{Int64: h.ForgetAt().UnixMilli(), Valid: h.Removed()})
		})
	if err != nil {
		return fmt.Errorf("write hosts: %w", err)
	}
	err = execEach(tx, `INSERT INTO tenants (revision, record, name)`,
		`ON CONFLICT (name) DO UPDATE SET revision = excluded.revision, record = excluded.record`,
		records.Tenants, func(t *leasing.Tenant) ([]any, error) { return tx.row(t, t.Name) })
	if err != nil {
		return fmt.Errorf("write tenants: %w", err)
	}
	return tx.putLeases(records.Leases)
}

func (tx *Tx) putLeases(leases []*leasing.Lease) error {
	// A device may pass from one lease to the next in one commit: free it first.
	ordered := slices.Concat(
		slices.DeleteFunc(slices.Clone(leases), (*leasing.Lease).OnHost),
		slices.DeleteFunc(slices.Clone(leases), func(l *leasing.Lease) bool { return !l.OnHost() }))
	err := execEach(tx, `INSERT INTO leases (revision, record, handle, device, forget_at)`,
		`ON CONFLICT (handle) DO UPDATE SET revision = excluded.revision, record = excluded.record,
			device = excluded.device, forget_at = excluded.forget_at`,
		ordered, func(l *leasing.Lease) ([]any, error) {
			return tx.row(l, l.Handle,
				sql.NullString{String: l.HostID + "/" + l.Offer.ID, Valid: l.OnHost() && !l.Offer.OnDemand},
				sql.NullInt64{Int64: l.ForgetAt().UnixMilli(), Valid: l.State == leasing.Ended})
		})
	if err != nil {
		return fmt.Errorf("write leases: %w", err)
	}
	return nil
}

// row returns the revision, the record and the other columns of a row.
func (tx *Tx) row(record any, columns ...any) ([]any, error) {
	text, err := json.Marshal(record)
	return append([]any{tx.Revision, string(text)}, columns...), err
}

// Forget deletes the leases that ended, and the hosts that were removed, long enough ago.
func (tx *Tx) Forget() error {
	for _, table := range []string{"leases", "hosts"} {
		if err := tx.exec(`DELETE FROM `+table+` WHERE forget_at < $1`, tx.Now.UnixMilli()); err != nil {
			return fmt.Errorf("forget old %s: %w", table, err)
		}
	}
	return nil
}
