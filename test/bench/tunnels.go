package main

import (
	"crypto/sha256"
	"errors"
	"io"
	"math"
	"os"
	"time"

	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
)

// The sections that any tunnel can take part in.

func measureCalls(b *bench, t harness.T) {
	step := scaled(b, 500*time.Millisecond)
	b.interleave(t, b.startAll(t, nil), func(r *rig) {
		recordCPU := func(name, goal string, o outcome) {
			if r.name != direct {
				b.record(measure{name: name + ", CPU µs", goal: goal}, r.name, micros(o.cpu))
			}
		}
		tap := only(r.tap())
		r.run(t, load{exchanges: tap, callers: 64, length: step / 5})
		for _, kind := range []struct {
			name, rateGoal, cpuGoal string
			fresh                   bool
			// count keeps a fast contender from using up the ports.
			count int
		}{
			{name: "new connection", fresh: true, count: 150, rateGoal: "2x frp and chisel", cpuGoal: "half of frp's, chisel's and ssh's"},
			{name: "kept alive"},
		} {
			one := r.run(t, load{exchanges: tap, fresh: kind.fresh, length: step / 2})
			b.record(measure{name: kind.name + ", alone, p50 µs"}, r.name, micros(one.percentile(50)))
			b.record(measure{name: kind.name + ", alone, p99 µs"}, r.name, micros(one.percentile(99)))
			recordCPU(kind.name+", alone", "", one)
			many := r.run(t, load{exchanges: tap, fresh: kind.fresh, callers: 64, count: kind.count, length: step})
			b.record(measure{kind.name + ", 64 at once, calls/s", true, kind.rateGoal}, r.name, many.perSecond)
			recordCPU(kind.name+", 64 at once", kind.cpuGoal, many)
		}
		crowd := func(exchanges ...exchange) outcome {
			return r.run(t, load{exchanges: exchanges, fresh: true, callers: 64, count: 150, length: step})
		}
		recordCPU("a CLI command (health, heartbeat, command), 64 at once", "", crowd(r.cliCommand()...))
		if r.name == ours {
			recordCPU("floor: /health on a new connection, 64 at once", "", crowd(r.health()))
			recordCPU("floor: a heartbeat, which is admitted and not forwarded", "", crowd(r.heartbeat()))
		}
		snapshot := r.run(t, load{exchanges: only(r.command("snapshot", 200_000, nil)), length: step / 2})
		b.record(measure{name: "200 KB reply, p50 µs"}, r.name, micros(snapshot.percentile(50)))
		recordCPU("200 KB reply", "", snapshot)
	})
}

func measureTransfers(b *bench, t harness.T) {
	apart(t, func(t harness.T) {
		b.interleave(t, b.startAll(t, nil), func(r *rig) {
			if b.transfer(t, r, "200 MB on loopback", 200e6, "2x frp"); r.name == ours {
				b.timeStoring(t, scaled(b, int64(200e6)))
			}
		})
	})
	// The link decides these, so one round is enough.
	for _, r := range b.startAll(t, distant()) {
		b.transfer(t, r, "200 MB at 50 ms", 200e6, "2x frp")
	}
}

// timeStoring does what the relay and the host each do to an upload, and no tunnel does.
func (b *bench) timeStoring(t harness.T, size int64) {
	file, err := os.CreateTemp(harness.TempDir(t), "build")
	harness.Check(t, err)
	defer file.Close()
	took := timed(func() { harness.Check(t, writeNoise(io.MultiWriter(sha256.New(), file), size)) })
	b.record(measure{name: "floor: hashing and storing a build once, ms per GB"}, ours, millis(took)*1e9/float64(size))
}

func measureWAN(b *bench, t harness.T) {
	for _, r := range b.startAll(t, broadband()) {
		harness.Check(t, b.interrupted.Err())
		trips := func(name, goal string, l load) {
			l.fresh, l.pause = true, 100*time.Millisecond
			b.record(measure{name: name + ", round trips", goal: goal}, r.name, r.run(t, l).percentile(50).Seconds()/roundTrip.Seconds())
		}
		trips("a CLI command (health, heartbeat, command)", "1", load{exchanges: r.cliCommand(), count: 3})
		trips("a burst of 32 calls", "", load{exchanges: only(r.tap()), callers: 32, count: 1})
		trips("200 KB snapshot", "1.25", load{exchanges: only(r.command("snapshot", 200_000, nil)), count: 5})
	}
	for _, way := range []string{"download", "upload"} {
		together(t, b.contenders(), func(t harness.T, name string) { b.measureBeside(t, b.start(t, name, broadband()), way) })
	}
}

// measureBeside times small calls while a transfer fills the link.
func (b *bench) measureBeside(t harness.T, r *rig, way string) {
	const size = 100e6
	move, direction := func() error { return r.download(size, io.Discard) }, badlink.Up
	if way == "upload" {
		upload := newBuild(size)
		move, direction = func() error { return r.install(upload) }, badlink.Down
	}
	if r.name == direct {
		// Here it is the caller that dials the link, and not an agent.
		direction = badlink.Up + badlink.Down - direction
	}
	// The transfer ends with the rig.
	ended := make(chan error, 1)
	go func() { ended <- move() }()
	time.Sleep(2 * time.Second)
	moved, began := r.link.Bytes(direction), time.Now()
	calls := r.run(t, load{exchanges: only(r.tap()), callers: 8, length: scaled(b, 4*time.Second), pause: 7 * time.Millisecond})
	select {
	case err := <-ended:
		t.Fatalf("%s: %v", r.name, errors.Join(errCutShort, err))
	default:
	}
	b.record(measure{name: "a call beside a 100 MB " + way + ", p99 ms", goal: "1.1x direct"}, r.name, millis(calls.percentile(99)))
	b.record(measure{name: "that " + way + ", Mbit/s", more: true}, r.name, float64(r.link.Bytes(direction)-moved)*8/1e6/time.Since(began).Seconds())
	if r.kill != nil {
		r.kill()
	}
}

func measureRecovery(b *bench, t harness.T) {
	type trial struct {
		name      string
		blackHole bool
	}
	var trials []trial
	for _, name := range b.contenders(frp, frpNoMux, chisel, ssh, ours) {
		trials = append(trials, trial{name, false}, trial{name, true})
	}
	together(t, trials, func(t harness.T, trial trial) {
		r := b.start(t, trial.name, distant())
		time.Sleep(3 * time.Second)
		if trial.blackHole {
			// As after a change of network: old connections are dead, and new ones work.
			r.link.BlackHole()
			r.link.Restore()
			b.record(measure{name: "back after a black hole, s", goal: "under 15"}, r.name, b.secondsUntilBack(r))
			return
		}
		for range min(b.rounds, 3) {
			r.kill()
			time.Sleep(scaled(b, 10*time.Second))
			starting := timed(func() { r.revive(t) })
			b.record(measure{name: "back after a 10 s outage, s", goal: "under 1.5"}, r.name, starting.Seconds()+b.secondsUntilBack(r))
		}
	})
}

// secondsUntilBack is infinite for a tunnel that is still down after 45 s.
func (b *bench) secondsUntilBack(r *rig) float64 {
	for began := time.Now(); time.Since(began) < 45*time.Second && b.interrupted.Err() == nil; time.Sleep(50 * time.Millisecond) {
		if r.answers() {
			return time.Since(began).Seconds()
		}
	}
	return math.Inf(1)
}

// settle is how long memory is left to settle, and idle CPU is watched.
const settle = 8 * time.Second

func measureIdle(b *bench, t harness.T) {
	perHost := measure{name: "server's memory for each idle host, KB", goal: "under 80"}
	// Each agent of a peer is a process, so there are fewer.
	together(t, b.contenders(frp, chisel, ssh), func(t harness.T, name string) {
		r, agents := b.start(t, name, nil), scaled(b, map[string]int{frp: 200, chisel: 200, ssh: 30}[name])
		serverKB := func() float64 {
			server, _ := r.pids()
			return memoryKB(server...)
		}
		before := serverKB()
		for range agents {
			r.addAgent(t)
		}
		time.Sleep(settle)
		b.record(perHost, name, (serverKB()-before)/float64(agents))
	})

	if len(b.contenders(ours)) == 0 {
		return
	}
	server, hosts := startTLSRelay(t, harness.RelayConfig{}), scaled(b, 5000)
	agent := server.startHost(t, server.Addr, harness.MacConfig{Android: 1})
	before := memoryKB(server.PID())
	f := newFleet(t, server)
	f.grow(t, hosts)
	time.Sleep(settle)
	relayCPU, agentCPU := cpuTime(server.PID()), cpuTime(agent.PID())
	time.Sleep(settle)
	b.record(perHost, ours, (memoryKB(server.PID())-before)/float64(hosts))
	b.record(measure{name: "relay's CPU with 5,000 idle hosts, % of a core"}, ours, 100*(cpuTime(server.PID())-relayCPU).Seconds()/settle.Seconds())
	b.record(measure{name: "idle host agent's CPU, % of a core", goal: "near 0"}, ours, 100*(cpuTime(agent.PID())-agentCPU).Seconds()/settle.Seconds())
	b.record(measure{name: "idle host agent's memory, MB", goal: "under 30"}, ours, memoryKB(agent.PID())/1e3)

	server.Kill()
	f.await(t, 0)
	back := timed(func() {
		server.Restart(t)
		f.await(t, hosts)
	})
	b.record(measure{name: "5,000 hosts back after the relay is killed, s"}, ours, back.Seconds())
	b.record(measure{name: "the relay's CPU from its start until then, s"}, ours, cpuTime(server.PID()).Seconds())
	b.record(measure{name: "floor: 5,000 TLS handshakes, s"}, ours, timed(func() { f.handshake(t) }).Seconds())
}
