package daemon

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	// keepAliveTimeout is when Node closes an idle connection, at the earliest.
	keepAliveTimeout = 5 * time.Second
	// reuseWithin keeps well clear of that.
	reuseWithin = time.Second
	maxIdle     = 64
	// maxJoined is the largest body that is copied to share a write with its head.
	maxJoined = 16 << 10
)

// rpcClient posts commands. It stands in for http.Transport, which costs as much
// CPU as the rest of a call and decides for itself when to send a request again.
type rpcClient struct {
	address string
	// head is the request up to the value of Content-Length.
	head string
	// direct is set if the other end of the sockets is Node itself.
	direct bool

	// mu guards idle, whose newest connection is last, and closed.
	mu     sync.Mutex
	idle   []*rpcConn
	closed bool
}

type rpcConn struct {
	net.Conn
	reader *bufio.Reader
	buffer []byte
	// interrupt closes the connection, which is how a daemon hears of a cancellation.
	interrupt func()
	// idleSince is zero on a new connection. It has no monotonic reading, since
	// that clock may stop while a Mac sleeps.
	idleSince time.Time
}

func (c *rpcClient) init(address, token string, direct bool) {
	c.address, c.direct = address, direct
	c.head = "POST /rpc HTTP/1.1\r\nHost: " + address + "\r\nContent-Type: application/json\r\n" +
		"X-Agent-Device-Token: " + token + "\r\nX-Agent-Device-Network-Access: public-only\r\nContent-Length: "
}

// Reply is a daemon's answer to a command. It must be closed.
type Reply struct {
	Status int
	// Stream is set if the body is NDJSON.
	Stream bool

	body     io.Reader
	client   *rpcClient
	conn     *rpcConn
	unwatch  func() bool
	reusable bool
	finished bool
}

// Post runs a JSON-RPC request as a remote caller's. It runs at most once, and
// is cancelled with ctx.
func (d *Daemon) Post(ctx context.Context, body []byte) (*Reply, error) {
	conn := d.rpc.takeIdle()
	for {
		if err := ctx.Err(); err != nil {
			d.rpc.putIdle(conn)
			return nil, err
		}
		if conn == nil {
			var err error
			if conn, err = d.rpc.dial(ctx); err != nil {
				return nil, err
			}
		}
		unwatch := context.AfterFunc(ctx, conn.interrupt)
		err := conn.send(d.rpc.head, body)
		unread := err != nil && d.rpc.closedUnread(conn, err)
		var response *http.Response
		if err == nil {
			response, err = http.ReadResponse(conn.reader, nil) //nolint:bodyclose // closing would drain it; Reply closes the connection
		}
		if err == nil {
			return &Reply{
				Status: response.StatusCode, Stream: strings.HasPrefix(response.Header.Get("Content-Type"), "application/x-ndjson"),
				body: response.Body, client: &d.rpc, conn: conn, unwatch: unwatch, reusable: !response.Close,
			}, nil
		}
		unwatch()
		conn.interrupt()
		if !unread {
			return nil, err
		}
		conn = nil
	}
}

// closedUnread recognises the one failure that proves that a command did not run.
// A daemon that stalls past its keep-alive timeout runs that timer before it
// reads the socket. The kernel resets a socket that is closed with unread bytes,
// while one whose request was read ends with EOF. Behind a wrapper's port
// forwarding a reset proves nothing.
func (c *rpcClient) closedUnread(conn *rpcConn, err error) bool {
	reset := errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
	return reset && c.direct && !conn.idleSince.IsZero() && time.Since(conn.idleSince) >= keepAliveTimeout
}

// send writes a request and waits for the first byte of its answer.
func (c *rpcConn) send(head string, body []byte) error {
	c.buffer = append(strconv.AppendInt(append(c.buffer[:0], head...), int64(len(body)), 10), "\r\n\r\n"...)
	if len(body) <= maxJoined {
		c.buffer, body = append(c.buffer, body...), nil
	}
	_, err := c.Write(c.buffer)
	if err == nil && len(body) > 0 {
		_, err = c.Write(body)
	}
	if err == nil {
		_, err = c.reader.Peek(1)
	}
	return err
}

func (r *Reply) Read(p []byte) (int, error) {
	n, err := r.body.Read(p)
	r.finished = err == io.EOF
	return n, err
}

// Close cancels the command if its answer was not read to the end.
func (r *Reply) Close() {
	if r.unwatch() && r.finished && r.reusable {
		r.conn.idleSince = time.Now().Round(0)
		r.client.putIdle(r.conn)
	} else {
		r.conn.interrupt()
	}
}

func (c *rpcClient) dial(ctx context.Context) (*rpcConn, error) {
	// TCP keep-alives would cost four system calls, and loopback loses no peer.
	conn, err := (&net.Dialer{KeepAlive: -1}).DialContext(ctx, "tcp", c.address)
	if err != nil {
		return nil, err
	}
	return &rpcConn{Conn: conn, reader: bufio.NewReader(conn), interrupt: func() { _ = conn.Close() }}, nil
}

// takeIdle returns nil if no connection is fresh enough.
func (c *rpcClient) takeIdle() *rpcConn {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.idle) > 0 {
		conn := c.idle[len(c.idle)-1]
		c.idle = c.idle[:len(c.idle)-1]
		if age := time.Since(conn.idleSince); age >= 0 && age < reuseWithin {
			return conn
		}
		conn.interrupt()
	}
	return nil
}

func (c *rpcClient) putIdle(conn *rpcConn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case conn == nil:
	case c.closed || len(c.idle) == maxIdle:
		conn.interrupt()
	default:
		c.idle = append(c.idle, conn)
	}
}

func (c *rpcClient) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range c.idle {
		conn.interrupt()
	}
	c.idle, c.closed = nil, true
}
