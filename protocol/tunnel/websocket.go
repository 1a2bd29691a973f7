package tunnel

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"time"

	"github.com/coder/websocket"

	"github.com/device-relay/device-relay/protocol"
)

const (
	connectTimeout = 10 * time.Second
	// tinyBuffer is for a websocket that has other buffers under it.
	tinyBuffer = 64
)

// NewClient returns the HTTP client with which to reach a relay. It honours
// HTTPS_PROXY, and follows no redirect because its requests carry credentials.
func NewClient(tlsConfig *tls.Config) *http.Client {
	// Heartbeats make TCP's keepalive needless.
	dialer := &net.Dialer{Timeout: connectTimeout, KeepAlive: -1}
	return &http.Client{
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment,
			DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
				conn, err := dialer.DialContext(ctx, network, address)
				if err != nil {
					return nil, err
				}
				return &socket{Conn: conn}, nil
			},
			TLSClientConfig:     tlsConfig,
			TLSHandshakeTimeout: connectTimeout,
			IdleConnTimeout:     30 * time.Second,
		},
	}
}

// DialConfig describes the tunnel to dial.
type DialConfig struct {
	// URL is http or https, and includes the route.
	URL    string
	Header http.Header
	// Client is usually from [NewClient].
	Client *http.Client
	Lane   Lane
	// Beside is the calls tunnel that a bulk tunnel belongs to.
	Beside *Session
	// Peer marks a tunnel from one replica to another.
	Peer bool
}

// Dial opens a tunnel. ctx limits only the dialling. A refusal is a [*protocol.Error].
func Dial(ctx context.Context, config DialConfig) (*Session, error) {
	client := *config.Client
	upgrade := &upgrader{
		next:   cmp.Or(client.Transport, http.DefaultTransport),
		socket: &socket{pulse: newPulse(config.Beside)},
	}
	client.Transport = upgrade
	//nolint:bodyclose // websocket.Dial owns the body
	conn, response, err := websocket.Dial(ctx, config.URL, &websocket.DialOptions{HTTPClient: &client, HTTPHeader: config.Header})
	if err != nil {
		if response != nil && response.StatusCode != http.StatusSwitchingProtocols {
			return nil, protocol.ReadError(response)
		}
		return nil, err
	}
	shape := config.Lane.shape(MaxStreams, MaxStreams)
	if config.Peer {
		shape = config.Lane.shape(MaxPeerStreams, 0)
	}
	return start(conn, upgrade.socket, config.Lane, shape, true), nil
}

// upgrader puts a socket between the websocket and the connection that it dials.
type upgrader struct {
	next   http.RoundTripper
	socket *socket
}

func (u *upgrader) RoundTrip(r *http.Request) (*http.Response, error) {
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { u.socket.Conn = info.Conn }}
	response, err := u.next.RoundTrip(r.WithContext(httptrace.WithClientTrace(r.Context(), trace)))
	if err == nil && response.StatusCode == http.StatusSwitchingProtocols {
		u.socket.source, response.Body = response.Body, u.socket
	}
	return response, err
}

// AcceptConfig describes the tunnel to accept.
type AcceptConfig struct {
	Lane Lane
	// Beside is the calls tunnel that a bulk tunnel belongs to.
	Beside *Session
	// Inbound is how many streams the dialler may have open. One more ends the session.
	Inbound int
}

// Accept turns an authenticated request into a tunnel, which outlives the
// handler. On failure it has answered the request.
func Accept(w http.ResponseWriter, r *http.Request, config AcceptConfig) (*Session, error) {
	if r.Header.Get("Upgrade") == "" {
		err := &protocol.Error{
			Status: http.StatusUpgradeRequired, Code: protocol.CodeInvalidArgs, Reason: "NOT_A_WEBSOCKET",
			Message: "The request for a tunnel arrived without its Upgrade header",
			Hint:    "Set the proxy in front of the relay to pass websockets on.",
		}
		protocol.WriteError(w, err)
		return nil, err
	}
	upgrade := hijacker{ResponseWriter: w, socket: &socket{pulse: newPulse(config.Beside)}}
	conn, err := websocket.Accept(upgrade, r, nil)
	if err != nil {
		return nil, err
	}
	return start(conn, upgrade.socket, config.Lane, config.Lane.shape(MaxStreams, config.Inbound), false), nil
}

// hijacker puts a socket between the websocket and the connection that it accepts.
type hijacker struct {
	http.ResponseWriter
	socket *socket
}

func (h hijacker) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(h.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	h.socket.Conn, h.socket.source = conn, conn
	reader := buffered.Reader
	if _, secure := conn.(*tls.Conn); secure && reader.Buffered() == 0 {
		reader = bufio.NewReaderSize(h.socket, tinyBuffer)
	}
	return h.socket, bufio.NewReadWriter(reader, bufio.NewWriterSize(h.socket, tinyBuffer)), nil
}

func start(conn *websocket.Conn, upper *socket, lane Lane, shape shape, dialer bool) *Session {
	// Messages are read as a stream of frames, and the link limits those.
	conn.SetReadLimit(-1)
	s := newSession(&webCarrier{socket: upper, lower: upper.lower(lane), conn: conn}, shape, dialer, upper.pulse)
	watch(s)
	return s
}

// webCarrier sends each batch as a binary message. Unlike websocket.NetConn it
// arms no timer or context for each read and write.
type webCarrier struct {
	*socket
	lower   *socket
	conn    *websocket.Conn
	message io.Reader
}

func (c *webCarrier) Read(p []byte) (int, error) {
	for {
		if c.message == nil {
			_, message, err := c.conn.Reader(context.Background())
			if err != nil {
				return 0, err
			}
			c.message = message
		}
		n, err := c.message.Read(p)
		switch {
		case err == nil && n > 0:
			return n, nil
		case errors.Is(err, io.EOF):
			c.message = nil
		case err != nil:
			// The bytes of a failed read have not been unmasked.
			return 0, err
		}
	}
}

func (c *webCarrier) send(batch []byte) error {
	write := func() error { return c.conn.Write(context.Background(), websocket.MessageBinary, batch) }
	return c.lower.gather(func() error { return c.gather(write) })
}

func (c *webCarrier) hangUp() { _ = c.conn.Close(websocket.StatusNormalClosure, "") }

func (c *webCarrier) abort() {
	_ = c.Close()
	_ = c.conn.CloseNow()
}

// describe words a failure of the connection for an admin. The result never
// matches io.EOF, which readers would take for a stream's proper end.
func describe(err error) error {
	if websocket.CloseStatus(err) != -1 || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return ErrPeerClosed
	}
	if network, ok := errors.AsType[*net.OpError](err); ok {
		err = network.Err
	}
	return fmt.Errorf("%w: %s", ErrBroken, err.Error())
}
