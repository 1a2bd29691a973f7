package broker

import (
	"sync"

	"github.com/device-relay/device-relay/leasing"
)

// How many refusals go into the history in each tick. Metrics count the rest, so
// a flood neither fills the disk nor hides the refusals of others.
const (
	maxRefusalsPerActor = 25
	maxRefusals         = 250
)

// refusalLog holds refusals until the next tick.
type refusalLog struct {
	mu       sync.Mutex
	events   []leasing.Event
	perActor map[string]int
}

// Record adds a refusal to the history, soon.
func (b *Broker) Record(event leasing.Event) {
	event.At = b.Now()
	b.config.OnEvent(event)

	log := &b.refusals
	log.mu.Lock()
	defer log.mu.Unlock()
	if len(log.events) >= maxRefusals || log.perActor[event.Actor] >= maxRefusalsPerActor {
		return
	}
	if log.perActor == nil {
		log.perActor = map[string]int{}
	}
	log.perActor[event.Actor]++
	log.events = append(log.events, event)
}

func (log *refusalLog) take() []leasing.Event {
	log.mu.Lock()
	defer log.mu.Unlock()
	events := log.events
	log.events, log.perActor = nil, nil
	return events
}
