package broker

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/relay/store/storetest"
)

// stepped is a broker that does not run, so that a test decides when it commits.
type stepped struct {
	*Broker
	t *testing.T
}

func newStepped(t *testing.T, where store.Config) stepped {
	t.Helper()
	limits := leasing.DefaultLimits()
	limits.MinTTL = time.Millisecond
	b, err := New(t.Context(), Config{
		Logger: slog.New(slog.DiscardHandler), Store: storetest.Open(t, where), Limits: limits,
		TokenRevoked: func(string) bool { return false }, OnEvent: func(leasing.Event) {},
	})
	s := stepped{b, t}
	s.check(err)
	return s
}

func (s stepped) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s stepped) apply(apply func(*leasing.Pool, time.Time) error) {
	s.t.Helper()
	c := &change{apply: apply}
	s.check(s.commit(s.t.Context(), []*change{c}, false))
	s.check(c.err)
}

func (s stepped) tick() { s.check(s.commit(s.t.Context(), nil, true)) }

// serve commits a change that a caller has submitted.
func (s stepped) serve(c *change) {
	s.check(s.commit(s.t.Context(), []*change{c}, false))
	close(c.done)
}

func (s stepped) enrol() {
	s.apply(func(pool *leasing.Pool, now time.Time) error {
		host := pool.Enrol(now, "mac", "test")
		epoch, err := pool.Connect(now, host.ID, "instance", s.self.ID, 0)
		pool.Report(now, host.ID, epoch, &leasing.Inventory{Devices: []leasing.Device{{ID: "e1", Platform: leasing.PlatformAndroid}}}, nil)
		return err
	})
}

// reserve enrols a host, and has it start a lease.
func (s stepped) reserve(ttl time.Duration) (lease *leasing.Lease) {
	s.enrol()
	s.apply(func(pool *leasing.Pool, now time.Time) (err error) {
		lease, _, err = pool.Request(now, leasing.Request{TTL: ttl}, s.self.ID)
		return err
	})
	return s.view.Lease(lease.ID)
}

func (s stepped) start(lease *leasing.Lease) *leasing.Lease {
	s.apply(func(pool *leasing.Pool, now time.Time) error {
		pool.Report(now, lease.HostID, 1, nil, []leasing.LeaseReport{{Handle: lease.Handle, Phase: leasing.PhaseReady}})
		return nil
	})
	return s.view.Lease(lease.ID)
}

func TestStallExpiresNoLeaseThatIsBusyElsewhere(t *testing.T) {
	t.Parallel()
	where := store.Config{DatabaseURL: storetest.StartPostgres(t).URL}
	a, b := newStepped(t, where), newStepped(t, where)
	lease := b.start(b.reserve(time.Millisecond))
	_, done, err := b.Use(t.Context(), lease, "wait")
	b.check(err)
	defer done()
	time.Sleep(renewalLag + tick) // as when a frozen replica holds the lock
	a.tick()
	if got := a.view.Lease(lease.ID); got.State != leasing.Active {
		t.Fatalf("the lease is %s: %s", got.State, got.Detail)
	}
}

func TestDeadReplicaKeepsOnlyTheGrantsThatItsCallersGot(t *testing.T) {
	t.Parallel()
	where := store.Config{DatabaseURL: storetest.StartPostgres(t).URL}
	survivor, victim := newStepped(t, where), newStepped(t, where)
	queue := func() *leasing.Lease {
		lease := victim.reserve(0)
		victim.countWaiter(lease.ID, +1)
		return lease
	}
	answered, unheard, repeated, renewed := queue(), queue(), queue(), queue()
	survivor.start(answered)
	victim.apply(func(*leasing.Pool, time.Time) error { return nil }) // the last thing that it does

	survivor.start(unheard)
	survivor.countWaiter(repeated.ID, +1)
	survivor.start(repeated)
	survivor.countWaiter(repeated.ID, -1)
	renewed = survivor.start(renewed)
	_, err := survivor.Heartbeat(t.Context(), renewed, 0)
	survivor.check(err)
	// One that starts renews every lease, which is no sign of a holder and must hide none.
	newStepped(t, where)
	victim.leave(t.Context())
	survivor.tick()

	for name, lease := range map[string]*leasing.Lease{"answered": answered, "repeated": repeated, "renewed": renewed} {
		if got := survivor.view.Lease(lease.ID); got.State != leasing.Active {
			t.Errorf("the lease that was %s is %s: %s", name, got.State, got.Detail)
		}
	}
	if got := survivor.view.Lease(unheard.ID); got.Cause != leasing.CauseAbandoned {
		t.Errorf("the grant that nobody heard of is %s, with the cause %q", got.State, got.Cause)
	}
}

func TestCallerWhoLeavesAtTheGrantTakesItFromNobodyElse(t *testing.T) {
	t.Parallel()
	for other, want := range map[string]leasing.State{"nobody": leasing.Cleaning, "a repeat": leasing.Active, "a command": leasing.Active} {
		s, request := newStepped(t, store.Config{DataDir: t.TempDir()}), leasing.Request{RepeatKey: "key"}
		s.enrol()
		left, given := make(chan error, 1), make(chan error, 1)
		allocate := func(ctx context.Context, result chan error) {
			go func() {
				_, _, err := s.Allocate(ctx, request, time.Minute)
				result <- err
			}()
			s.serve(<-s.changes)
		}
		ctx, leave := context.WithCancel(t.Context())
		allocate(ctx, left)
		if other == "a repeat" {
			allocate(t.Context(), given)
		}
		leave()
		givingUp := <-s.changes // it waits behind the grant's commit
		lease := s.start(s.view.LeaseByRepeatKey("", request.RepeatKey))
		switch other {
		case "a repeat":
			s.check(<-given)
		case "a command":
			s.apply(func(pool *leasing.Pool, now time.Time) error {
				_, err := pool.Bind(now, lease.ID, leasing.Selector{}, s.self.ID)
				return err
			})
		}
		s.serve(givingUp)
		if err, got := <-left, s.view.Lease(lease.ID); !errors.Is(err, context.Canceled) || got.State != want {
			t.Errorf("a lease that %s has is %s, want %s; the caller who left got %v", other, got.State, want, err)
		}
	}
}

func TestSlowCommitIsNoOutage(t *testing.T) {
	t.Parallel()
	s := newStepped(t, store.Config{DataDir: t.TempDir()})
	slow := &change{apply: func(*leasing.Pool, time.Time) error {
		time.Sleep(hangTimeout / 5)
		return nil
	}}
	s.check(s.commit(t.Context(), []*change{slow, slow, slow, slow, slow, slow}, false))
}

func TestWaitGivenUpInAnOutageIsNotGranted(t *testing.T) {
	t.Parallel()
	s := newStepped(t, store.Config{DataDir: t.TempDir()})
	lease := s.reserve(0)
	s.fail(s.health.Load(), errors.New("the database is away"), false)
	if cause := s.start(lease).Cause; cause != leasing.CauseAbandoned {
		t.Fatalf("a lease that nobody waits for has the cause %q", cause)
	}
}

func (s stepped) alter(driver, source, statement string) {
	db, err := sql.Open(driver, source)
	s.check(err)
	defer db.Close()
	_, err = db.ExecContext(s.t.Context(), statement)
	s.check(err)
}

func TestReturnAfterItsLeasesWereForgotten(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := newStepped(t, store.Config{DataDir: dir})
	watched, stop := s.Watch(t.Context(), s.start(s.reserve(0)))
	defer stop()
	s.alter("sqlite", store.SQLitePath(dir), `DELETE FROM leases`)
	longAgo := time.Now().Add(-2 * time.Hour)
	s.health.Store(&health{storeTime: longAgo, syncedAt: longAgo, err: errors.New("cut off")})
	s.writer.forgottenAt = longAgo
	s.tick()
	if watched.Err() == nil || len(s.Leases()) != 0 {
		t.Fatalf("still there: %v", s.Leases())
	}
}

func TestRemovedHostIsForgottenAndStaysRefused(t *testing.T) {
	t.Parallel()
	where, longAgo := store.Config{DataDir: t.TempDir()}, time.Now().Add(-2*time.Hour)
	s := newStepped(t, where)
	old, recent := s.reserve(0).HostID, s.reserve(0).HostID
	cutOff := newStepped(t, where)
	s.apply(func(pool *leasing.Pool, now time.Time) error {
		return errors.Join(pool.Remove(longAgo, old, "test"), pool.Remove(now, recent, "test"))
	})
	s.writer.forgottenAt = longAgo
	s.tick()
	restarted := newStepped(t, where)
	var stored leasing.Records
	s.check(s.config.Store.Update(t.Context(), func(tx *store.Tx) (err error) {
		stored, err = tx.RecordsSince(0)
		return err
	}))
	for place, records := range map[string]leasing.Records{"store": stored, "draft": s.writer.draft.Records(), "view": s.view.Records()} {
		if len(records.Hosts) != 1 || records.Hosts[0].ID != recent {
			t.Errorf("the %s has %d hosts, want the one that was just removed", place, len(records.Hosts))
		}
	}

	// A suspended machine's own clock has stood still.
	cutOff.health.Store(&health{storeTime: longAgo, syncedAt: time.Now()})
	cutOff.tick()
	for name, replica := range map[string]stepped{"forgot it": s, "restarted": restarted, "missed the removal": cutOff} {
		if err := replica.AdmitHost(t.Context(), old, "instance"); !errors.Is(err, leasing.ErrNoHost) {
			t.Errorf("a replica that %s answers the host with %v", name, err)
		}
	}
}

func TestStopsWhenTheDatabaseGoesBack(t *testing.T) {
	t.Parallel()
	url := storetest.StartPostgres(t).URL
	s := newStepped(t, store.Config{DatabaseURL: url})
	s.reserve(0)
	s.alter("pgx", url, `UPDATE pool SET revision = 0`)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if err := s.Run(ctx); !errors.Is(err, errWentBack) || ctx.Err() != nil {
		t.Fatalf("Run returned %v, and its context has %v", err, ctx.Err())
	}
}

func TestOneTenantCannotFillABatch(t *testing.T) {
	t.Parallel()
	s := newStepped(t, store.Config{DataDir: t.TempDir()})
	var callers sync.WaitGroup
	for range 100 {
		callers.Go(func() { _, _, _ = s.Allocate(t.Context(), leasing.Request{}, 0) })
	}
	for answered := 0; answered < 100; {
		batch := s.gather([]*change{<-s.changes})
		if len(batch) > turnsPerLane {
			t.Errorf("a batch of %d", len(batch))
		}
		s.check(s.commit(t.Context(), batch, false))
		for _, c := range batch {
			close(c.done)
		}
		answered += len(batch)
	}
	callers.Wait()
}
