package admin

import (
	"bufio"
	"context"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/harness"
)

// follow opens a stream. Its result returns the next event, or false once the relay has ended the stream.
func follow(t *testing.T, r *http.Request) func() (protocol.EventInfo, bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(r.Context(), harness.Patience)
	t.Cleanup(cancel)
	response, err := http.DefaultClient.Do(r.WithContext(ctx))
	harness.Check(t, err)
	if response.StatusCode != http.StatusOK {
		t.Fatalf("the stream was refused: %s", response.Status)
	}
	lines := bufio.NewScanner(response.Body)
	return func() (event protocol.EventInfo, open bool) {
		for lines.Scan() {
			if data, ok := strings.CutPrefix(lines.Text(), "data: "); ok {
				harness.Check(t, json.Unmarshal([]byte(data), &event))
				return event, true
			}
		}
		harness.Check(t, lines.Err())
		return event, false
	}
}

func TestAStreamOnOneReplicaShowsWhatAnotherDoes(t *testing.T) {
	t.Parallel()
	config := store.Config{DatabaseURL: storetest.StartPostgres(t).URL}
	one, other := newReplica(t, storetest.Open(t, config)), newReplica(t, storetest.Open(t, config))
	token, id := one.issue(t, auth.Grant{Role: auth.RoleViewer})
	next := follow(t, other.newRequest(t, token, "GET /events/stream?kind=host.drained", ""))
	one.join(t, phones("a"), "mac")
	ask[protocol.HostInfo](t, one, "PATCH /hosts/mac", `{"drained":true}`)
	if event, _ := next(); event.Host != "mac" || !strings.HasPrefix(event.Actor, "admin:") {
		t.Errorf("the event is %+v", event)
	}
	ask[struct{}](t, one, "DELETE /tokens/"+id, "")
	if event, open := next(); open {
		t.Errorf("after its token was revoked the stream gave %+v", event)
	}
}

func TestAStreamResumesWithoutGaps(t *testing.T) {
	t.Parallel()
	p := newPool(t)
	backlog := make([]leasing.Event, protocol.MaxPageSize+10)
	for i := range backlog {
		backlog[i] = leasing.Event{Kind: leasing.EventRefused, Run: strconv.Itoa(i), Detail: "two\n\nlines"}
	}
	p.record(t, backlog...)
	first, _ := follow(t, p.newRequest(t, p.viewer, "GET /events/stream?after=0&kind=request", ""))()
	resumed := p.newRequest(t, p.viewer, "GET /events/stream?after=0", "")
	resumed.Header.Set("Last-Event-ID", strconv.FormatInt(first.ID, 10))
	next := follow(t, resumed)
	for _, want := range backlog[1:] {
		if event, _ := next(); event.Run != want.Run || event.Detail != want.Detail {
			t.Fatalf("got %+v, want run %s", event, want.Run)
		}
	}
}

func TestAStreamEndsWithItsTokenOrItsRelay(t *testing.T) {
	t.Parallel()
	p := newPool(t)
	brief, _ := p.issue(t, auth.Grant{Role: auth.RoleViewer, TTL: 6 * time.Second})
	expiring, lasting := follow(t, p.newRequest(t, brief, "GET /events/stream", "")), follow(t, p.newRequest(t, p.viewer, "GET /events/stream", ""))
	health := func(path string) int { return do(t, p.newRequest(t, "", "GET "+path, "")).status }
	if _, open := expiring(); open || health("/readyz") != http.StatusOK {
		t.Error("the stream outlived its token, or the relay is not ready")
	}
	p.stopService()
	if _, open := lasting(); open || health("/readyz") != http.StatusServiceUnavailable || health("/livez") != http.StatusOK {
		t.Error("a stopping relay must end its streams, and be alive but not ready")
	}
}
