package call

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
)

const (
	// tombstoneLife outlasts every attempt that could start a call again.
	tombstoneLife = 3 * ResumeWindow
	// maxRunning counts calls that have lost their stream too.
	maxRunning = 2 * tunnel.MaxStreams
)

// ServerConfig configures a [Server].
type ServerConfig struct {
	Logger *slog.Logger
	// Handle runs a call, at most once for each id. Its ctx is cancelled when the
	// caller hangs up, or has been away for [ResumeWindow]. An error that it returns
	// reaches the relay as a [*protocol.Error], after whatever it wrote.
	Handle func(context.Context, *protocol.Call, *Writer) error
}

// Server is the host's end. One serves all the tunnels of a host agent's run.
type Server struct {
	config ServerConfig
	ctx    context.Context
	cancel context.CancelFunc
	group  sync.WaitGroup

	running atomic.Int64
	// kept is the size of all unacknowledged output.
	kept atomic.Int64

	mu      sync.Mutex // guards records and their fields; taken before a Writer's
	records map[string]*record
}

// record is what a host knows of one id.
type record struct {
	id string
	// writer is nil in a tombstone.
	writer *Writer
	// arrived counts the attempts that came, and latest is the highest number among them.
	arrived, latest uint32
	// over is set when the relay has said that latest is its last attempt.
	over  bool
	timer *time.Timer
}

// NewServer returns a server with no calls.
func NewServer(config ServerConfig) *Server {
	s := &Server{config: config, records: map[string]*record{}}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// Serve takes calls from a session until it ends. They keep running afterwards.
func (s *Server) Serve(session *tunnel.Session) {
	for {
		stream, err := session.Accept()
		if err != nil {
			return
		}
		s.mu.Lock()
		if s.ctx.Err() == nil {
			s.group.Go(func() { s.serve(session, stream) })
		} else {
			_ = stream.Close()
		}
		s.mu.Unlock()
	}
}

// Close cancels every call and waits for the handlers.
func (s *Server) Close() {
	s.mu.Lock()
	s.cancel()
	for _, r := range s.records {
		s.forget(r)
	}
	s.mu.Unlock()
	s.group.Wait()
}

func (s *Server) serve(session *tunnel.Session, stream *tunnel.Stream) {
	defer context.AfterFunc(s.ctx, func() { _ = stream.Close() })()
	// One goroutine does the stream's work in turn, so its grown stack is used again.
	jobs := make(chan func(), 1)
	defer close(jobs)
	s.group.Go(func() {
		for job := range jobs {
			job()
		}
	})
	var current *outlet
	for {
		q, err := readRequest(stream)
		if err != nil {
			if errors.Is(err, errMalformed) {
				s.config.Logger.Warn("the relay sent a frame that this host cannot read", "error", err)
			}
			_ = stream.Close()
			s.detach(current)
			return
		}
		if q.kind == kindAck {
			current.acknowledge(q.offset)
			continue
		}
		s.complete(current)
		if current = nil; q.kind != kindDone {
			var job func()
			current, job = s.attach(q, &outlet{session: session, stream: stream, sent: q.offset})
			jobs <- job
		}
	}
}

// attach decides what an attempt gets. It returns the outlet if the attempt now
// has the call, and the work that answers it.
func (s *Server) attach(q *request, out *outlet) (*outlet, func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return nil, func() {}
	}
	r, known := s.records[q.call.ID]
	if !known {
		r = &record{id: q.call.ID}
		s.records[r.id] = r
	}
	overtaken := q.attempt <= r.latest
	r.arrived, r.latest = r.arrived+1, max(r.latest, q.attempt)
	out.record, out.attempt = r, q.attempt
	switch {
	case q.kind == kindCancel:
		r.over = true
	case !known && q.kind == kindStart:
		w := newWriter(s, out)
		r.writer, out.writer = w, w
		return out, func() { s.run(w, &q.call) }
	case r.writer != nil && overtaken:
		return nil, out.refuse
	case r.writer != nil && r.writer.redirect(out):
		r.stopTimer()
		return out, out.writer.flush
	}
	s.bury(r)
	return nil, out.refuse
}

func (s *Server) run(w *Writer, c *protocol.Call) {
	var err error
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
			s.config.Logger.Error("a command's handler failed", "request", c.ID, "error", err, "stack", string(debug.Stack()))
		}
		s.running.Add(-1)
		w.finish(err)
	}()
	if s.running.Add(1) > maxRunning {
		err = hostBusy()
		return
	}
	w.confirm()
	err = s.config.Handle(w.ctx, c, w)
}

// complete notes that the relay has read all that out was given.
func (s *Server) complete(out *outlet) {
	if out == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.records[out.record.id] == out.record {
		out.record.over = true
		s.bury(out.record)
	}
}

// detach keeps the call of a lost stream for the relay to come back to.
func (s *Server) detach(out *outlet) {
	if out == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if r := out.record; r.writer != nil && r.latest == out.attempt {
		out.writer.disconnect()
		s.schedule(r, ResumeWindow, s.bury)
	}
}

// bury cancels a call and drops its output. The id is remembered unless every
// attempt has arrived, which is the usual case. The caller holds mu.
func (s *Server) bury(r *record) {
	if r.over && r.arrived == r.latest {
		s.forget(r)
		return
	}
	r.discard()
	s.schedule(r, tombstoneLife, s.forget)
}

func (s *Server) forget(r *record) {
	r.discard()
	delete(s.records, r.id)
}

// schedule replaces the record's timer. The caller holds mu, and so does then.
func (s *Server) schedule(r *record, after time.Duration, then func(*record)) {
	r.stopTimer()
	var timer *time.Timer
	timer = time.AfterFunc(after, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if r.timer == timer {
			then(r)
		}
	})
	r.timer = timer
}

func (r *record) discard() {
	r.stopTimer()
	if r.writer != nil {
		r.writer.discard()
		r.writer = nil
	}
}

func (r *record) stopTimer() {
	if r.timer != nil {
		r.timer.Stop()
		r.timer = nil
	}
}
