package store_test

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/relay/store/storetest"
)

func leaseOn(handle, device string, state leasing.State) *leasing.Lease {
	return &leasing.Lease{
		Handle: handle, ID: "secret-" + handle, State: state, HostID: "h1",
		Offer: leasing.Device{ID: device}, TTL: time.Minute,
	}
}

func putLeases(t *testing.T, s *store.Store, leases ...*leasing.Lease) error {
	t.Helper()
	return s.Update(t.Context(), func(tx *store.Tx) error { return tx.PutRecords(leasing.Records{Leases: leases}) })
}

func recordsSince(t *testing.T, s *store.Store, since int64) (records leasing.Records, revision int64) {
	t.Helper()
	succeed(t, s.Update(t.Context(), func(tx *store.Tx) (err error) {
		records, err = tx.RecordsSince(since)
		revision = tx.Revision
		return err
	}))
	return records, revision
}

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sampleRecords() leasing.Records {
	return leasing.Records{
		Hosts:   []*leasing.Host{{ID: "h1", Name: "Robert'); DROP TABLE hosts;--\x00", Drained: true}},
		Tenants: []*leasing.Tenant{{Name: "acme", MaxLeases: 3, LongestLease: time.Hour}},
		Leases:  []*leasing.Lease{leaseOn("a", "emulator-5554", leasing.Active)},
	}
}

func putSample(t *testing.T, s *store.Store) {
	t.Helper()
	succeed(t, s.Update(t.Context(), func(tx *store.Tx) error {
		odd := leasing.Event{Kind: leasing.EventRefused, Detail: "\x00\xff" + strings.Repeat("é", 1000)}
		return errors.Join(tx.PutRecords(sampleRecords()), tx.AppendEvents(odd))
	}))
}

func expectSample(t *testing.T, s *store.Store) {
	t.Helper()
	got, _ := recordsSince(t, s, 0)
	if diff := cmp.Diff(sampleRecords(), got); diff != "" {
		t.Fatal(diff)
	}
}

func TestPoolRecords(t *testing.T) {
	t.Parallel()
	storetest.Each(t, func(t *testing.T, open func() *store.Store) {
		s := open()
		putSample(t, s)
		expectSample(t, open())
		_, revision := recordsSince(t, s, 0)

		if putLeases(t, s, leaseOn("other", "emulator-5556", leasing.Active), leaseOn("b", "emulator-5554", leasing.Reserving)) == nil {
			t.Fatal("a device was granted twice")
		}
		if _, after := recordsSince(t, s, 0); after != revision {
			t.Fatal("a failed transaction moved the revision")
		}
		expectSample(t, s)

		// The new holder comes first on purpose.
		succeed(t, putLeases(t, s, leaseOn("b", "emulator-5554", leasing.Reserving), leaseOn("a", "emulator-5554", leasing.Ended)))
		if changed, _ := recordsSince(t, s, revision); len(changed.Leases) != 2 || len(changed.Hosts) != 0 {
			t.Fatalf("changes since revision %d: %+v", revision, changed)
		}
		succeed(t, s.Update(t.Context(), (*store.Tx).Forget))
		if left, _ := recordsSince(t, s, 0); len(left.Leases) != 1 || left.Leases[0].Handle != "b" {
			t.Fatalf("after forgetting: %+v", left.Leases)
		}
	})
}

func TestStoresThatStartTogetherTakeTurns(t *testing.T) {
	t.Parallel()
	storetest.Each(t, func(t *testing.T, open func() *store.Store) {
		const writers, writes = 4, 5
		var group sync.WaitGroup
		for range writers {
			group.Go(func() {
				s := open()
				for range writes {
					if err := s.Update(t.Context(), func(tx *store.Tx) error { return tx.AppendEvents(leasing.Event{}) }); err != nil {
						t.Error(err)
					}
				}
			})
		}
		group.Wait()
		if _, revision := recordsSince(t, open(), 0); revision != writers*writes {
			t.Fatalf("revision %d after %d commits", revision, writers*writes)
		}
	})
}

func TestBackupAndMove(t *testing.T) {
	t.Parallel()
	s := storetest.Open(t, store.Config{DataDir: filepath.Join(t.TempDir(), "odd ?#% name")})
	putSample(t, s)

	restored := t.TempDir()
	succeed(t, s.Backup(t.Context(), store.SQLitePath(restored)))
	if info, err := os.Stat(store.SQLitePath(restored)); err != nil || info.Mode().Perm() != 0o600 {
		t.Fatalf("the backup is not private: %v, %v", info, err)
	}
	if s.Backup(t.Context(), store.SQLitePath(restored)) == nil {
		t.Fatal("a backup overwrote a file")
	}
	expectSample(t, storetest.Open(t, store.Config{DataDir: restored}))

	target := storetest.Open(t, store.Config{DatabaseURL: storetest.StartPostgres(t).URL})
	succeed(t, s.CopyTo(t.Context(), target))
	expectSample(t, target)
	if err := s.CopyTo(t.Context(), target); err == nil || !strings.Contains(err.Error(), "holds a pool already") {
		t.Fatalf("a second copy: %v", err)
	}
}

func TestASettledFileIsWholeWithoutItsLog(t *testing.T) {
	t.Parallel()
	dir, elsewhere := t.TempDir(), t.TempDir()
	s := storetest.Open(t, store.Config{DataDir: dir})
	putSample(t, s)
	succeed(t, s.Settle())
	file, err := os.ReadFile(store.SQLitePath(dir))
	succeed(t, err)
	succeed(t, os.WriteFile(store.SQLitePath(elsewhere), file, 0o600))
	expectSample(t, storetest.Open(t, store.Config{DataDir: elsewhere}))
}

func TestManyDevicesChangeHandsInOneCommit(t *testing.T) {
	t.Parallel()
	storetest.Each(t, func(t *testing.T, open func() *store.Store) {
		s := open()
		var first, second []*leasing.Lease
		for i := range 123 {
			device := strconv.Itoa(i)
			first = append(first, leaseOn("old"+device, device, leasing.Active))
			second = append(second, leaseOn("new"+device, device, leasing.Reserving), leaseOn("old"+device, device, leasing.Ended))
		}
		succeed(t, putLeases(t, s, first...))
		succeed(t, putLeases(t, s, second...))
		if records, _ := recordsSince(t, s, 1); len(records.Leases) != len(second) {
			t.Errorf("%d of %d records were written", len(records.Leases), len(second))
		}
	})
}
