package main

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/test/harness"
)

// The sections about what only a pool does.

func measureFeatures(b *bench, t harness.T) {
	rigs := b.startAll(t, nil, direct, ours)
	b.interleave(t, rigs, func(r *rig) {
		lines := scaled(b, 100_000)
		progress := r.command("wait", lines, harness.Params{"requestProgress": "command"})
		progress.want = progressLines(lines)
		for _, row := range []struct {
			name string
			exchange
		}{
			{"health", r.health()},
			{"heartbeat", r.heartbeat()},
			{"1 KB reply", r.command("snapshot", 1000, nil)},
			{"5 MB reply", r.command("snapshot", scaled(b, 5_000_000), nil)},
			{"100,000 lines of progress", progress},
		} {
			// The first has the stub make its reply.
			r.run(t, load{exchanges: only(row.exchange), count: 1})
			result := r.run(t, load{exchanges: only(row.exchange), length: scaled(b, 300*time.Millisecond)})
			b.record(measure{name: row.name + ", p50 ms"}, r.name, millis(result.percentile(50)))
		}
	})
	for _, r := range rigs {
		b.transfer(t, r, "1 GB", 1e9, "")
		if r.name == ours {
			public := r.overTLS()
			b.transfer(t, public, "1 GB by TLS", 1e9, "")
			commands := public.run(t, load{exchanges: r.cliCommand(), fresh: true, callers: 16, count: scaled(b, 100)})
			b.record(measure{name: "a CLI command by TLS, with its handshake, CPU µs"}, ours, micros(commands.cpu))
			b.record(measure{name: "relay's memory after those, MB"}, ours, memoryKB(r.relay.PID())/1e3)
		}
	}
}

func measureQueue(b *bench, t harness.T) {
	const tenants = 10
	server, hosts, waiters := startTLSRelay(t, harness.RelayConfig{}), scaled(b, 1000), scaled(b, 10_000)
	f := newFleet(t, server)
	f.grow(t, 10)
	caller := plainClient(t, server.Relay, harness.DefaultTenant)
	b.timeAllocations(t, caller, 10, "10 hosts", "")

	// Every simulator is taken and waited for, and the emulators stay free.
	f.grow(t, hosts)
	var clients []harness.Client
	for i := range tenants {
		clients = append(clients, plainClient(t, server.Relay, fmt.Sprint("team", i)))
	}
	ctx, leave := context.WithCancel(context.Background())
	var waiting sync.WaitGroup
	defer waiting.Wait()
	defer leave()
	type grant struct {
		client harness.Client
		reply  harness.Reply
	}
	grants := make(chan grant, hosts+waiters)
	for i := range hosts + waiters {
		c := clients[i%tenants]
		waiting.Go(func() {
			reply, _ := c.TryCall(ctx, "lease.allocate", c.Allocation(harness.Params{"backend": "ios-instance", "ttlMs": 600_000}))
			grants <- grant{c, reply}
		})
		time.Sleep(100 * time.Microsecond)
	}
	admin := caller
	admin.Token = server.RoleToken(t, "admin")
	harness.Eventually(t, "the queue to fill", func() bool {
		return len(grants) >= hosts && gjson.GetBytes(admin.Do(t, http.MethodGet, protocol.RouteAdmin+"/status", "").Body, "waiting").Int() == int64(waiters)
	})
	full := "1,000 hosts and 10,000 waiters"
	b.timeAllocations(t, caller, hosts, full, "under 25")
	var held []harness.Lease
	for range hosts {
		g := <-grants
		held = append(held, g.client.LeaseIn(t, g.reply))
	}
	var handovers timings
	for _, lease := range held[:hosts/5] {
		handovers = append(handovers, timed(func() {
			lease.Release(t).OK(t)
			(<-grants).reply.OK(t)
		}))
	}
	b.recordSpread(full+": from a release to the next grant", "", handovers)
	b.timeRounds(full+": queue list", func() { server.Admin(t, "queue", "list") })
}

// timeAllocations takes a device on each of some hosts before it frees any. Otherwise
// one host would get every lease, and the relay's limit on its reports would set the pace.
func (b *bench) timeAllocations(t harness.T, c harness.Client, hosts int, pool, goal string) {
	var allocations, releases timings
	for len(allocations) < scaled(b, 300) {
		leases := make([]harness.Lease, min(hosts, 500))
		for i := range leases {
			allocations = append(allocations, timed(func() { leases[i] = c.Allocate(t, harness.Params{"backend": "android-instance"}) }))
		}
		for _, lease := range leases {
			releases = append(releases, timed(func() { lease.Release(t).OK(t) }))
		}
	}
	b.recordSpread(pool+": allocate", goal, allocations)
	b.recordSpread(pool+": release", "", releases)
}

func (b *bench) recordSpread(name, goal string, samples timings) {
	slices.Sort(samples)
	b.record(measure{name: name + ", p50 ms"}, ours, millis(samples.percentile(50)))
	b.record(measure{name: name + ", p99 ms", goal: goal}, ours, millis(samples.percentile(99)))
}

func measureAdmin(b *bench, t harness.T) {
	apart(t, func(t harness.T) {
		server := startTLSRelay(t, harness.RelayConfig{})
		f := newFleet(t, server)
		for _, pool := range []struct {
			name  string
			hosts int
		}{{"10 hosts", 10}, {"5,000 hosts", scaled(b, 5000)}} {
			f.grow(t, pool.hosts)
			for _, command := range []string{"status", "hosts list", "devices list"} {
				b.timeRounds(pool.name+": "+command, func() { server.Admin(t, strings.Fields(command)...) })
			}
			b.timePages(t, server.Relay, pool.name+": the data of the dashboard's overview",
				"/api/v1/status", "/api/v1/activity?step=minute", "/api/v1/leases?limit=5", "/api/v1/queue?limit=5", "/api/v1/events?limit=5")
			b.timePages(t, server.Relay, pool.name+": the data of its page of devices", "/api/v1/status", "/api/v1/devices?limit=50")
			b.timePages(t, server.Relay, pool.name+": /metrics", "/metrics")
			apart(t, func(t harness.T) { b.timeDashboard(t, server.Relay, pool.name) })
		}
	})
	dataDir := harness.TempDir(t)
	writeHistory(t, dataDir, scaled(b, 1_000_000))
	server := harness.StartRelay(t, harness.RelayConfig{DataDir: dataDir})
	for range b.rounds {
		server.Stop(t)
		b.record(measure{name: "a million events: start-up, ms"}, ours, millis(timed(func() { server.Restart(t) })))
	}
	b.timeRounds("a million events: a search that finds nothing", func() { server.Admin(t, "events", "--search", "absent") })
	for _, command := range []string{"usage", "events", "events --tenant team7"} {
		b.timeRounds("a million events: "+command, func() {
			if listing := server.Admin(t, strings.Fields(command)...); !strings.Contains(listing, "team7") {
				t.Fatalf("%s printed %.300s", command, listing)
			}
		})
	}
}

// timePages fetches paths all at once, as a browser does.
func (b *bench) timePages(t harness.T, server *harness.Relay, name string, paths ...string) {
	viewer := plainClient(t, server, harness.DefaultTenant)
	viewer.Token = server.RoleToken(t, "viewer")
	b.timeRounds(name, func() {
		var fetches errgroup.Group
		for _, path := range paths {
			fetches.Go(func() error {
				reply, err := viewer.Send(b.interrupted, http.MethodGet, path, nil)
				if err == nil && reply.Status != http.StatusOK {
					return fmt.Errorf("%s: %v", path, reply)
				}
				return err
			})
		}
		harness.Check(t, fetches.Wait())
	})
}

// writeHistory stores the grants and ends of 20 tenants over four weeks, rolled up
// as a running relay would have left them.
func writeHistory(t harness.T, dataDir string, events int) {
	const span, batch = 28 * 24 * time.Hour, 10_000
	ctx := context.Background()
	db, err := store.Open(ctx, store.Config{DataDir: dataDir})
	harness.Check(t, err)
	defer db.Close()
	began := time.Now().Add(-span)
	for first := 0; first < events; first += batch {
		history := make([]leasing.Event, batch)
		for i := range history {
			lease := (first + i) / 2
			history[i] = leasing.Event{
				At: began.Add(span / time.Duration(events) * time.Duration(first+i)), Kind: leasing.EventLeaseGranted, Actor: leasing.ActorRelay,
				Tenant: fmt.Sprint("team", lease%20), Run: fmt.Sprint("run-", lease), Host: fmt.Sprint("mac-", lease%200),
				Device: "iPhone 16", Lease: fmt.Sprintf("%016x", lease), Waited: time.Duration(lease%30) * time.Second,
			}
			if i%2 == 1 {
				history[i].Kind, history[i].Waited, history[i].Held = leasing.EventLeaseEnded, 0, time.Duration(1+lease%5)*time.Minute
			}
		}
		harness.Check(t, db.Update(ctx, func(tx *store.Tx) error { return tx.AppendEvents(history...) }))
	}
	harness.Check(t, db.TidyHistory(ctx, 2*span))
}
