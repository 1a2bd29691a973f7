package broker_test

import (
	"context"
	"io"
	"log/slog"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/broker"
	"github.com/device-relay/device-relay/relay/store"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = time.Minute

// replica is a running broker.
type replica struct {
	*broker.Broker
	t     testing.TB
	ctx   context.Context
	hosts sync.WaitGroup
	stop  func()
}

func start(t testing.TB, db *store.Store, adjust ...func(*leasing.Limits)) *replica {
	t.Helper()
	config := broker.Config{
		Logger: slog.New(slog.DiscardHandler), Store: db, Limits: leasing.DefaultLimits(), URL: "http://replica.test",
		TokenRevoked: func(string) bool { return false }, OnEvent: func(leasing.Event) {},
	}
	config.Limits.MinTTL = time.Millisecond
	for _, change := range adjust {
		change(&config.Limits)
	}
	b, err := broker.New(t.Context(), config)
	succeed(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	r := &replica{Broker: b, t: t, ctx: ctx}
	var running sync.WaitGroup
	running.Go(func() { _ = b.Run(ctx) })
	r.stop = func() {
		cancel()
		running.Wait()
		r.hosts.Wait()
	}
	t.Cleanup(r.stop)
	return r
}

// host stands in for a Mac whose devices start and clean at once.
type host struct {
	id      string
	outbox  chan protocol.HostMessage
	goodbye chan protocol.GoodbyeReason
	closed  chan struct{}
	close   func()
}

func emulators(serials ...string) (devices []protocol.Device) {
	for _, serial := range serials {
		devices = append(devices, protocol.Device{ID: serial, Platform: protocol.PlatformAndroid, Target: "mobile", Kind: protocol.KindEmulator})
	}
	return devices
}

func (r *replica) addHost(name string, devices []protocol.Device) *host {
	enrolled, err := r.Enrol(r.ctx, name, "test")
	if err != nil {
		r.t.Error(err)
		return nil
	}
	return r.connect(enrolled.ID, devices)
}

func (r *replica) connect(id string, devices []protocol.Device) *host {
	h := &host{id: id, outbox: make(chan protocol.HostMessage, 1), goodbye: make(chan protocol.GoodbyeReason, 1), closed: make(chan struct{})}
	h.close = sync.OnceFunc(func() { close(h.closed) })
	h.outbox <- protocol.HostMessage{Inventory: &protocol.Inventory{Devices: devices}}
	r.hosts.Go(func() { r.ServeHost(r.ctx, id, "instance", h) })
	return h
}

func (h *host) Receive() (protocol.HostMessage, error) {
	select {
	case message := <-h.outbox:
		return message, nil
	case <-h.closed:
		return protocol.HostMessage{}, io.EOF
	}
}

func (h *host) Send(message protocol.RelayMessage) error {
	var reply protocol.HostMessage
	for _, lease := range message.Assigned.Leases {
		phase := protocol.PhaseReady
		if lease.Wish == protocol.WishClean {
			phase = protocol.PhaseDone
		}
		reply.Leases = append(reply.Leases, protocol.LeaseReport{Handle: lease.Handle, Phase: phase})
	}
	select {
	case h.outbox <- reply:
		return nil
	case <-h.closed:
		return io.EOF
	}
}

func (h *host) Close(goodbye *protocol.Goodbye) {
	if goodbye != nil {
		select {
		case h.goodbye <- goodbye.Reason:
		default:
		}
	}
	h.close()
}

func (h *host) Done() <-chan struct{} { return h.closed }
func (h *host) RTT() time.Duration    { return time.Millisecond }

func request(tenant string, ttl time.Duration) leasing.Request {
	return leasing.Request{Holder: leasing.Holder{Tenant: tenant, Run: "run", TokenID: tenant}, TTL: ttl}
}

func (r *replica) allocate(ttl time.Duration) *leasing.Lease {
	r.t.Helper()
	lease, _, err := r.Allocate(r.ctx, request("acme", ttl), patience)
	succeed(r.t, err)
	return lease
}

func (r *replica) awaitHosts(n int) {
	r.t.Helper()
	eventually(r.t, "the hosts are online", func() bool {
		online := 0
		for _, h := range r.Hosts() {
			if h.Online() {
				online++
			}
		}
		return online == n
	})
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func succeed(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
