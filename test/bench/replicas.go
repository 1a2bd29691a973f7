package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/harness"
)

// The sections about a pool on PostgreSQL.

// replicas is two relays on one database. Hosts dial near.
type replicas struct {
	postgres *storetest.Postgres
	near     *tlsRelay
	far      *harness.Relay
}

func startReplicas(t harness.T) replicas {
	p := replicas{postgres: storetest.StartPostgres(testingT{t: t})}
	config := harness.RelayConfig{DatabaseURL: p.postgres.URL}
	p.near = startTLSRelay(t, config)
	config.Flags, config.HTTP = p.near.certificate.Flags(), p.near.certificate.HTTP
	p.far = harness.StartRelay(t, config)
	return p
}

func measureReplicas(b *bench, t harness.T) {
	p, near := startReplicas(t), &rig{name: ours}
	near.startRelay(t, p.near, nil)
	far := *near
	far.addr = strings.TrimPrefix(plainClient(t, p.far, harness.DefaultTenant).URL, "http://")
	far.pids = func() (server, agent []int) {
		server, agent = near.pids()
		return append(server, p.far.PID()), agent
	}
	harness.Eventually(t, "the other replica to answer", far.answers)
	alone := load{exchanges: only(near.tap()), length: scaled(b, 500*time.Millisecond)}
	// Only the relays' share counts towards their number.
	commandCPU := func(r *rig) float64 {
		relays, _ := r.pids()
		before := cpuTime(relays...)
		result := r.run(t, load{exchanges: r.cliCommand(), fresh: true, callers: 16, count: scaled(b, 60)})
		return micros(cpuTime(relays...)-before) / float64(len(result.timings))
	}
	for range b.rounds {
		here, there := near.run(t, alone).percentile(50), far.run(t, alone).percentile(50)
		b.record(measure{name: "a call at the host's replica, p50 µs"}, ours, micros(here))
		b.record(measure{name: "what the hop adds, p50 µs", goal: "under 1000"}, ours, micros(there-here))
		b.record(measure{name: "a CLI command at the host's replica, relay's CPU µs"}, ours, commandCPU(near))
		b.record(measure{name: "the same over the hop, both relays' CPU µs"}, ours, commandCPU(&far))
		b.transfer(t, &far, "200 MB over the hop", 200e6, "")
	}
}

// recordCPU records what each process spends while work runs, in units of per.
func (p replicas) recordCPU(b *bench, name, unit string, per func(took time.Duration) float64, work func()) {
	spent := func() []time.Duration {
		return []time.Duration{cpuTime(p.near.PID()), cpuTime(p.far.PID()), cpuTime(family(p.postgres.PID())...)}
	}
	before := spent()
	took := timed(work)
	for i, after := range spent() {
		who := []string{"its replica", "each other replica", "PostgreSQL"}[i]
		b.record(measure{name: fmt.Sprintf("%s: CPU of %s, %s", name, who, unit)}, ours, micros(after-before[i])/per(took))
	}
}

// measureScaling gives the costs from which docs/scaling.md works out a large pool.
func measureScaling(b *bench, t harness.T) {
	p, hosts := startReplicas(t), scaled(b, 2000)
	nearKB, farKB := memoryKB(p.near.PID()), memoryKB(p.far.PID())
	newFleet(t, p.near).grow(t, hosts)
	time.Sleep(settle / 2)
	p.recordCPU(b, "a host, of 2,000 idle", "µs a second", func(took time.Duration) float64 { return took.Seconds() * float64(hosts) }, func() { time.Sleep(settle / 2) })
	b.record(measure{name: "a host: memory of its replica, KB"}, ours, (memoryKB(p.near.PID())-nearKB)/float64(hosts))
	b.record(measure{name: "a host: memory of each other replica, KB"}, ours, (memoryKB(p.far.PID())-farKB)/float64(hosts))

	db, err := store.Open(b.interrupted, store.Config{DatabaseURL: p.postgres.URL})
	harness.Check(t, err)
	defer db.Close()
	commits := func() (revision int64) {
		harness.Check(t, db.Update(b.interrupted, func(tx *store.Tx) error {
			revision = tx.Revision
			return nil
		}))
		return revision
	}
	caller := plainClient(t, p.near.Relay, harness.DefaultTenant)
	for _, run := range []struct {
		name          string
		callers, each int
	}{{"a lease, alone", 1, scaled(b, 150)}, {"a lease, 64 at once", 64, scaled(b, 20)}} {
		leases, before := float64(run.callers*run.each), commits()
		p.recordCPU(b, run.name, "µs", func(time.Duration) float64 { return leases }, func() {
			took := timed(func() {
				together(t, make([]struct{}, run.callers), func(t harness.T, _ struct{}) {
					// Holding them spreads them over the hosts; see timeAllocations.
					held := make([]harness.Lease, run.each)
					for i := range held {
						held[i] = caller.Allocate(t, nil)
					}
					for _, lease := range held {
						lease.Release(t).OK(t)
					}
				})
			})
			b.record(measure{name: run.name + ": leases a second", more: true}, ours, leases/took.Seconds())
		})
		b.record(measure{name: run.name + ": commits"}, ours, float64(commits()-before)/leases)
	}
}

// testingT lets a program use what was written for tests. It has the methods that storetest calls.
type testingT struct {
	testing.TB
	t harness.T
}

func (t testingT) Helper()                           {}
func (t testingT) Cleanup(f func())                  { t.t.Cleanup(f) }
func (t testingT) Errorf(format string, args ...any) { t.t.Errorf(format, args...) }
func (t testingT) Fatal(args ...any)                 { t.t.Fatalf("%s", fmt.Sprint(args...)) }
func (t testingT) Skip(args ...any)                  { t.Fatal(args...) }
