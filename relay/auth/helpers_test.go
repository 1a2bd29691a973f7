package auth

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/harness"
)

func newStore(t testing.TB) *store.Store {
	t.Helper()
	return storetest.Open(t, store.Config{DataDir: t.TempDir()})
}

// openIdle returns an Authority that does not poll.
func openIdle(t testing.TB, s *store.Store, config Config) *Authority {
	t.Helper()
	a, err := Open(t.Context(), s, config)
	harness.Check(t, err)
	return a
}

func start(t testing.TB, s *store.Store, config Config) *Authority {
	t.Helper()
	a := openIdle(t, s, config)
	var running sync.WaitGroup
	running.Go(func() { _ = a.Run(t.Context()) })
	t.Cleanup(running.Wait)
	return a
}

func issue(t testing.TB, a *Authority, grant Grant) (token, id string) {
	t.Helper()
	token, record, err := a.Issue(t.Context(), grant, "test")
	harness.Check(t, err)
	return token, record.ID
}

// request takes more headers as names and values in turn.
func request(target, token string, headers ...string) *http.Request {
	method, path, _ := strings.Cut(target, " ")
	r := httptest.NewRequestWithContext(context.Background(), method, path, nil)
	if token != "" {
		r.Header.Set("Authorization", "Bearer "+token)
	}
	for i := 0; i < len(headers); i += 2 {
		r.Header.Add(headers[i], headers[i+1])
	}
	return r
}

func asCaller(a *Authority, token string, headers ...string) (Principal, error) {
	return a.Caller(request("GET /artifacts", token, headers...), nil)
}

func admitted(t testing.TB, a *Authority, token string, headers ...string) Principal {
	t.Helper()
	p, err := asCaller(a, token, headers...)
	harness.Check(t, err)
	return p
}

func refused(t testing.TB, a *Authority, token, reason string, headers ...string) *protocol.Error {
	t.Helper()
	_, err := asCaller(a, token, headers...)
	return wantReason(t, err, reason)
}

func wantReason(t testing.TB, err error, reason string) *protocol.Error {
	t.Helper()
	refusal, ok := errors.AsType[*protocol.Error](err)
	if !ok || refusal.Reason != reason || refusal.Hint == "" {
		t.Fatalf("got %#v, want the reason %s and a hint", err, reason)
	}
	return refusal
}

// clock stands still until it is moved.
type clock struct{ nanos atomic.Int64 }

func newClock() *clock {
	c := &clock{}
	c.nanos.Store(time.Now().Truncate(time.Second).UnixNano())
	return c
}

func (c *clock) now() time.Time          { return time.Unix(0, c.nanos.Load()) }
func (c *clock) advance(d time.Duration) { c.nanos.Add(int64(d)) }
