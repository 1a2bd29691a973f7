package call

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/protocol"
)

// Reply is a command's answer. Reading it resumes through dropped tunnels, and
// gives io.EOF only after the last byte. It must be closed, by the goroutine that
// reads it: another one cancels the call's context instead.
type Reply struct {
	// Status is the daemon's HTTP status.
	Status int
	// Stream says that the body is NDJSON, whose lines should be passed on as they come.
	Stream bool

	client *Client
	pool   *pool
	ctx    context.Context

	// request is the last attempt.
	request request
	line    line
	// keep stops ctx from closing line, and reports whether it was in time.
	keep func() bool
	// instance is the run of the host agent that got the first attempt, at began.
	instance string
	began    time.Time
	// lost is when the host was last known to have the call, if it is not now.
	lost  time.Time
	retry Backoff

	payload         *[]byte
	unread          []byte
	received, acked uint64
	// err is set once the exchange with the host is over.
	err error
}

func begin(ctx context.Context, c *Client, p *pool, command *protocol.Call) (*Reply, error) {
	r := &Reply{client: c, pool: p, ctx: ctx, request: request{kind: kindStart, call: *command}, payload: takeBuffer()}
	for r.Status == 0 && r.err == nil {
		r.next()
	}
	if r.Status == 0 {
		err := r.err
		_ = r.Close()
		return nil, err
	}
	return r, nil
}

func (r *Reply) Read(p []byte) (int, error) {
	if !r.fill() {
		return 0, r.err
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

// WriteTo spares io.Copy its buffer.
func (r *Reply) WriteTo(w io.Writer) (written int64, err error) {
	for r.fill() {
		n, err := w.Write(r.unread)
		r.unread, written = r.unread[n:], written+int64(n)
		if err != nil {
			return written, err
		}
	}
	if errors.Is(r.err, io.EOF) {
		return written, nil
	}
	return written, r.err
}

// Close cancels the command if its reply has not all arrived.
func (r *Reply) Close() error {
	if r.err == nil {
		r.abandon(context.Canceled)
	}
	if r.payload != nil {
		returnBuffer(r.payload)
		r.payload, r.unread = nil, nil
	}
	return nil
}

func (r *Reply) fill() bool {
	for len(r.unread) == 0 && r.err == nil {
		r.next()
	}
	return len(r.unread) > 0
}

// next takes one step: an attempt if there is no stream, and then a frame.
func (r *Reply) next() {
	if r.line.Stream == nil {
		if err := r.attempt(); err != nil {
			r.abandon(err)
			return
		}
	}
	if r.received-r.acked >= ackEvery {
		r.acked = r.received
		// If this fails, so does the read.
		_ = (&request{kind: kindAck, offset: r.acked}).write(r.line)
	}
	p, err := readPart(r.line, r.payload)
	switch {
	case errors.Is(err, errMalformed):
		r.abandon(outcomeUnknown("its host sent a " + err.Error()))
	case err != nil:
		r.drop()
	case p.flags&flagFailed != 0:
		r.complete(decodeFailure(*r.payload))
	default:
		r.accept(p)
	}
}

func (r *Reply) accept(p part) {
	r.lost, r.request.kind = time.Time{}, kindResume
	r.request.call = protocol.Call{ID: r.request.call.ID}
	if r.Status == 0 {
		r.Status, r.Stream = int(p.status), p.flags&flagStream != 0
	}
	if r.unread = *r.payload; len(r.unread) > 0 {
		r.received += uint64(len(r.unread))
		r.retry = Backoff{}
	}
	if p.flags&flagEnd != 0 {
		r.complete(io.EOF)
	}
}

// attempt sends the call on another stream. It returns an error only to give up.
func (r *Reply) attempt() error {
	if err := r.retry.Wait(r.ctx); err != nil {
		return err
	}
	first, patience := r.request.attempt == 0, OfflineWait
	if !first {
		patience = ResumeWindow - time.Since(r.lost)
	}
	var l line
	err := context.DeadlineExceeded
	if patience > 0 {
		l, err = r.client.take(r.ctx, r.pool, patience)
	}
	switch {
	case err != nil && r.ctx.Err() != nil:
		return r.ctx.Err()
	case err != nil && first:
		return HostOffline()
	case err != nil:
		return outcomeUnknown("the connection to its host was lost and did not return")
	case first:
		r.instance, r.began = l.instance, time.Now()
	case l.instance != r.instance:
		_ = l.Close()
		return outcomeUnknown("its host agent restarted")
	// The wall clock too, since the other stands still while a machine sleeps.
	case time.Since(r.began) > ResumeWindow || time.Since(r.began.Round(0)) > ResumeWindow:
		r.request.kind, r.request.call = kindResume, protocol.Call{ID: r.request.call.ID}
	}
	r.line, r.keep = l, context.AfterFunc(r.ctx, func() { _ = l.Close() })
	r.request.attempt++
	r.request.offset, r.acked = r.received, r.received
	// If this fails, so does the read.
	_ = r.request.write(l)
	return nil
}

func (r *Reply) drop() {
	if r.line.Stream != nil {
		r.keep()
		_ = r.line.Close()
		r.line = line{}
	}
	if r.lost.IsZero() {
		r.lost = time.Now()
	}
}

// complete ends an exchange that the host has answered in full.
func (r *Reply) complete(err error) {
	if r.received-r.acked >= ackEvery {
		// Too much for the host to keep until the stream's next call.
		_ = (&request{kind: kindDone}).write(r.line)
	}
	if !r.keep() {
		r.abandon(err)
		return
	}
	r.release(err)
}

// abandon ends an exchange that the host may still be working on.
func (r *Reply) abandon(err error) {
	r.drop()
	if r.request.attempt > 0 {
		r.client.hangUp(r.pool.hostID, r.request.call.ID, r.request.attempt)
	}
	r.release(err)
}

func (r *Reply) release(err error) {
	r.client.leave(r.pool, r.line)
	<-r.pool.turns
	r.line, r.err = line{}, err
}

func decodeFailure(payload []byte) *protocol.Error {
	failure := new(protocol.Error)
	if json.Unmarshal(payload, failure) != nil || failure.Code == "" || failure.Message == "" {
		return outcomeUnknown("its host sent an error that cannot be read")
	}
	return failure
}
