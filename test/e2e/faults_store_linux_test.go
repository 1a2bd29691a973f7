package e2e

import (
	"database/sql"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/test/harness"
)

func TestNothingIsGrantedThatCannotBeStored(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 2})
	client := pool.Client(t, "acme")
	running := client.Allocate(t, nil)
	running.Command(t, "open", "com.android.settings").OK(t)

	for name, inflict := range map[string]func(*testing.T) (mend func()){
		// A limit of zero on file sizes fails each write, as a full disk does.
		"a full disk": func(t *testing.T) func() {
			var usual unix.Rlimit
			harness.Check(t, unix.Prlimit(pool.PID(), unix.RLIMIT_FSIZE, nil, &usual))
			harness.Check(t, unix.Prlimit(pool.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Max: usual.Max}, nil))
			return func() { harness.Check(t, unix.Prlimit(pool.PID(), unix.RLIMIT_FSIZE, &usual, nil)) }
		},
		"a locked database": func(t *testing.T) func() {
			db, err := sql.Open("sqlite", "file:"+store.SQLitePath(pool.DataDir)+"?_txlock=immediate&_pragma=busy_timeout(60000)")
			harness.Check(t, err)
			t.Cleanup(func() { db.Close() })
			lock, err := db.Begin()
			harness.Check(t, err)
			return func() { harness.Check(t, lock.Rollback()) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			mend := inflict(t)
			refusal := client.Call(t, "lease.allocate", client.Allocation(nil))
			command := running.Command(t, "press", "10", "10")
			mend()
			if failure := refusal.Refused(t, "COMMAND_FAILED", "STORE_UNAVAILABLE"); !failure.Retriable {
				t.Errorf("the refusal is final: %+v", failure)
			}
			command.OK(t)

			// The one free device was lost neither to the refused request nor to the fault.
			var granted harness.Reply
			harness.Eventually(t, "the relay to write again", func() bool {
				granted = client.Call(t, "lease.allocate", client.Allocation(nil))
				return granted.Error == nil || granted.Error.Details.Reason != "STORE_UNAVAILABLE"
			})
			client.LeaseIn(t, granted).Release(t).OK(t)
			harness.Eventually(t, "only the running lease to be left", func() bool { return len(pool.Leases(t)) == 1 })
		})
	}
}
