package files

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/device-relay/device-relay/relay/memory"
)

// slots bounds how many transfers run at once, in all and for one owner.
type slots struct {
	all  *semaphore.Weighted
	each int64

	mu     sync.Mutex
	owners map[string]*ownerSlots
}

type ownerSlots struct {
	*semaphore.Weighted
	// users counts holders and waiters.
	users int
}

func newSlots(all, each int64) *slots {
	return &slots{all: semaphore.NewWeighted(all), each: each, owners: map[string]*ownerSlots{}}
}

// quarteredSlots lets an owner have a quarter of the slots, and at least one.
func quarteredSlots(most int, limit memory.Cap) *slots {
	all := int64(limit.Fit(most, 4))
	return newSlots(all, all/4)
}

// take waits for a slot until ctx ends. An owner waits for its own share first,
// so its queue is in nobody else's way.
func (s *slots) take(ctx context.Context, owner string) (release func(), ok bool) {
	own := s.count(owner, 1)
	if acquire(ctx, own) {
		if acquire(ctx, s.all) {
			return func() {
				s.all.Release(1)
				own.Release(1)
				s.count(owner, -1)
			}, true
		}
		own.Release(1)
	}
	s.count(owner, -1)
	return nil, false
}

func acquire(ctx context.Context, from *semaphore.Weighted) bool {
	return from.TryAcquire(1) || from.Acquire(ctx, 1) == nil
}

func (s *slots) count(owner string, users int) *semaphore.Weighted {
	s.mu.Lock()
	defer s.mu.Unlock()
	own := s.owners[owner]
	if own == nil {
		own = &ownerSlots{Weighted: semaphore.NewWeighted(s.each)}
		s.owners[owner] = own
	}
	if own.users += users; own.users == 0 {
		delete(s.owners, owner)
	}
	return own.Weighted
}

// tryTake takes a slot only if one is free.
func (s *slots) tryTake(owner string) (release func(), ok bool) {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	return s.take(ended, owner)
}
