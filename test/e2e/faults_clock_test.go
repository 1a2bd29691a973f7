package e2e

import (
	"database/sql"
	"testing"
	"time"

	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/harness"
)

// One process cannot be given a wall clock of its own, so the pool's is moved instead:
// it is PostgreSQL's, and a function earlier on the search path can stand in for that.
func TestAMacWhoseClockIsAYearAheadKeepsItsLease(t *testing.T) {
	t.Parallel()
	postgres := storetest.StartPostgres(t)
	db, err := sql.Open("pgx", postgres.URL)
	harness.Check(t, err)
	defer db.Close()
	_, err = db.ExecContext(t.Context(), `CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz
		LANGUAGE sql AS $$ SELECT pg_catalog.clock_timestamp() - interval '1 year' $$`)
	harness.Check(t, err)
	relay := harness.StartRelay(t, harness.RelayConfig{DatabaseURL: postgres.URL + "&search_path=public,pg_catalog"})
	host, link := linkedHost(t, relay, harness.MacConfig{Android: 1})

	lease := relay.Client(t, "acme").Allocate(t, nil)
	if expiry := time.UnixMilli(lease.ExpiresAt); expiry.After(time.Now().AddDate(0, -11, 0)) {
		t.Fatalf("by the Mac's clock the lease should be long over, but it expires at %v", expiry)
	}
	lease.Command(t, "open", settingsApp).OK(t)
	link.Cut() // the host reconciles its leases and gets a new credential
	lease.Command(t, "press", "10", "10").OK(t)
	lease.Heartbeat(t).OK(t)
	if taps := host.Android[0].Taps(); taps != 1 {
		t.Errorf("the device had %d taps", taps)
	}
	lease.Release(t).OK(t)
	relay.WaitIdle(t)
}
