package gateway

import (
	"cmp"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/device-relay/device-relay/protocol"
)

const (
	// keepAliveEvery is well within the 60 s after which load balancers hang up.
	keepAliveEvery = 10 * time.Second
	// writeTimeout lets go of a caller who has stopped reading. It applies to each
	// writeChunk, so that a slow one is served.
	writeTimeout = 60 * time.Second
	writeChunk   = 256 << 10
)

// responder writes one response. Nothing is sent until it has to be, so a quick
// answer has its own status and a length. After a keep-alive or a progress line
// the status is 200, and only the envelope tells of a failure.
type responder struct {
	// mu guards all but stream, against the timer.
	mu    sync.Mutex
	w     http.ResponseWriter
	timer *time.Timer
	// stream says that the caller asked for NDJSON.
	stream        bool
	begun, closed bool
	written       int64
	err           error
}

// keepAlive sends whitespace from now on whenever the response has been silent.
func (r *responder) keepAlive(stream bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.timer == nil {
		r.stream = stream
		r.timer = time.AfterFunc(keepAliveEvery, func() { _ = r.sendLines([]byte("\n")) }) // a hang-up cancels the call
	}
}

// sendLines sends progress lines, or an empty one, at once.
func (r *responder) sendLines(lines []byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil
	}
	if !r.begun {
		r.begun = true
		contentType := "application/json"
		if r.stream {
			contentType = "application/x-ndjson"
		}
		r.w.Header().Set("Content-Type", contentType)
		r.w.Header().Set("X-Accel-Buffering", "no") // or nginx would hold the lines back
	}
	r.write(lines)
	if r.err == nil {
		r.err = http.NewResponseController(r.w).Flush()
	}
	r.timer.Reset(keepAliveEvery)
	return r.err
}

// finish sends the envelope.
func (r *responder) finish(status int, envelope []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	if r.begun && r.stream {
		r.write([]byte(responsePrefix), envelope, []byte("}\n"))
		return
	}
	if !r.begun {
		// Clients that ask for a stream take plain JSON too.
		header := r.w.Header()
		header["Content-Type"], header["Content-Length"] = []string{"application/json"}, []string{strconv.Itoa(len(envelope))}
		r.w.WriteHeader(status)
	}
	r.write(envelope)
}

func (r *responder) write(parts ...[]byte) {
	for _, part := range parts {
		for len(part) > 0 && r.err == nil {
			// A writer without deadlines has no slow peer.
			_ = http.NewResponseController(r.w).SetWriteDeadline(time.Now().Add(writeTimeout))
			var n int
			n, r.err = r.w.Write(part[:min(len(part), writeChunk)])
			part, r.written = part[n:], r.written+int64(n)
		}
	}
}

// close must come before the handler returns. It returns the bytes written.
func (r *responder) close() int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	if r.timer != nil {
		r.timer.Stop()
	}
	return r.written
}

type envelope struct {
	Version string         `json:"jsonrpc"`
	ID      jsontext.Value `json:"id"`
	Result  *rpcResult     `json:"result,omitzero"`
	Error   *rpcError      `json:"error,omitzero"`
}

type rpcResult struct {
	OK   bool `json:"ok"`
	Data any  `json:"data"`
}

type rpcError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
	Data    struct {
		Code      protocol.Code `json:"code"`
		Message   string        `json:"message"`
		Hint      string        `json:"hint"`
		Retriable bool          `json:"retriable,omitzero"`
		// DiagnosticID is the request's id, in the field that the CLI prints.
		DiagnosticID string `json:"diagnosticId"`
		Details      struct {
			Reason    string `json:"reason,omitzero"`
			RequestID string `json:"relayRequestId"`
		} `json:"details"`
	} `json:"data"`
}

// answer sends a result that the relay has made itself.
func (x *exchange) answer(data any) error {
	return x.send(http.StatusOK, envelope{Result: &rpcResult{OK: true, Data: data}})
}

func (x *exchange) answerError(failure *protocol.Error) {
	e := &rpcError{Code: rpcCode(failure), Message: failure.Message}
	e.Data.Code, e.Data.Message, e.Data.Retriable = failure.Code, failure.Message, failure.Retriable
	e.Data.Hint = cmp.Or(failure.Hint, "Ask the pool's admin to look for the diagnostic id in the relay's log.")
	e.Data.DiagnosticID, e.Data.Details.RequestID, e.Data.Details.Reason = x.id, x.id, failure.Reason
	x.failed = true
	_ = x.send(failure.HTTPStatus(), envelope{Error: e}) // strings and a scanned id always encode
}

func (x *exchange) send(status int, e envelope) error {
	e.Version, e.ID = "2.0", jsontext.Value(cmp.Or(x.rpcID, "null"))
	text, err := json.Marshal(&e, jsontext.AllowInvalidUTF8(true))
	if err == nil {
		x.out.finish(status, text)
	}
	return err
}

// rpcCode is JSON-RPC's own number for a failure, as a daemon gives it.
func rpcCode(failure *protocol.Error) int {
	switch failure.Reason {
	case reasonBadJSON:
		return -32700
	case reasonBadEnvelope:
		return -32600
	case reasonUnknownMethod:
		return -32601
	case reasonBadParams, reasonHostInput:
		return -32602
	}
	return -32000
}
