// Package storetest gives tests real databases of both kinds.
package storetest

import (
	"testing"

	"github.com/device-relay/device-relay/relay/store"
)

// Each runs test on a new SQLite store and on a new PostgreSQL one. Every call
// of open connects to the same database again, as a restart or a replica would.
func Each(t *testing.T, test func(t *testing.T, open func() *store.Store)) {
	t.Helper()
	t.Run("sqlite", func(t *testing.T) {
		config := store.Config{DataDir: t.TempDir()}
		test(t, func() *store.Store { return Open(t, config) })
	})
	t.Run("postgres", func(t *testing.T) {
		config := store.Config{DatabaseURL: StartPostgres(t).URL}
		test(t, func() *store.Store { return Open(t, config) })
	})
}

// Open opens a store until the test ends.
func Open(t testing.TB, config store.Config) *store.Store {
	t.Helper()
	s, err := store.Open(t.Context(), config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = s.Close() })
	return s
}
