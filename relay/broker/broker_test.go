package broker_test

import (
	"context"
	"database/sql"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/relay/store/storetest"
)

func isA[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

func isRetriable(err error) bool {
	failure, ok := errors.AsType[*protocol.Error](err)
	return ok && failure.Retriable
}

func TestFiftyRequestsForOneDevice(t *testing.T) {
	t.Parallel()
	storetest.Each(t, func(t *testing.T, open func() *store.Store) {
		db := open()
		replicas := []*replica{start(t, db)}
		if db.Shared() {
			replicas = append(replicas, start(t, open()), start(t, open()))
		}
		replicas[0].addHost("mac", emulators("e1"))
		replicas[0].awaitHosts(1)

		var granted atomic.Int32
		var callers sync.WaitGroup
		for i := range 50 {
			callers.Go(func() {
				_, _, err := replicas[i%len(replicas)].Allocate(t.Context(), request("acme", 0), 0)
				if err == nil {
					granted.Add(1)
				} else if !isA[*leasing.BusyError](err) {
					t.Error(err)
				}
			})
		}
		callers.Wait()
		if granted.Load() != 1 {
			t.Fatalf("%d grants", granted.Load())
		}
		eventually(t, "one lease is left", func() bool { return len(replicas[0].Leases()) == 1 })
	})
}

func TestQueueAndRestart(t *testing.T) {
	t.Parallel()
	storetest.Each(t, func(t *testing.T, open func() *store.Store) {
		r := start(t, open())
		mac := r.addHost("mac", emulators("e1"))
		r.awaitHosts(1)
		holder := r.allocate(0)

		leaving, leave := context.WithCancel(t.Context())
		results := make(chan *leasing.Lease, 2)
		for i, ctx := range []context.Context{leaving, t.Context()} {
			go func() {
				lease, _, _ := r.Allocate(ctx, request("acme", 0), patience)
				results <- lease
			}()
			eventually(t, "it queues", func() bool { return len(r.Leases()) == i+2 })
		}
		leave()
		if <-results != nil || len(r.Leases()) != 2 {
			t.Fatal("a caller who left still holds something")
		}
		command, done, err := r.Use(t.Context(), holder, "snapshot")
		succeed(t, err)
		defer done()
		_, err = r.End(t.Context(), holder.Handle, leasing.CauseAdmin, "test")
		succeed(t, err)
		if !isA[*leasing.EndedError](context.Cause(command)) {
			t.Errorf("the running command: %v", context.Cause(command))
		}
		next := <-results
		succeed(t, r.Drain(t.Context(), mac.id, true, "test"))

		r.stop()
		r = start(t, open())
		kept, err := r.Lease(t.Context(), next.ID)
		succeed(t, err)
		if host, _ := r.Host(mac.id); kept.State != leasing.Active || !kept.RenewedAt.After(next.RenewedAt) || !host.Drained {
			t.Fatalf("after the restart: %+v on %+v", kept, host)
		}
	})
}

func TestRunningCommandHoldsItsLease(t *testing.T) {
	t.Parallel()
	r := start(t, storetest.Open(t, store.Config{DataDir: t.TempDir()}))
	r.addHost("mac", emulators("e1", "e2"))
	r.awaitHosts(1)
	busy := r.allocate(0)
	_, done, err := r.Use(t.Context(), busy, "wait")
	succeed(t, err)
	_, err = r.Heartbeat(t.Context(), busy, 50*time.Millisecond)
	succeed(t, err)

	idle := r.allocate(time.Second)
	causeOf := func(lease *leasing.Lease) leasing.Cause {
		current, err := r.Lease(t.Context(), lease.ID)
		succeed(t, err)
		return current.Cause
	}
	eventually(t, "the idle lease expires", func() bool { return causeOf(idle) == leasing.CauseExpired })
	if cause := causeOf(busy); cause != "" {
		t.Fatalf("the busy lease ended: %s", cause)
	}
	done()
	eventually(t, "it expires after its command", func() bool { return causeOf(busy) == leasing.CauseExpired })
}

func TestNoGrantThatWasNotStored(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	r := start(t, storetest.Open(t, store.Config{DataDir: dir}))
	r.addHost("mac", emulators("e1", "e2"))
	r.awaitHosts(1)
	live := r.allocate(0)

	db, err := sql.Open("sqlite", store.SQLitePath(dir)+"?_pragma=busy_timeout(60000)")
	succeed(t, err)
	defer db.Close()
	for fault, statements := range map[string][2]string{
		"full":   {`CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'database or disk is full'); END`, `DROP TRIGGER full`},
		"locked": {`BEGIN IMMEDIATE`, `ROLLBACK`},
	} {
		conn, err := db.Conn(t.Context())
		succeed(t, err)
		_, err = conn.ExecContext(t.Context(), statements[0])
		succeed(t, err)
		if _, err := r.End(t.Context(), live.Handle, leasing.CauseReleased, "test"); !isRetriable(err) {
			t.Errorf("a release while %s: %v", fault, err)
		}
		_, done, err := r.Use(t.Context(), live, "snapshot")
		succeed(t, err)
		done()
		_, err = conn.ExecContext(t.Context(), statements[1])
		succeed(t, errors.Join(err, conn.Close()))
	}

	_, err = db.ExecContext(t.Context(), `CREATE TRIGGER full BEFORE INSERT ON leases BEGIN SELECT RAISE(ABORT, 'database or disk is full'); END`)
	succeed(t, err)
	if _, _, err := r.Allocate(t.Context(), request("acme", 0), 0); !isRetriable(err) || len(r.Leases()) != 1 {
		t.Fatalf("an allocate that could not be stored: %v, with %d leases", err, len(r.Leases()))
	}
	_, err = db.ExecContext(t.Context(), `DROP TRIGGER full`)
	succeed(t, err)
	if second := r.allocate(0); second.DeviceID == live.DeviceID {
		t.Fatal("a release that failed freed its device")
	}
}

func TestReplicasThroughAnOutage(t *testing.T) {
	t.Parallel()
	postgres := storetest.StartPostgres(t)
	open := func() *store.Store { return storetest.Open(t, store.Config{DatabaseURL: postgres.URL}) }
	a, b := start(t, open()), start(t, open())
	mac := a.addHost("mac", emulators("e1", "e2"))
	b.awaitHosts(1)
	lease := b.allocate(0)
	if seen, err := a.Lease(t.Context(), lease.ID); err != nil || seen.State != leasing.Active {
		t.Fatalf("the other replica: %+v, %v", seen, err)
	}
	if a.Locate(mac.id) != "" || b.Locate(mac.id) == "" {
		t.Error("the host is not located on its replica")
	}

	eventually(t, "they know of each other", func() bool { return len(a.Replicas()) == 2 })
	postgres.Stop()
	if _, _, err := b.Allocate(t.Context(), request("acme", 0), 0); !isRetriable(err) {
		t.Errorf("an allocate in the outage: %v", err)
	}
	_, err := b.Heartbeat(t.Context(), lease, 0)
	succeed(t, err)
	eventually(t, "a host is looked for where it may have redialled", func() bool { return a.Locate(mac.id) != "" })
	unrecorded := b.connect(mac.id, emulators("e1", "e2"))
	b.SetCutOff(true)
	eventually(t, "a replica that is cut off lets a new tunnel go", func() bool {
		select {
		case <-unrecorded.closed:
			return true
		default:
			return false
		}
	})
	b.SetCutOff(false)
	postgres.Start()
	eventually(t, "both are back", func() bool { return a.Ready() == nil && b.Ready() == nil })
	a.allocate(0)

	moved := b.connect(mac.id, emulators("e1", "e2"))
	if reason := <-mac.goodbye; reason != protocol.GoodbyeReplaced {
		t.Errorf("the old tunnel was told %q", reason)
	}
	watched, stop := b.Watch(t.Context(), lease)
	defer stop()
	succeed(t, a.Remove(t.Context(), mac.id, "test"))
	if reason := <-moved.goodbye; reason != protocol.GoodbyeRemoved {
		t.Errorf("the removed host was told %q", reason)
	}
	<-watched.Done()
}

func TestBadReportIsRefused(t *testing.T) {
	t.Parallel()
	r := start(t, storetest.Open(t, store.Config{DataDir: t.TempDir()}))
	for _, devices := range [][]protocol.Device{
		emulators("e1", "e1"), emulators("e\x00"), {{ID: "local", Platform: "macos"}}, make([]protocol.Device, protocol.MaxHostDevices+1),
	} {
		if reason := <-r.addHost("mac", devices).goodbye; reason != protocol.GoodbyeRefused {
			t.Errorf("told %q", reason)
		}
	}
	if devices := r.Devices("acme"); len(devices) != 0 {
		t.Errorf("on offer: %v", devices)
	}
}

func TestFloodOfRefusalsHidesNoOther(t *testing.T) {
	t.Parallel()
	db := storetest.Open(t, store.Config{DataDir: t.TempDir()})
	r := start(t, db)
	for range 20_000 {
		r.Record(leasing.Event{Kind: leasing.EventRefused, Actor: "anonymous"})
	}
	r.Record(leasing.Event{Kind: leasing.EventRefused, Actor: "caller:honest"})
	var events []leasing.Event
	eventually(t, "the honest refusal is in the history", func() bool {
		var err error
		events, err = db.Events(t.Context(), store.EventQuery{Limit: 1})
		succeed(t, err)
		return len(events) == 1 && events[0].Actor == "caller:honest"
	})
	if stored := events[0].ID; stored < 500 || stored > 1000 {
		t.Errorf("%d refusals were stored", stored)
	}
}
