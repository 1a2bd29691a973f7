package tunnel

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"
)

// Liveness is counted in ticks and not by the clock, so that a process that was
// itself suspended does not blame the other end.
const (
	tick = 2 * time.Second
	// silentTicks without a byte end a session: 10 to 12 s after the last one.
	silentTicks = 5
	// crowdedTicks is the limit while data flows on the host's other lane. Both
	// lanes wait in the same queue of a slow link, heartbeats included.
	crowdedTicks = 30
	// stalledTicks in one send mean that the other end talks but does not listen.
	stalledTicks = 60
	probeTicks   = 15
	// dataRead is the size from which a read is more than heartbeats.
	dataRead = 256
)

// pulse is what is known of a connection's health.
type pulse struct {
	heard atomic.Bool
	// traffic counts the reads of real data on both of a host's lanes.
	traffic *atomic.Uint64
	rtt     atomic.Int64
}

func newPulse(beside *Session) *pulse {
	if beside != nil {
		return &pulse{traffic: beside.pulse.traffic}
	}
	return &pulse{traffic: new(atomic.Uint64)}
}

func (p *pulse) received(n int) {
	if n > 0 {
		p.heard.Store(true)
	}
	if n >= dataRead {
		p.traffic.Add(1)
	}
}

// watchdog sends a session's heartbeats and ends it when the other end's stop.
// It runs on a timer, since a goroutine for each idle host would cost its stack.
type watchdog struct {
	session *Session
	timer   *time.Timer

	ticks, silent, quiet, stalled int
	traffic, sends                uint64

	// probing guards the last round trips.
	probing atomic.Bool
	samples []time.Duration
}

func watch(s *Session) {
	w := &watchdog{session: s}
	w.timer = time.AfterFunc(time.Hour, w.check)
	w.schedule()
	s.AfterEnd(func() { w.timer.Stop() })
	go w.probe(2)
}

func (w *watchdog) check() {
	s := w.session
	traffic, sends := s.pulse.traffic.Load(), s.link.sends.Load()
	heard := s.pulse.heard.Swap(false)
	w.silent = streak(w.silent, !heard)
	w.quiet = streak(w.quiet, !heard && traffic == w.traffic)
	w.stalled = streak(w.stalled, sends == w.sends && sends%2 == 1)
	if sends == w.sends {
		s.link.queue(nil, nil)
	}
	w.traffic, w.sends = traffic, sends
	s.link.pings.Store(0)
	// The first probes may have met the work of starting up.
	if w.ticks++; w.ticks == 1 || w.ticks%probeTicks == 0 {
		go w.probe(1)
	}
	switch {
	case w.quiet >= silentTicks || w.silent >= crowdedTicks:
		s.end(fmt.Errorf("%w: nothing arrived for %v", ErrSilent, time.Duration(w.silent)*tick))
	case w.stalled >= stalledTicks:
		s.end(fmt.Errorf("%w: the other end took nothing for %v", ErrSilent, stalledTicks*tick))
	case s.Err() == nil:
		w.schedule()
	}
}

// schedule lines the ticks of all sessions up, so that thousands of idle ones wake
// the process a few times a second.
func (w *watchdog) schedule() {
	now := time.Now()
	w.timer.Reset(now.Round(tick / 8).Add(tick).Sub(now))
}

func streak(length int, continues bool) int {
	if continues {
		return length + 1
	}
	return 0
}

// probe keeps the least of the last round trips: the others met a queue.
func (w *watchdog) probe(times int) {
	if w.probing.Swap(true) {
		return
	}
	defer w.probing.Store(false)
	for range times {
		began := time.Now()
		if _, err := w.session.mux.Ping(); err != nil {
			return
		}
		w.samples = append(w.samples[max(0, len(w.samples)-3):], time.Since(began))
		w.session.pulse.rtt.Store(int64(slices.Min(w.samples)))
	}
}
