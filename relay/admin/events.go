package admin

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store"
)

const (
	// streamPause gathers a busy pool's changes, so that a stream costs a few queries a second.
	streamPause = 200 * time.Millisecond
	// streamKeepAlive is well within the idle timeouts of load balancers.
	streamKeepAlive = 10 * time.Second
	// streamWriteTimeout drops a reader that has stopped reading.
	streamWriteTimeout = 15 * time.Second
)

func eventInfo(e leasing.Event) protocol.EventInfo {
	return protocol.EventInfo{
		ID: e.ID, At: e.At.UTC(), Kind: string(e.Kind), Actor: e.Actor, Tenant: e.Tenant, Run: e.Run,
		Host: e.Host, Device: e.Device, Lease: e.Lease, Reason: e.Reason, Detail: e.Detail,
		WaitedMs: e.Waited.Milliseconds(), HeldMs: e.Held.Milliseconds(),
	}
}

func (c *call) eventQuery() (store.EventQuery, error) {
	l, err := c.listing()
	if err != nil {
		return store.EventQuery{}, err
	}
	q := store.EventQuery{
		Kind: c.query.Get("kind"), Tenant: c.query.Get("tenant"), Host: c.query.Get("host"), Lease: c.query.Get("lease"),
		Search: l.words, Limit: l.limit,
	}
	if l.after != "" {
		if q.Before, err = strconv.ParseInt(l.after, 10, 64); err != nil {
			return q, errCursor()
		}
	}
	if since := c.query.Get("since"); since != "" {
		if q.Since, err = time.Parse(time.RFC3339, since); err != nil {
			return q, invalid("since is not a time", "Write it like 2026-03-01T12:00:00Z.")
		}
	}
	return q, nil
}

func (s *Service) listEvents(c *call) error {
	q, err := c.eventQuery()
	if err != nil {
		return err
	}
	limit := q.Limit
	q.Limit++ // to learn whether another page follows
	events, err := s.config.Store.Events(c.ctx, q)
	if err != nil {
		return err
	}
	var page protocol.Page[protocol.EventInfo]
	if len(events) > limit {
		events = events[:limit]
		page.Next = cursorAt(strconv.FormatInt(events[limit-1].ID, 10))
	}
	for _, event := range events {
		page.Items = append(page.Items, eventInfo(event))
	}
	return c.reply(page)
}

func (s *Service) streamEvents(c *call) error {
	q, err := c.eventQuery()
	if err != nil {
		return err
	}
	if resume := c.r.Header.Get("Last-Event-ID"); resume != "" {
		c.query.Set("after", resume)
	}
	newest, err := s.config.Store.LastEventID(c.ctx)
	if err != nil {
		return err
	}
	if q.After, err = c.number("after", newest, 0, math.MaxInt64); err != nil {
		return err
	}
	q.OldestFirst, q.Limit = true, protocol.MaxPageSize
	s.stream(c, func(ctx context.Context, out io.Writer) (more bool, err error) {
		// Ids follow the order of commits, so nothing can still appear below the newest.
		newest, err := s.config.Store.LastEventID(ctx)
		if err != nil || newest <= q.After {
			return false, err
		}
		q.Before = newest + 1
		events, err := s.config.Store.Events(ctx, q)
		if err != nil {
			return false, err
		}
		for _, event := range events {
			data, err := json.Marshal(eventInfo(event))
			if err != nil {
				return false, err
			}
			fmt.Fprintf(out, "id: %d\ndata: %s\n\n", event.ID, data)
		}
		if more = len(events) == q.Limit; more {
			newest = events[len(events)-1].ID
		}
		q.After = newest
		return more, nil
	})
	return nil
}

func (s *Service) streamChanges(c *call) error {
	s.stream(c, func(_ context.Context, out io.Writer) (bool, error) {
		_, err := io.WriteString(out, "data: changed\n\n")
		return false, err
	})
	return nil
}

// stream answers with server-sent events. It calls send at once, after each change
// and when the line has been idle, until the caller leaves, its token is revoked
// or expires, or the relay stops.
func (s *Service) stream(c *call, send func(context.Context, io.Writer) (more bool, err error)) {
	ctx, stop := s.config.Auth.Watch(c.ctx, c.principal)
	defer stop()
	ctx, cancel := context.WithDeadline(ctx, c.principal.ExpiresAt)
	defer cancel()
	c.w.Header().Set("Content-Type", "text/event-stream")
	c.w.Header().Set("X-Accel-Buffering", "no") // for nginx
	if c.r.Method == http.MethodHead {
		return
	}
	line := http.NewResponseController(c.w)
	for {
		changed := s.broker.Changed()
		_ = line.SetWriteDeadline(time.Now().Add(streamWriteTimeout))
		_, _ = io.WriteString(c.w, ":\n\n") // a failed write fails the flush too
		more, err := send(ctx, c.w)
		if line.Flush() != nil || err != nil {
			return // the reader resumes where it was
		}
		_ = line.SetWriteDeadline(time.Time{})
		if !more && (!s.await(ctx, nil, streamPause) || !s.await(ctx, changed, streamKeepAlive)) {
			return
		}
	}
}

// await waits for a signal or a timeout, and reports whether a stream should go on.
func (s *Service) await(ctx context.Context, signal <-chan struct{}, timeout time.Duration) bool {
	select {
	case <-signal:
	case <-time.After(timeout):
	case <-ctx.Done():
		return false
	case <-s.stopping:
		return false
	}
	return true
}
