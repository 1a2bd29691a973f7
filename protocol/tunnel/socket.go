package tunnel

import (
	"bufio"
	"crypto/tls"
	"io"
	"net"
	"sync"
)

// bulkRead is the most that a bulk tunnel takes from its connection in one system call.
const bulkRead = 256 << 10

// socket is a connection that can hold writes back and send them as one. There
// is one above TLS, because the websocket writes 4 KB at a time, and one below,
// because TLS writes 16 KB at a time.
type socket struct {
	net.Conn
	// source replaces Conn for reading, and pulse hears of each read. Both are
	// optional, and are set before the tunnel starts.
	source io.Reader
	pulse  *pulse

	mu   sync.Mutex // guards held
	held *[]byte
}

func (s *socket) Read(p []byte) (int, error) {
	if s.source == nil {
		return s.Conn.Read(p)
	}
	n, err := s.source.Read(p)
	if s.pulse != nil {
		s.pulse.received(n)
	}
	return n, err
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held == nil {
		return s.Conn.Write(p)
	}
	*s.held = append(*s.held, p...)
	return len(p), nil
}

// gather sends all that write writes in one piece.
func (s *socket) gather(write func() error) error {
	if s == nil {
		return write()
	}
	held := takeBuffer()
	defer returnBuffer(held)
	s.mu.Lock()
	s.held = held
	s.mu.Unlock()
	err := write()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.held = nil
	if err == nil {
		_, err = s.Conn.Write(*held)
	}
	return err
}

// Close skips TLS's farewell, which waits for a frozen peer.
func (s *socket) Close() error { return s.transport().Close() }

// transport is the connection under all TLS, including that to a proxy.
func (s *socket) transport() net.Conn {
	conn := s.Conn
	for {
		secure, ok := conn.(*tls.Conn)
		if !ok {
			return conn
		}
		conn = secure.NetConn()
	}
}

// lower returns the socket under TLS, if there is one, readied for the lane.
func (s *socket) lower(lane Lane) *socket {
	lower, _ := s.transport().(*socket)
	if lower != nil && lane == Bulk {
		lower.source = bufio.NewReaderSize(lower.Conn, bulkRead)
	}
	if lower == s.Conn {
		return nil
	}
	return lower
}

// Listen wraps the listener that goes under a server's TLS, so that a tunnel
// sends and receives many TLS records in one system call.
func Listen(l net.Listener) net.Listener { return socketListener{l} }

type socketListener struct{ net.Listener }

func (l socketListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &socket{Conn: conn}, nil
}
