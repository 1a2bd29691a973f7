package chaos

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/url"
	"sync"
	"testing"

	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
)

var (
	seed        = flag.Uint64("seed", 1, "the seed of the faults and of the callers' choices")
	hostCount   = flag.Int("hosts", 2, "hosts, each with two emulators")
	callerCount = flag.Int("callers", 6, "callers at once")
	faultCount  = flag.Int("faults", 16, "faults to inject")
)

func TestChaosOnOneRelay(t *testing.T) {
	t.Parallel()
	relay := harness.StartRelay(t, harness.RelayConfig{Flags: []string{"--shutdown-grace", "5s"}})
	(&pool{relays: []*harness.Relay{relay}, url: relay.URL}).torment(t)
}

func TestChaosOnThreeReplicas(t *testing.T) {
	t.Parallel()
	p := &pool{postgres: storetest.StartPostgres(t)}
	var addrs []string
	for i := range 3 {
		relay := harness.StartRelay(t, harness.RelayConfig{
			Name: fmt.Sprint("replica ", i), DatabaseURL: p.postgres.URL, Flags: []string{"--shutdown-grace", "5s"},
		})
		p.relays, addrs = append(p.relays, relay), append(addrs, relay.Addr)
	}
	p.url = harness.StartBalancer(t, addrs...)
	p.torment(t)
}

// pool is what the faults are done to.
type pool struct {
	relays   []*harness.Relay
	postgres *storetest.Postgres
	// url is where callers go, and hosts through their links.
	url   string
	hosts []*harness.Host
	links []*badlink.Link

	history history
}

func (p *pool) torment(t *testing.T) {
	t.Helper()
	entry, err := url.Parse(p.url)
	harness.Check(t, err)
	for i := range *hostCount {
		link, mac := harness.StartLink(t, entry.Host), harness.NewMac(t, harness.MacConfig{Name: fmt.Sprint("mac", i), Android: 2})
		p.links = append(p.links, link)
		p.hosts = append(p.hosts, p.relays[0].StartHost(t, mac, harness.HostConfig{URL: link.URL()}))
	}

	working, stop := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop()
	for i := range *callerCount {
		client := p.relays[0].Client(t, fmt.Sprint("tenant", i%3))
		client.URL = p.url
		c := &caller{name: fmt.Sprint("c", i), client: client, random: rand.New(rand.NewPCG(*seed, uint64(i)+1)), history: &p.history}
		callers.Go(func() { c.work(working, t) })
	}
	p.injectFaults(t, rand.New(rand.NewPCG(*seed, 0)))
	stop()
	callers.Wait()

	// Whatever the faults took, the pool gives back.
	for _, host := range p.hosts {
		host.WaitReady(t)
	}
	p.relays[0].WaitIdle(t)
	p.check(t)
	client := p.relays[0].Client(t, harness.DefaultTenant)
	for range 2 * *hostCount {
		client.Allocate(t, harness.Params{"waitMs": harness.Patience.Milliseconds()})
	}
}
