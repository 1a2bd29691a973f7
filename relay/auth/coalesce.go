package auth

import (
	"context"
	"time"
)

// coalescer runs a fetch that strangers can ask for. All who ask at about the
// same time share one, so its rate is bounded and yet nobody gets a stale result.
type coalescer struct {
	fetch func(context.Context) error
	// gap is the least time between the starts of two fetches.
	gap, timeout time.Duration

	// turn is a lock that can be given up on. It guards the rest.
	turn    chan struct{}
	started time.Time
	err     error
}

func newCoalescer(gap, timeout time.Duration, fetch func(context.Context) error) *coalescer {
	return &coalescer{fetch: fetch, gap: gap, timeout: timeout, turn: make(chan struct{}, 1)}
}

// do returns the result of a fetch that started after the call.
func (c *coalescer) do(ctx context.Context) error {
	asked := time.Now()
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if c.started.After(asked) {
		return c.err
	}
	time.Sleep(c.gap - time.Since(c.started))
	// Others rely on this fetch, so it outlasts a caller who hangs up.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.timeout)
	defer cancel()
	c.started = time.Now()
	c.err = c.fetch(ctx)
	return c.err
}
