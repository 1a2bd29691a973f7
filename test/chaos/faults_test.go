package chaos

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/device-relay/device-relay/test/harness"
)

// harm is the most that a fault may cost a job.
type harm int

const (
	// pause is all that a fault of a link or of the database may cause.
	pause harm = iota
	// lostReply is a relay's death, which takes callers' connections with it.
	lostReply
	// lostLease is the death of a host agent or a daemon, on that host only.
	lostLease
)

type fault struct {
	name   string
	harm   harm
	inject func(host int)
}

func (p *pool) faults(t *testing.T, random *rand.Rand) []fault {
	t.Helper()
	linger := func() { time.Sleep(time.Duration(200+random.IntN(1300)) * time.Millisecond) }
	anyRelay := func() *harness.Relay { return p.relays[random.IntN(len(p.relays))] }
	cut := fault{"link cut", pause, func(host int) { p.links[host].Cut() }}
	faults := []fault{
		cut, cut, cut,
		{"all links cut", pause, func(int) {
			for _, link := range p.links {
				link.Cut()
			}
		}},
		{"link down", pause, func(host int) { p.links[host].Refuse(); linger(); p.links[host].Restore() }},
		// What was written during the stall is lost, though its sender saw no error.
		{"link stalled, then cut", pause, func(host int) { p.links[host].Stall(); linger(); p.links[host].Cut(); p.links[host].Restore() }},
		{"link black-holed", pause, func(host int) { p.links[host].BlackHole(); linger(); p.links[host].Restore() }},
		{"relay killed", lostReply, func(int) { relay := anyRelay(); relay.Kill(); linger(); relay.Restart(t) }},
		{"relay restarted", lostReply, func(int) { anyRelay().Restart(t) }},
		{"host agent killed", lostLease, func(host int) { p.hosts[host].Kill(); p.hosts[host].Restart(t) }},
		{"daemon killed", lostLease, func(host int) {
			if daemons := p.hosts[host].Daemons(); len(daemons) > 0 {
				daemons[random.IntN(len(daemons))].Kill()
			}
		}},
	}
	if p.postgres != nil {
		faults = append(faults, fault{"PostgreSQL restarted", pause, func(int) { p.postgres.Stop(); linger(); p.postgres.Start() }})
	}
	return faults
}

// injectFaults deals the faults from a shuffled deck, so that even a short run has each kind.
func (p *pool) injectFaults(t *testing.T, random *rand.Rand) {
	t.Helper()
	deck := p.faults(t, random)
	for i := range *faultCount {
		if i%len(deck) == 0 {
			random.Shuffle(len(deck), func(a, b int) { deck[a], deck[b] = deck[b], deck[a] })
		}
		// A fault proves nothing in a pool that is doing no work.
		before := p.history.commandsAnswered()
		harness.Eventually(t, "commands to work between faults", func() bool { return p.history.commandsAnswered() >= before+*hostCount })

		next, host := deck[i%len(deck)], random.IntN(len(p.hosts))
		began := time.Now()
		next.inject(host)
		p.history.faults = append(p.history.faults, injected{next, p.hosts[host].Name, span{began, time.Now()}})
	}
}
