package call

import (
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
)

// What a host keeps of replies that the relay has not acknowledged. A handler
// that would go past it waits in Write.
const (
	keepPerCall = 4 << 20
	keepInAll   = 64 << 20
	// keepAtLeast is every call's right, so that stalled calls cannot stop the rest.
	keepAtLeast = 2 * ackEvery
)

const (
	// lineDelay lets a streamed reply's last line travel with its end.
	lineDelay = time.Millisecond
	// Parts over compressOver are compressed unless the link is faster than localRTT.
	compressOver = 1 << 10
	localRTT     = 2 * time.Millisecond
)

// Writer takes a call's reply. It is for one goroutine at a time.
type Writer struct {
	server *Server
	ctx    context.Context
	cancel context.CancelFunc

	mu sync.Mutex // guards the following, and the progress of out
	// room is signalled when output shrinks or is discarded.
	room   sync.Cond
	head   part
	output backlog
	// failure is the JSON of the error that follows the output.
	failure             []byte
	finished, discarded bool
	// out is nil while the relay is away.
	out     *outlet
	timer   *time.Timer
	delayed bool
}

// outlet is one attempt's way back to the relay.
type outlet struct {
	session *tunnel.Session
	stream  *tunnel.Stream
	record  *record
	writer  *Writer
	attempt uint32

	sent uint64
	// busy is set while a goroutine sends, and for good once the end has gone.
	busy bool
	// answered and headed say that a frame has gone, and one with the status.
	answered, headed bool
}

func newWriter(s *Server, out *outlet) *Writer {
	w := &Writer{server: s, out: out}
	w.room.L = &w.mu
	// The server cancels each call itself, which spares a shared parent's lock.
	w.ctx, w.cancel = context.WithCancel(context.Background())
	return w
}

// Start sets the reply's HTTP status, which is otherwise 200. Each Write of a
// stream is sent within a millisecond; any other reply is sent in large parts.
func (w *Writer) Start(status int, stream bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.start(status, stream)
}

func (w *Writer) start(status int, stream bool) {
	if w.head.status != 0 {
		return
	}
	if status < 200 || status > 599 {
		status = http.StatusBadGateway
	}
	w.head.status = uint16(status) // checked above
	if stream {
		w.head.flags = flagStream
		w.flushSoon()
	}
}

// Write adds to the reply. A dropped tunnel does not fail it; a cancelled call does.
func (w *Writer) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.start(http.StatusOK, false)
	for written := 0; written < len(p); {
		if w.discarded || w.finished {
			return written, context.Canceled
		}
		n := min(len(p)-written, w.allowance())
		if n <= 0 {
			if !w.send(1) && !w.discarded {
				w.room.Wait()
			}
			continue
		}
		n = w.output.add(p[written : written+n])
		w.server.kept.Add(int64(n))
		written += n
		w.send(maxPart + 1)
		if w.head.flags&flagStream != 0 {
			w.flushSoon()
		}
	}
	return len(p), nil
}

func (w *Writer) allowance() int {
	if w.server.kept.Load() >= keepInAll {
		return keepAtLeast - w.output.size()
	}
	return keepPerCall - w.output.size()
}

func (w *Writer) flushSoon() {
	switch {
	case w.delayed:
	case w.timer == nil:
		w.timer = time.AfterFunc(lineDelay, w.flush)
	default:
		w.timer.Reset(lineDelay)
	}
	w.delayed = true
}

// flush sends all there is.
func (w *Writer) flush() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.delayed = false
	w.send(0)
}

// confirm tells a relay that had to try again that its call has arrived.
func (w *Writer) confirm() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.out != nil && w.out.attempt > 1 {
		w.send(0)
	}
}

func (w *Writer) finish(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil {
		w.failure = encodeFailure(protocol.AsError(err))
	} else {
		w.start(http.StatusOK, false)
	}
	w.finished = true
	if w.timer != nil {
		w.timer.Stop()
	}
	w.cancel()
	w.send(0)
}

// send writes frames for as long as at least atLeast bytes are unsent, and reports
// whether it wrote any. The caller holds mu, which is let go around each write.
// Whoever finds another at it leaves, so that one must send all that has come since.
func (w *Writer) send(atLeast int) (wrote bool) {
	out := w.out
	if out == nil || out.busy {
		return false
	}
	out.busy = true
	for w.out == out {
		unsent := int(w.output.end - out.sent)
		news := unsent > 0 || w.finished || !out.answered || !out.headed && w.head.status != 0
		if unsent < atLeast || !news {
			break
		}
		head, payload := w.head, w.output.from(out.sent)
		out.sent += uint64(len(payload))
		switch {
		case w.failure != nil && unsent == 0:
			head.flags, payload = flagFailed|flagEnd, w.failure
		case w.finished && w.failure == nil && len(payload) == unsent:
			head.flags |= flagEnd
		}
		out.answered, out.headed, wrote = true, head.status != 0, true
		frame := out.frame(head, payload)
		w.mu.Unlock()
		err := out.write(frame)
		w.mu.Lock()
		if err != nil || head.flags&flagEnd != 0 {
			return true
		}
		if head.flags&flagStream != 0 {
			atLeast = 0
		}
	}
	out.busy = false
	return wrote
}

// redirect sends the reply to out from now on, if the host has it from out's offset.
func (w *Writer) redirect(out *outlet) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if out.sent < w.output.base || out.sent > w.output.end {
		return false
	}
	if w.out != nil {
		_ = w.out.stream.Close()
	}
	w.out, out.writer = out, w
	w.drop(out.sent)
	return true
}

func (w *Writer) disconnect() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.out = nil
}

// drop forgets the output before offset.
func (w *Writer) drop(offset uint64) {
	w.server.kept.Add(-int64(offset - w.output.base))
	w.output.drop(offset)
	w.room.Signal()
}

func (w *Writer) discard() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.cancel()
	// A handler that is stuck in the middle of a frame must wake too.
	if w.out != nil && !w.finished {
		_ = w.out.stream.Close()
	}
	w.drop(w.output.end)
	w.output.free(len(w.output.pages))
	w.out, w.discarded = nil, true
}

func (out *outlet) acknowledge(offset uint64) {
	if out == nil {
		return
	}
	w := out.writer
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.out == out && offset > w.output.base && offset <= out.sent {
		w.drop(offset)
	}
}

// frame returns a pooled buffer, which write gives back.
func (out *outlet) frame(head part, payload []byte) *[]byte {
	frame, rtt := takeBuffer(), out.session.RTT()
	*frame = head.append(*frame, payload, len(payload) > compressOver && (rtt == 0 || rtt > localRTT))
	return frame
}

func (out *outlet) write(frame *[]byte) error {
	defer returnBuffer(frame)
	_, err := out.stream.Write(*frame)
	return err
}

// refuse answers an attempt that gets no reply. It also confirms a cancel.
func (out *outlet) refuse() {
	_ = out.write(out.frame(part{flags: flagFailed | flagEnd}, encodeFailure(outcomeUnknown("its host no longer has the reply"))))
}

func encodeFailure(e *protocol.Error) []byte {
	payload, err := json.Marshal(e, jsontext.AllowInvalidUTF8(true))
	if err != nil || len(payload) > maxPart {
		return encodeFailure(outcomeUnknown("its host could not pass the error on"))
	}
	return payload
}
