package cli

import (
	"runtime"
	"sync"
)

// threads runs a host agent on one thread while it only passes commands on: waking
// a second for each costs more CPU than it saves. A transfer can keep a thread busy, so
// while there is one, Go has all that it started with.
type threads struct {
	all int

	mu        sync.Mutex // guards transfers, and orders the changes
	transfers int
}

func useOneThread() *threads { return &threads{all: runtime.GOMAXPROCS(1)} }

func (t *threads) widen() (narrow func()) {
	t.count(+1)
	return func() { t.count(-1) }
}

func (t *threads) count(change int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.transfers += change; t.transfers == 0 {
		runtime.GOMAXPROCS(1)
	} else {
		runtime.GOMAXPROCS(t.all)
	}
}
