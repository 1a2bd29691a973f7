package store_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/relay/store/storetest"
)

const longRetention = 90 * store.Day

func appendEvents(t testing.TB, s *store.Store, events ...leasing.Event) {
	t.Helper()
	if err := s.Update(t.Context(), func(tx *store.Tx) error { return tx.AppendEvents(events...) }); err != nil {
		t.Fatal(err)
	}
}

func tidy(t testing.TB, s *store.Store, retention time.Duration) {
	t.Helper()
	if err := s.TidyHistory(t.Context(), retention); err != nil {
		t.Error(err)
	}
}

func eventIDs(t testing.TB, s *store.Store, q store.EventQuery) (ids []int64) {
	t.Helper()
	if q.Limit == 0 {
		q.Limit = 100
	}
	events, err := s.Events(t.Context(), q)
	if err != nil {
		t.Fatal(err)
	}
	for _, event := range events {
		ids = append(ids, event.ID)
	}
	return ids
}

func usageOf(t testing.TB, s *store.Store, step time.Duration, from time.Time, leases ...*leasing.Lease) []store.Usage {
	t.Helper()
	now := time.Now().Truncate(time.Second)
	usage, err := s.Usage(t.Context(), store.UsageQuery{Step: step, From: from, To: now.Add(store.Day), Now: now, Leases: leases})
	if err != nil {
		t.Fatal(err)
	}
	return usage
}

func TestHistory(t *testing.T) {
	storetest.Each(t, func(t *testing.T, open func() *store.Store) {
		// Each part leaves only what the next one's dates or tenants pass over.
		t.Run("filters", func(t *testing.T) { testEventFilters(t, open()) })
		t.Run("retention", func(t *testing.T) { testRetention(t, open()) })
		t.Run("usage is a count of every second", func(t *testing.T) { testUsageAgainstCounting(t, open) })
		t.Run("running leases", func(t *testing.T) { testRunningLeases(t, open()) })
		t.Run("digests change no search's result", func(t *testing.T) { testSearchWithDigests(t, open()) })
	})
}

func testEventFilters(t *testing.T, s *store.Store) {
	old := time.Now().Add(-200 * store.Day)
	appendEvents(t, s,
		leasing.Event{At: old, Kind: leasing.EventHostOnline, Host: "mac_1"},
		leasing.Event{At: old, Kind: leasing.EventHostOffline, Host: "macx1", Detail: "100% Frozen"},
		leasing.Event{At: old.Add(time.Hour), Kind: leasing.EventRefused, Tenant: "o'neil", Lease: "h1", Host: "macx1"})
	for _, c := range []struct {
		query store.EventQuery
		want  []int64
	}{
		{store.EventQuery{}, []int64{3, 2, 1}},
		{store.EventQuery{After: 1, OldestFirst: true}, []int64{2, 3}},
		{store.EventQuery{Before: 2}, []int64{1}},
		{store.EventQuery{Since: old.Add(time.Minute)}, []int64{3}},
		{store.EventQuery{Kind: "host"}, []int64{2, 1}},
		{store.EventQuery{Kind: "host.online"}, []int64{1}},
		{store.EventQuery{Kind: "%"}, nil},
		{store.EventQuery{Tenant: "o'neil", Lease: "h1", Host: "macx1"}, []int64{3}},
		{store.EventQuery{Search: []string{"mac_1"}}, []int64{1}},
		{store.EventQuery{Search: []string{"frozen", "%"}}, []int64{2}},
		{store.EventQuery{Search: []string{`\`, "?", "\xff\x00"}}, nil},
	} {
		if got := eventIDs(t, s, c.query); !slices.Equal(got, c.want) {
			t.Errorf("%+v found %v, want %v", c.query, got, c.want)
		}
	}
}

func testRetention(t *testing.T, s *store.Store) {
	midnight := time.Now().Truncate(store.Day).Add(-40 * store.Day).UTC()
	appendEvents(t, s, leasing.Event{At: midnight.Add(10 * time.Minute), Kind: leasing.EventLeaseEnded, Tenant: "owl", Held: 30 * time.Minute})
	tidy(t, s, longRetention)
	want := []store.Usage{{Start: midnight.Add(-store.Day), Tenant: "owl", Held: 20 * time.Minute}, {Start: midnight, Tenant: "owl", Held: 10 * time.Minute}}
	if diff := cmp.Diff(want, usageOf(t, s, store.Day, time.Unix(0, 0))); diff != "" {
		t.Errorf("a lease across midnight:\n%s", diff)
	}
	if ids := eventIDs(t, s, store.EventQuery{}); !slices.Equal(ids, []int64{4}) {
		t.Errorf("events %v are left, want only the one within 90 days", ids)
	}
	tidy(t, s, 30*store.Day)
	if ids, usage := eventIDs(t, s, store.EventQuery{}), usageOf(t, s, store.Day, time.Unix(0, 0)); len(ids)+len(usage) > 0 {
		t.Errorf("past the retention there are still events %v and usage %v", ids, usage)
	}
}

func testUsageAgainstCounting(t *testing.T, open func() *store.Store) {
	s, random, now := open(), rand.New(rand.NewPCG(5, 5)), time.Now().Truncate(time.Second).UTC()
	from := map[time.Duration]time.Time{}
	for step, back := range map[time.Duration]time.Duration{time.Minute: 2 * time.Hour, time.Hour: 2 * store.Day, store.Day: 5 * store.Day} {
		from[step] = now.Add(-back).Truncate(step)
	}
	type key struct {
		Step   time.Duration
		Start  int64
		Tenant string
	}
	want := map[key]store.Usage{}
	count := func(at time.Time, tenant string, u store.Usage) {
		for step, first := range from {
			if k := (key{step, at.Truncate(step).Unix(), tenant}); !at.Before(first) {
				u := u
				u.Add(want[k])
				want[k] = u
			}
		}
	}
	var events []leasing.Event
	for i := 1500; i > 0; i-- { // more than a batch, and the last too new to be rolled up
		end, tenant := now.Add(-time.Duration(i*i/8)*time.Second), fmt.Sprint("t", random.IntN(3))
		waited, held := time.Duration(1+random.IntN(90))*time.Second, time.Duration(random.IntN(6)*(1+random.IntN(40)))*time.Second
		if held == 0 {
			events = append(events, leasing.Event{At: end, Kind: leasing.EventLeaseEnded, Tenant: tenant, Waited: waited})
			count(end, tenant, store.Usage{Unserved: 1, Waited: waited, LongestWait: waited})
			continue
		}
		events = append(events,
			leasing.Event{At: end.Add(-held), Kind: leasing.EventLeaseEnded, Reason: string(leasing.CauseRetried), Tenant: tenant, Waited: waited},
			leasing.Event{At: end.Add(-held), Kind: leasing.EventLeaseGranted, Tenant: tenant, Waited: waited},
			leasing.Event{At: end, Kind: leasing.EventLeaseEnded, Tenant: tenant, Held: held})
		count(end.Add(-held), tenant, store.Usage{Leases: 1, Waited: waited, LongestWait: waited})
		for at := end.Add(-held); at.Before(end); at = at.Add(time.Second) {
			count(at, tenant, store.Usage{Held: time.Second})
		}
	}
	check := func(when string) {
		got := map[key]store.Usage{}
		for step, first := range from {
			for _, u := range usageOf(t, s, step, first) {
				k := key{step, u.Start.Unix(), u.Tenant}
				u.Start, u.Tenant = time.Time{}, ""
				got[k] = u
			}
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s the roll-up:\n%s", when, diff)
		}
	}
	appendEvents(t, s, events...)
	check("before")
	var replicas sync.WaitGroup
	for _, replica := range []*store.Store{s, open()} {
		replicas.Go(func() { tidy(t, replica, longRetention) })
	}
	check("during")
	replicas.Wait()
	check("after")
}

func testRunningLeases(t *testing.T, s *store.Store) {
	now := time.Now().Truncate(time.Second)
	lease := &leasing.Lease{Handle: "h2", State: leasing.Active, Holder: leasing.Holder{Tenant: "runner"}, GrantedAt: now.Add(-30 * time.Hour)}
	held := func() (total time.Duration, days int) {
		for _, u := range usageOf(t, s, store.Day, time.Unix(0, 0), lease) {
			if u.Tenant == lease.Tenant {
				total, days = total+u.Held, days+1
			}
		}
		return total, days
	}
	if total, days := held(); total.Truncate(time.Hour) != 30*time.Hour || days < 2 {
		t.Errorf("a lease that has run for 30 hours counts %s on %d days", total, days)
	}
	// A replica that has not heard of the end yet still takes the lease for running.
	appendEvents(t, s, leasing.Event{At: now, Kind: leasing.EventLeaseEnded, Tenant: lease.Tenant, Lease: lease.Handle, Held: 30 * time.Hour})
	tidy(t, s, longRetention)
	if total, _ := held(); total != 30*time.Hour {
		t.Errorf("once ended it counts %s", total)
	}
}

func testSearchWithDigests(t *testing.T, s *store.Store) {
	last, err := s.LastEventID(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	// These fill two blocks of 1,000 ids, and parts of those before and after.
	edge, now := (last+1010)/1000*1000, time.Now()
	rare := map[int64]string{edge - 1: "Alpha", edge: "alpha 5%", edge + 999: "beta", edge + 1000: "gamma", edge + 1999: "delta", edge + 2001: "alphabet"}
	var events []leasing.Event
	for id := last + 1; id < edge+2005; id++ {
		at := now.Add(time.Duration(id-edge-2000) * time.Hour)
		events = append(events, leasing.Event{At: at, Kind: leasing.EventRefused, Host: fmt.Sprint("h", id%2), Detail: rare[id]})
	}
	appendEvents(t, s, events...)
	check := func(when string, pruned int64) {
		for _, c := range []struct {
			words string
			query store.EventQuery
			want  []int64
		}{
			{"lph", store.EventQuery{}, []int64{edge + 2001, edge, edge - 1}},
			{"lph", store.EventQuery{Limit: 2}, []int64{edge + 2001, edge}},
			{"lph", store.EventQuery{After: edge - 1, Before: edge + 1500}, []int64{edge}},
			{"lph", store.EventQuery{Host: "h1"}, []int64{edge + 2001, edge - 1}},
			{"ALPHA %", store.EventQuery{}, []int64{edge}},
			{"bet", store.EventQuery{}, []int64{edge + 2001, edge + 999}},
			{"gamma", store.EventQuery{}, []int64{edge + 1000}},
			{"delta", store.EventQuery{Since: now.Add(-2 * time.Hour)}, []int64{edge + 1999}},
			{"refused", store.EventQuery{Before: edge + 1001, Limit: 2}, []int64{edge + 1000, edge + 999}},
			{"gamma delta", store.EventQuery{}, nil},
		} {
			c.query.Search, c.want = strings.Fields(c.words), slices.DeleteFunc(c.want, func(id int64) bool { return id < pruned })
			if got := eventIDs(t, s, c.query); !slices.Equal(got, c.want) {
				t.Errorf("%s, %+v found %v, want %v", when, c.query, got, c.want)
			}
		}
	}
	check("without digests", 0)
	tidy(t, s, 2*longRetention)
	check("with digests", 0)
	tidy(t, s, 1500*time.Hour)
	check("with half a block pruned", edge+500)
}

// BenchmarkHistory reads a million events: 50 tenants' leases over 30 days.
func BenchmarkHistory(b *testing.B) {
	b.Run("sqlite", func(b *testing.B) { benchmarkHistory(b, store.Config{DataDir: b.TempDir()}) })
	b.Run("postgres", func(b *testing.B) { benchmarkHistory(b, store.Config{DatabaseURL: storetest.StartPostgres(b).URL}) })
}

func benchmarkHistory(b *testing.B, config store.Config) {
	const leases = 500_000
	s, start := storetest.Open(b, config), time.Now().Add(-30*store.Day)
	var events []leasing.Event
	for i := range leases {
		e := leasing.Event{
			At: start.Add(time.Duration(i) * (30 * store.Day / leases)), Kind: leasing.EventLeaseGranted, Waited: time.Second,
			Tenant: fmt.Sprint("team-", i%50), Run: fmt.Sprint("run-", i), Host: fmt.Sprint("mac-", i%500), Lease: fmt.Sprintf("%016x", rand.Uint64()),
		}
		end := e
		end.Kind, end.Waited, end.Held = leasing.EventLeaseEnded, 0, 5*time.Minute
		if events = append(events, e, end); len(events) == 50_000 {
			appendEvents(b, s, events...)
			events = events[:0]
		}
	}
	tidy(b, s, longRetention)
	b.Run("usage", func(b *testing.B) {
		for b.Loop() {
			usageOf(b, s, store.Day, start.Truncate(store.Day))
		}
	})
	for name, query := range map[string]store.EventQuery{
		"newest": {}, "tenant": {Tenant: "team-7"}, "rare-kind": {Kind: "host"}, "common-kind": {Kind: "lease"},
		"since": {Since: time.Now().Add(-time.Minute)}, "since-long": {Since: start}, "search-in-vain": {Search: []string{"absent"}},
		"search-run": {Search: []string{"run-123456"}}, "search-common": {Search: []string{"team-7"}},
		"search-never-together": {Search: []string{"granted", "ended"}},
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				eventIDs(b, s, query)
			}
		})
	}
}
