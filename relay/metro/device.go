package metro

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
	"github.com/klauspost/compress/gzhttp"
	"github.com/klauspost/compress/gzip"
)

// Limits on what passes between a device and Metro.
const (
	maxResponse = 256 << 20
	// maxFromDevice bounds a request's body and a websocket message, which are held whole.
	maxFromDevice    = 4 << 20
	maxRequestBodies = 4
	maxWebsockets    = 16
	// stallLimit ends an exchange whose device has stopped, since others wait behind it.
	stallLimit = 30 * time.Second
	// buildLimit is how long Metro may take to answer. A cold build takes minutes.
	buildLimit = 10 * time.Minute
)

// serveDevice answers the connections that the host passes on, until the
// companion is gone or the listener fails, and returns why.
func (c *companion) serveDevice(listener net.Listener) error {
	// The host's link is the slow one, and a bundle shrinks to a fifth.
	compressed, err := gzhttp.NewWrapper(gzhttp.CompressionLevel(gzip.BestSpeed), gzhttp.EnableZstd(false))
	if err != nil {
		return err
	}
	forward := compressed(http.HandlerFunc(c.forwardRequest))
	var connections atomic.Int64
	server := &http.Server{
		ReadHeaderTimeout: stallLimit, IdleTimeout: 2 * stallLimit, MaxHeaderBytes: headSize,
		BaseContext: func(net.Listener) context.Context { return c.ctx },
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state { // only a connection's start and end count
			case http.StateNew:
				connections.Add(1)
			case http.StateClosed, http.StateHijacked:
				connections.Add(-1)
			}
		},
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch {
			case !staysOnMetro(r.URL.RequestURI()):
				http.Error(w, "The path must start with exactly one slash.", http.StatusBadRequest)
			case c.silentFor(doubtAfter):
				badGateway(w, "The sandbox has stopped answering. It may be overloaded, paused or gone. Reload in a moment.")
			case strings.EqualFold(r.Header.Get("Upgrade"), "websocket"):
				c.forwardWebsocket(w, r)
			default:
				forward(w, r)
			}
		}),
	}
	var serving sync.WaitGroup
	serving.Go(func() { c.lose(server.Serve(listener)) })
	err = c.run()
	// Requests that were waiting for Metro get a moment to say that it is gone.
	server.SetKeepAlivesEnabled(false)
	for end := time.Now().Add(time.Second); connections.Load() > 0 && time.Now().Before(end); {
		time.Sleep(20 * time.Millisecond)
	}
	_ = server.Close() // closes the listener, which cannot fail
	serving.Wait()
	return err
}

// staysOnMetro reports whether the companion, which resolves a path as a browser
// does, takes it to Metro. "//name" would lead it to any server that the sandbox reaches.
func staysOnMetro(path string) bool {
	return strings.HasPrefix(path, "/") && !strings.HasPrefix(path, "//") && !strings.HasPrefix(path, `/\`)
}

func (c *companion) forwardRequest(w http.ResponseWriter, r *http.Request) {
	e, end := c.begin()
	defer end()
	if !c.sendRequest(w, r, e) {
		return
	}
	answer := c.awaitAnswer(w, r, e)
	if answer == nil {
		return
	}
	if answer.Type != typeResponse || answer.Status < 200 || answer.Status > 599 {
		badGateway(w, "Metro did not answer in the sandbox: "+answer.Message+". Check that it is still running there.")
		return
	}
	for name, value := range answer.Headers {
		if !ofOneHop(name) {
			w.Header().Set(name, value)
		}
	}
	w.WriteHeader(answer.Status)
	if err := copyBody(w, cmp.Or(answer.stream, io.Reader(bytes.NewReader(answer.Body)))); err != nil && r.Method != http.MethodHead {
		// Only a broken connection can tell the device that the bundle is not whole.
		panic(http.ErrAbortHandler)
	}
}

// sendRequest reports whether it has. If not, the device has its answer.
func (c *companion) sendRequest(w http.ResponseWriter, r *http.Request, e *exchange) bool {
	request := message{Type: typeRequest, RequestID: e.id, Method: r.Method, Path: r.URL.RequestURI(), Headers: map[string]string{}}
	for name, values := range r.Header {
		if !ofOneHop(name) {
			request.Headers[strings.ToLower(name)] = strings.Join(values, ", ")
		}
	}
	// The companion cannot set Host, from which Metro makes the address of a source map.
	request.Headers["x-forwarded-host"] = r.Host
	request.Headers["accept-encoding"] = "identity"
	if r.ContentLength != 0 {
		c.requestBodies <- struct{}{}
		defer func() { <-c.requestBodies }()
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(stallLimit)) // on a dead stream the read fails too
		var err error
		if request.Body, err = io.ReadAll(http.MaxBytesReader(w, r.Body, maxFromDevice)); err != nil {
			http.Error(w, "The request's body broke off, or is larger than the limit of 4 MiB.", http.StatusRequestEntityTooLarge)
			return false
		}
	}
	c.send(request)
	return true
}

// awaitAnswer returns the first message of an exchange, or tells the device why there is none.
func (c *companion) awaitAnswer(w http.ResponseWriter, r *http.Request, e *exchange) *message {
	select {
	case answer := <-e.inbox:
		return answer
	case <-r.Context().Done():
		badGateway(w, "The connection to Metro in the sandbox was lost. Reload in a moment.")
	case <-time.After(buildLimit):
		badGateway(w, "Metro did not answer within 10 minutes. Look at its log in the sandbox.")
	}
	return nil
}

func copyBody(w http.ResponseWriter, body io.Reader) error {
	controller := http.NewResponseController(w)
	buffered := bufio.NewWriterSize(writerFunc(func(p []byte) (int, error) {
		_ = controller.SetWriteDeadline(time.Now().Add(stallLimit)) // on a dead stream the write fails too
		return w.Write(p)
	}), headSize)
	if _, err := buffered.ReadFrom(http.MaxBytesReader(nil, io.NopCloser(body), maxResponse)); err != nil {
		return err
	}
	return buffered.Flush()
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// ofOneHop reports whether a header describes one connection. The companion
// decodes and frames bodies anew, so their encoding and length are among these.
func ofOneHop(name string) bool {
	switch strings.ToLower(name) {
	case "connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade",
		"expect", "content-length", "content-encoding":
		return true
	}
	return false
}

func (c *companion) forwardWebsocket(w http.ResponseWriter, r *http.Request) {
	select {
	case c.websockets <- struct{}{}:
		defer func() { <-c.websockets }()
	default:
		http.Error(w, "The device has reached the limit of 16 websockets to Metro.", http.StatusServiceUnavailable)
		return
	}
	e, end := c.begin()
	farewell := message{Type: typeClose, StreamID: e.id, Code: int(websocket.StatusNormalClosure)}
	defer func() {
		end()
		c.send(farewell)
	}()
	c.send(message{Type: typeOpen, StreamID: e.id, Path: r.URL.RequestURI()})
	answer := c.awaitAnswer(w, r, e)
	if answer == nil {
		return
	}
	if !answer.Success {
		badGateway(w, "Metro refused the websocket in the sandbox: "+answer.Error)
		return
	}
	// An app's Origin is the address that it dialled. Any other is a web page on the host.
	device, err := websocket.Accept(w, r, nil)
	if err != nil {
		return
	}
	device.SetReadLimit(maxFromDevice)
	closed := make(chan error, 1)
	go func() { closed <- c.readDevice(device, e) }()
	code, reason := c.writeDevice(device, e, closed)
	// The closing handshake can take seconds, and must not keep other messages waiting.
	go device.Close(code, reason) // either way the socket is closed
	farewell.Code = int(code)
}

func (c *companion) readDevice(device *websocket.Conn, e *exchange) error {
	for {
		kind, data, err := device.Read(c.ctx)
		if err != nil {
			return err
		}
		c.send(message{Type: typeFrame, StreamID: e.id, Data: data, Binary: kind == websocket.MessageBinary})
	}
}

// writeDevice passes Metro's frames on until either end closes, and returns with what code.
func (c *companion) writeDevice(device *websocket.Conn, e *exchange, closed <-chan error) (websocket.StatusCode, string) {
	for {
		select {
		case err := <-closed:
			return sendable(websocket.CloseStatus(err)), ""
		case m := <-e.inbox:
			switch m.Type {
			case typeFrame:
				if c.writeFrame(device, m) != nil {
					return websocket.StatusGoingAway, ""
				}
			case typeClose:
				return sendable(websocket.StatusCode(m.Code)), m.Reason
			default:
				return websocket.StatusMessageTooBig, m.Message
			}
		}
	}
}

func (c *companion) writeFrame(device *websocket.Conn, m *message) error {
	kind := websocket.MessageText
	if m.Binary {
		kind = websocket.MessageBinary
	}
	ctx, cancel := context.WithTimeout(c.ctx, stallLimit)
	defer cancel()
	return device.Write(ctx, kind, m.Data)
}

// sendable replaces the close codes that only describe a connection and may not be sent.
func sendable(code websocket.StatusCode) websocket.StatusCode {
	if code == websocket.StatusNormalClosure || code >= 3000 && code <= 4999 {
		return code
	}
	return websocket.StatusGoingAway
}

// badGateway answers in plain text, which React Native shows on its error screen.
func badGateway(w http.ResponseWriter, text string) { http.Error(w, text, http.StatusBadGateway) }
