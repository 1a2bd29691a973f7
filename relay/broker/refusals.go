package broker

import (
	"maps"
	"sync"

	"golang.org/x/time/rate"

	"github.com/device-relay/device-relay/leasing"
)

// How many refusals go into the history: at once, and then each second. Metrics
// count the rest, so a flood neither fills the disk nor hides others' refusals.
const (
	actorRefusalBurst, actorRefusalRate = 500, 1
	refusalBurst, refusalRate           = 5000, 20
)

// refusalLog holds refusals until the next tick.
type refusalLog struct {
	mu      sync.Mutex
	events  []leasing.Event
	all     *rate.Limiter
	byActor map[string]*rate.Limiter
}

func newRefusalLog() *refusalLog {
	return &refusalLog{all: rate.NewLimiter(refusalRate, refusalBurst), byActor: map[string]*rate.Limiter{}}
}

// Record adds a refusal to the history, soon.
func (b *Broker) Record(event leasing.Event) {
	event.At = b.Now()
	b.config.OnEvent(event)
	b.refusals.add(event)
}

func (log *refusalLog) add(event leasing.Event) {
	log.mu.Lock()
	defer log.mu.Unlock()
	own := log.byActor[event.Actor]
	if own == nil {
		own = rate.NewLimiter(actorRefusalRate, actorRefusalBurst)
	}
	// The length matters while the store is away, and nothing is taken.
	if len(log.events) < refusalBurst && own.Allow() && log.all.Allow() {
		log.events, log.byActor[event.Actor] = append(log.events, event), own
	}
}

func (log *refusalLog) take() []leasing.Event {
	log.mu.Lock()
	defer log.mu.Unlock()
	maps.DeleteFunc(log.byActor, func(_ string, own *rate.Limiter) bool { return own.Tokens() >= actorRefusalBurst })
	events := log.events
	log.events = nil
	return events
}
