package main

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http/httputil"
	"strconv"
	"time"

	"github.com/device-relay/device-relay/test/harness"
)

// The load and the stub speak just enough HTTP/1.1, since net/http at both ends
// would take more of the shared CPUs than the tunnel between them.

// head is what matters of a message's start.
type head struct {
	line           string
	length         int64
	chunked, close bool
}

func readHead(r *bufio.Reader) (h head, err error) {
	if h.line, err = r.ReadString('\n'); err != nil {
		return h, err
	}
	for {
		line, err := r.ReadSlice('\n')
		if err != nil || len(line) <= len("\r\n") {
			return h, err
		}
		name, value, _ := bytes.Cut(bytes.TrimSpace(line), []byte(": "))
		switch {
		case bytes.EqualFold(name, []byte("Content-Length")):
			h.length, _ = strconv.ParseInt(string(value), 10, 64)
		case bytes.EqualFold(name, []byte("Transfer-Encoding")):
			h.chunked = true
		case bytes.EqualFold(name, []byte("Connection")):
			h.close = bytes.EqualFold(value, []byte("close"))
		}
	}
}

// copyBody fails unless the whole body arrives.
func (h head) copyBody(w io.Writer, r *bufio.Reader) (int64, error) {
	if !h.chunked {
		return io.CopyN(w, r, h.length)
	}
	n, err := io.Copy(w, httputil.NewChunkedReader(r))
	if err == nil {
		_, err = r.ReadSlice('\n')
	}
	return n, err
}

// drain is io.Discard with large reads.
type drain struct{ io.Writer }

func (d drain) ReadFrom(r io.Reader) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{d.Writer}, r, make([]byte, 256<<10))
}

// exchange is a request, and something that its reply must hold.
type exchange struct{ request, want []byte }

func requestHead(line, token string, length int64, headers string) []byte {
	return fmt.Appendf(nil, "%s HTTP/1.1\r\nHost: bench.test\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n%s\r\n", line, token, length, headers)
}

// client is one connection, dialled when it is needed.
type client struct {
	addr string
	// secure is nil for plain HTTP.
	secure *tls.Config
	// patience defaults to the harness's.
	patience time.Duration
	conn     net.Conn
	reader   bufio.Reader
	body     bytes.Buffer
}

func (c *client) close() {
	if c.conn != nil {
		_ = c.conn.Close()
		c.conn = nil
	}
}

func (c *client) send(request []byte) (err error) {
	if c.patience == 0 {
		c.patience = harness.Patience
	}
	if c.conn == nil {
		if c.conn, err = (&net.Dialer{KeepAlive: -1}).Dial("tcp", c.addr); err != nil {
			return err
		}
		if c.secure != nil {
			c.conn = tls.Client(c.conn, c.secure)
		}
		c.reader.Reset(c.conn)
	}
	_ = c.conn.SetDeadline(time.Now().Add(c.patience))
	_, err = c.conn.Write(request)
	return err
}

// receive copies the body of a successful reply to w.
func (c *client) receive(w io.Writer) (int64, error) {
	h, err := readHead(&c.reader)
	if err != nil {
		return 0, err
	}
	if h.close {
		defer c.close()
	}
	if len(h.line) < 12 || h.line[9:12] != "200" {
		var refusal bytes.Buffer
		_, _ = h.copyBody(&refusal, &c.reader)
		return 0, fmt.Errorf("%q: %.300s", h.line, &refusal)
	}
	return h.copyBody(w, &c.reader)
}

// expect reads a reply into c.body, and fails unless that holds want.
func (c *client) expect(want []byte) error {
	c.body.Reset()
	if _, err := c.receive(&c.body); err != nil {
		return err
	}
	// Only the start is searched for, so that a large reply costs one comparison.
	if at := bytes.Index(c.body.Bytes(), want[:min(len(want), 32)]); at < 0 || !bytes.HasPrefix(c.body.Bytes()[at:], want) {
		return fmt.Errorf("a wrong reply of %d bytes: %.300s", c.body.Len(), &c.body)
	}
	return nil
}

func (c *client) do(e exchange) error {
	err := c.send(e.request)
	if err == nil {
		err = c.expect(e.want)
	}
	if err != nil {
		c.close()
	}
	return err
}

var errCutShort = errors.New("the transfer was cut short")
