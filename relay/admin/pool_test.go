package admin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/broker"
	"github.com/device-relay/device-relay/relay/metrics"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/harness"
)

// testPool is one replica in this process. Its hosts are stand-ins, so that it
// can have thousands, in any state.
type testPool struct {
	Config
	ctx     context.Context
	running sync.WaitGroup
	// stopService is what a relay does first when it stops.
	stopService   context.CancelFunc
	admin, viewer string
}

func newPool(t testing.TB) *testPool {
	return newReplica(t, storetest.Open(t, store.Config{DataDir: t.TempDir()}))
}

func newReplica(t testing.TB, db *store.Store) *testPool {
	t.Helper()
	p := &testPool{ctx: t.Context(), Config: Config{Logger: slog.New(slog.DiscardHandler), Store: db, Metrics: metrics.New(), Version: "v1.0.0"}}
	var err error
	p.Auth, err = auth.Open(p.ctx, db, auth.Config{})
	harness.Check(t, err)
	p.Broker, err = broker.New(p.ctx, broker.Config{
		Logger: p.Logger, Store: db, Limits: leasing.DefaultLimits(), TokenRevoked: p.Auth.Revoked, OnEvent: p.Metrics.Event,
	})
	harness.Check(t, err)
	mux := http.NewServeMux()
	server := httptest.NewServer(mux)
	p.URL = server.URL
	service := New(p.Config)
	service.Mount(mux)
	var serving context.Context
	serving, p.stopService = context.WithCancel(p.ctx)
	p.running.Go(func() { _ = service.Run(serving) })
	p.running.Go(func() { _ = p.Auth.Run(p.ctx) })
	p.running.Go(func() { _ = p.Broker.Run(p.ctx) })
	t.Cleanup(func() {
		p.running.Wait()
		server.Close()
	})
	p.admin, _ = p.issue(t, auth.Grant{Role: auth.RoleAdmin})
	p.viewer, _ = p.issue(t, auth.Grant{Role: auth.RoleViewer})
	return p
}

func (p *testPool) issue(t testing.TB, grant auth.Grant) (token, id string) {
	t.Helper()
	token, record, err := p.Auth.Issue(p.ctx, grant, "local")
	harness.Check(t, err)
	return token, record.ID
}

// standInHost starts and cleans every lease at once.
type standInHost struct {
	rtt     time.Duration
	reports chan protocol.HostMessage
	ctx     context.Context
	hangUp  context.CancelCauseFunc
}

func (h *standInHost) Receive() (protocol.HostMessage, error) {
	select {
	case report := <-h.reports:
		return report, nil
	case <-h.ctx.Done():
		return protocol.HostMessage{}, context.Cause(h.ctx)
	}
}

func (h *standInHost) Send(message protocol.RelayMessage) error {
	var report protocol.HostMessage
	for _, lease := range message.Assigned.Leases {
		phase, device := protocol.PhaseReady, lease.OfferID
		if lease.Wish == protocol.WishClean {
			phase = protocol.PhaseDone
		}
		if strings.HasPrefix(device, "sort-") {
			device = strings.ToUpper(lease.Handle)
		}
		report.Leases = append(report.Leases, protocol.LeaseReport{Handle: lease.Handle, Phase: phase, DeviceID: device})
	}
	select {
	case h.reports <- report:
	case <-h.ctx.Done():
	}
	return nil
}

func (h *standInHost) Close(*protocol.Goodbye) { h.hangUp(errors.New("the connection was closed")) }
func (h *standInHost) Done() <-chan struct{}   { return h.ctx.Done() }
func (h *standInHost) RTT() time.Duration      { return h.rtt }

// join adds hosts that are alike, and waits until they are online.
func (p *testPool) join(t testing.TB, inventory protocol.Inventory, names ...string) []*standInHost {
	t.Helper()
	inventory.OS, inventory.Arch, inventory.Version, inventory.AgentDeviceVersion = "darwin", "arm64", "v1.0.0", "0.21.36"
	inventory.MixedTenants = true
	var hosts []*standInHost
	// A slow machine cannot commit a thousand hosts at once within the broker's timeout.
	for batch := range slices.Chunk(names, 50) {
		for _, name := range batch {
			ctx, hangUp := context.WithCancelCause(p.ctx)
			host := &standInHost{time.Duration(11+len(hosts)*7%30) * time.Millisecond, make(chan protocol.HostMessage, 1), ctx, hangUp}
			host.reports <- protocol.HostMessage{Inventory: &inventory}
			hosts = append(hosts, host)
			p.running.Go(func() {
				record, err := p.Broker.Enrol(p.ctx, name, "local")
				if err != nil {
					t.Errorf("enrol %s: %v", name, err)
					return
				}
				p.Broker.ServeHost(p.ctx, record.ID, "instance", host)
			})
		}
		harness.Eventually(t, "the hosts to be online", func() bool {
			return !slices.ContainsFunc(batch, func(name string) bool {
				host, ok := p.Broker.HostByName(name)
				return !ok || !host.Online()
			})
		})
	}
	return hosts
}

func numbered(prefix string, count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprint(prefix, i+1))
	}
	return names
}

// phones is a host with Android phones on a cable.
func phones(serials ...string) (inventory protocol.Inventory) {
	for _, serial := range serials {
		inventory.Devices = append(inventory.Devices, protocol.Device{
			ID: serial, Name: "Pixel 9", Platform: "android", Target: "mobile", Kind: protocol.KindPhysical, OSVersion: "15", APILevel: 35,
		})
	}
	return inventory
}

// simulators is a host that creates its devices.
func simulators(capacity int, models ...string) protocol.Inventory {
	inventory := protocol.Inventory{Capacity: capacity}
	for i, model := range models {
		inventory.Devices = append(inventory.Devices, protocol.Device{
			ID: fmt.Sprint("sort-", i), Name: model, Platform: "ios", Target: "mobile", Kind: protocol.KindSimulator, OSVersion: "18.2", OnDemand: true,
		})
	}
	return inventory
}

func request(tenant, run string, selector leasing.Selector) leasing.Request {
	return leasing.Request{Holder: leasing.Holder{Tenant: tenant, Run: run, TokenID: "t1"}, Selector: selector, TTL: leasing.DefaultLimits().MaxTTL}
}

func (p *testPool) lease(t testing.TB, tenant, run string, selector leasing.Selector) *leasing.Lease {
	t.Helper()
	lease, _, err := p.Broker.Allocate(p.ctx, request(tenant, run, selector), harness.Patience)
	harness.Check(t, err)
	return lease
}

// enqueue makes a request that cannot be granted, and returns where its failure will be.
func (p *testPool) enqueue(t testing.TB, tenant, run string, selector leasing.Selector) <-chan error {
	t.Helper()
	failure := make(chan error, 1)
	p.running.Go(func() {
		_, _, err := p.Broker.Allocate(p.ctx, request(tenant, run, selector), time.Hour)
		failure <- err
	})
	harness.Eventually(t, run+" to wait", func() bool {
		return slices.ContainsFunc(p.Broker.LeasesOf(tenant), func(l *leasing.Lease) bool { return l.Run == run })
	})
	return failure
}

func (p *testPool) record(t testing.TB, events ...leasing.Event) {
	t.Helper()
	harness.Check(t, p.Store.Update(p.ctx, func(tx *store.Tx) error { return tx.AppendEvents(events...) }))
}

// newRequest takes a line such as "GET /hosts", below the API's root unless the route is the relay's own.
func (p *testPool) newRequest(t testing.TB, token, line, body string) *http.Request {
	t.Helper()
	method, path, _ := strings.Cut(line, " ")
	if !slices.Contains([]string{"/metrics", "/livez", "/readyz"}, path) {
		path = protocol.RouteAdmin + path
	}
	r, err := http.NewRequestWithContext(p.ctx, method, p.URL+path, strings.NewReader(body))
	harness.Check(t, err)
	r.Header.Set("Content-Type", "application/json")
	if token != "" {
		r.Header.Set("Authorization", "Bearer "+token)
	}
	return r
}

type answer struct {
	status int
	header http.Header
	body   string
}

func do(t testing.TB, r *http.Request) answer {
	t.Helper()
	response, err := http.DefaultClient.Do(r)
	harness.Check(t, err)
	defer response.Body.Close()
	var body []byte
	if response.Header.Get("Content-Type") != "text/event-stream" {
		body, err = io.ReadAll(response.Body)
		harness.Check(t, err)
	}
	return answer{response.StatusCode, response.Header, string(body)}
}

// ask makes an admin's request that must succeed.
func ask[T any](t testing.TB, p *testPool, line, body string) (reply T) {
	t.Helper()
	got := do(t, p.newRequest(t, p.admin, line, body))
	if got.status >= http.StatusMultipleChoices {
		t.Fatalf("%s: %d %s", line, got.status, got.body)
	}
	if got.body != "" {
		harness.Check(t, json.Unmarshal([]byte(got.body), &reply))
	}
	return reply
}

func list[T any](t testing.TB, p *testPool, path string) []T {
	t.Helper()
	return ask[protocol.Page[T]](t, p, "GET "+path, "").Items
}
