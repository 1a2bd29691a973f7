package broker

import "hash/maphash"

// A request for a device, or for a list of them, may look at every host while it
// holds up others. So only a few of one tenant's are at work at a time, and a flood
// queues behind itself. Tenants share a fixed set of lanes, which needs no tidying.
const (
	turnLanes    = 256
	turnsPerLane = 8
)

type turns struct {
	seed  maphash.Seed
	lanes [turnLanes]chan struct{}
}

func newTurns() *turns {
	t := &turns{seed: maphash.MakeSeed()}
	for i := range t.lanes {
		t.lanes[i] = make(chan struct{}, turnsPerLane)
	}
	return t
}

// take waits for one of the tenant's turns, and reports whether it had to.
func (t *turns) take(tenant string) (done func(), waited bool) {
	lane := t.lanes[maphash.String(t.seed, tenant)%turnLanes]
	select {
	case lane <- struct{}{}:
	default:
		lane <- struct{}{}
		waited = true
	}
	return func() { <-lane }, waited
}
