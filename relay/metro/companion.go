package metro

import (
	"bufio"
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
)

const (
	pingEvery = 5 * time.Second
	// A companion answers no ping while it encodes a large bundle, and shares its
	// cores with Metro. After doubtAfter of silence new requests are refused; only
	// after silenceLimit are those under way given up.
	doubtAfter   = 15 * time.Second
	silenceLimit = 90 * time.Second
	// headSize of a message is read before it is decided whether to stream the rest.
	headSize = 64 << 10
	// maxMessage bounds a message that is read whole: a hot update of 16 MiB, in base64.
	maxMessage = 22 << 20
)

// The types of [message].
const (
	typePing         = "ping"
	typeRequest      = "http-request"
	typeResponse     = "http-response"
	typeError        = "http-error"
	typeOpen         = "ws-open"
	typeOpenResult   = "ws-open-result"
	typeFrame        = "ws-frame"
	typeClose        = "ws-close"
	bodyMemberPrefix = `,"bodyBase64":"`
)

// message is everything that passes between the relay and a companion.
type message struct {
	Type      string `json:"type"`
	Timestamp int64  `json:"timestamp,omitzero"`

	RequestID string            `json:"requestId,omitzero"`
	Method    string            `json:"method,omitzero"`
	Path      string            `json:"path,omitzero"`
	Status    int               `json:"status,omitzero"`
	Headers   map[string]string `json:"headers,omitzero"`
	Body      []byte            `json:"bodyBase64,omitempty"`
	Message   string            `json:"message,omitzero"`

	StreamID string `json:"streamId,omitzero"`
	Success  bool   `json:"success,omitzero"`
	Error    string `json:"error,omitzero"`
	Data     []byte `json:"dataBase64,omitzero"`
	Binary   bool   `json:"binary,omitzero"`
	Code     int    `json:"code,omitzero"`
	Reason   string `json:"reason,omitzero"`

	// stream stands in for the Body of a large response. It reads from the websocket,
	// so no further message arrives until its exchange has ended.
	stream io.Reader
}

// exchange is one request or websocket of the device.
type exchange struct {
	id    string
	inbox chan *message
	done  chan struct{}
}

// companion is the websocket to the process that the CLI runs beside Metro.
type companion struct {
	socket *websocket.Conn
	// ctx ends, with the reason, when the companion is lost.
	ctx  context.Context
	lose context.CancelCauseFunc
	// Each of these has an element for every such exchange under way.
	requestBodies, websockets chan struct{}

	// awaitedSince is when the wait for the companion's next bytes began, or nil. The
	// time that a device takes to read is no silence.
	awaitedSince atomic.Pointer[time.Time]

	mu        sync.Mutex
	exchanges map[string]*exchange
	lastID    int
}

func newCompanion(ctx context.Context, socket *websocket.Conn) *companion {
	c := &companion{
		socket: socket, exchanges: map[string]*exchange{},
		requestBodies: make(chan struct{}, maxRequestBodies), websockets: make(chan struct{}, maxWebsockets),
	}
	c.ctx, c.lose = context.WithCancelCause(ctx)
	socket.SetReadLimit(-1) // readMessage bounds what it keeps
	return c
}

// run passes the companion's messages to their exchanges, and returns why it is gone.
func (c *companion) run() error {
	var pinging sync.WaitGroup
	defer pinging.Wait()
	pinging.Go(c.ping)
	buffered := bufio.NewReaderSize(nil, headSize)
	for c.ctx.Err() == nil {
		c.awaitedSince.Store(new(time.Now()))
		_, next, err := c.socket.Reader(c.ctx)
		if err == nil {
			buffered.Reset(watchedReader{next, c})
			err = c.dispatch(buffered)
		}
		if err != nil {
			c.lose(err)
		}
	}
	return context.Cause(c.ctx)
}

func (c *companion) dispatch(text *bufio.Reader) error {
	m, err := readMessage(text)
	if err != nil {
		return err
	}
	c.mu.Lock()
	waiting := c.exchanges[m.RequestID+m.StreamID]
	c.mu.Unlock()
	if waiting != nil {
		select {
		case waiting.inbox <- m:
			if m.stream != nil {
				<-waiting.done
			}
		case <-waiting.done:
		}
	}
	_, err = text.WriteTo(io.Discard)
	return err
}

func (c *companion) ping() {
	ticks := time.NewTicker(pingEvery)
	defer ticks.Stop()
	for {
		select {
		case now := <-ticks.C:
			if c.silentFor(silenceLimit) {
				c.lose(errors.New("the companion went silent"))
			}
			c.send(message{Type: typePing, Timestamp: now.UnixMilli()})
		case <-c.ctx.Done():
			return
		}
	}
}

// send reports a failure by losing the companion, which ends every exchange.
func (c *companion) send(m message) {
	text, err := json.Marshal(m, jsontext.AllowInvalidUTF8(true))
	if err == nil {
		ctx, cancel := context.WithTimeout(c.ctx, silenceLimit)
		defer cancel()
		err = c.socket.Write(ctx, websocket.MessageText, text)
	}
	if err != nil {
		c.lose(err)
	}
}

func (c *companion) begin() (e *exchange, end func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastID++
	e = &exchange{id: strconv.Itoa(c.lastID), inbox: make(chan *message), done: make(chan struct{})}
	c.exchanges[e.id] = e
	return e, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.exchanges, e.id)
		close(e.done)
	}
}

func (c *companion) silentFor(d time.Duration) bool {
	since := c.awaitedSince.Load()
	return since != nil && time.Since(*since) > d
}

// watchedReader keeps the companion's awaitedSince.
type watchedReader struct {
	io.Reader
	companion *companion
}

func (r watchedReader) Read(p []byte) (int, error) {
	r.companion.awaitedSince.Store(new(time.Now()))
	defer r.companion.awaitedSince.Store(nil)
	return r.Reader.Read(p)
}

// readMessage reads one message. A companion puts a whole bundle into one, with
// the body last, so a large response is handed on as a stream: it takes constant
// memory, and is on its way to the device while it still arrives.
func readMessage(text *bufio.Reader) (*message, error) {
	head, err := text.Peek(headSize)
	if errors.Is(err, io.EOF) {
		return decodeMessage(head)
	} else if err != nil {
		return nil, err
	}
	if before, _, found := bytes.Cut(head, []byte(bodyMemberPrefix)); found {
		if m, err := decodeMessage(append(bytes.Clone(before), '}')); err == nil && m.Type == typeResponse && m.RequestID != "" && m.Status != 0 {
			_, _ = text.Discard(len(before) + len(bodyMemberPrefix)) // it has been peeked
			m.stream = &base64Stream{text: text}
			return m, nil
		}
	}
	ids := gjson.GetManyBytes(head, "requestId", "streamId")
	whole, err := io.ReadAll(io.LimitReader(text, maxMessage+1))
	if err != nil {
		return nil, err
	}
	if len(whole) <= maxMessage {
		return decodeMessage(whole)
	}
	return &message{Type: typeError, RequestID: ids[0].Str, StreamID: ids[1].Str, Message: "Metro's message is larger than the limit of 16 MiB"}, nil
}

func decodeMessage(text []byte) (*message, error) {
	var m message
	if err := json.Unmarshal(text, &m, jsontext.AllowInvalidUTF8(true)); err != nil {
		return nil, fmt.Errorf("the companion sent a message that cannot be read: %w", err)
	}
	return &m, nil
}

// base64Stream decodes the rest of a JSON string, a full buffer at a time.
// base64.NewDecoder reads 1 KB at a time, and looks at each byte twice.
type base64Stream struct {
	text           *bufio.Reader
	buffer, unread []byte
	err            error
}

func (s *base64Stream) Read(p []byte) (int, error) {
	if len(s.unread) == 0 && s.err == nil {
		s.err = s.decode()
	}
	if len(s.unread) == 0 {
		return 0, s.err
	}
	n := copy(p, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

// decode fills unread, and returns io.EOF if that is the last of the string.
func (s *base64Stream) decode() error {
	text, err := s.text.Peek(headSize) // a multiple of base64's four letters
	text, _, ended := bytes.Cut(text, []byte{'"'})
	switch {
	case ended:
	case errors.Is(err, io.EOF):
		return io.ErrUnexpectedEOF
	case err != nil:
		return err
	}
	if s.buffer, err = base64.StdEncoding.AppendDecode(s.buffer[:0], text); err != nil {
		return err
	}
	s.unread = s.buffer
	_, _ = s.text.Discard(len(text)) // it has been peeked
	if ended {
		return io.EOF
	}
	return nil
}
