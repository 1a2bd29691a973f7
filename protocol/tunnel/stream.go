package tunnel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/hashicorp/yamux"

	"github.com/device-relay/device-relay/protocol"
)

// ErrBadMessage marks a message that is too large or is not the expected JSON.
var ErrBadMessage = errors.New("bad message")

// Stream is a [net.Conn] inside a session. There is no half-close: after Close,
// the other end reads what was written and then [io.EOF], and its writes fail.
// The loss of the session is an error, never io.EOF.
type Stream struct {
	session *Session
	raw     *yamux.Stream
	inbound bool

	closed, peerClosed atomic.Bool
	done               chan struct{}
	doneOnce, finOnce  sync.Once
	// moved tells a writer that waits for room that its deadline has changed.
	moved chan struct{}

	writing sync.Mutex // keeps the chunks of one Write together

	mu            sync.Mutex // guards the following, and orders changes of raw's deadlines
	interrupted   bool
	writeDeadline time.Time
}

// Done is closed when either end has closed the stream or the session has ended.
func (s *Stream) Done() <-chan struct{} { return s.done }

func (s *Stream) signal() { s.doneOnce.Do(func() { close(s.done) }) }

func (s *Stream) ended() bool {
	return s.closed.Load() || s.peerClosed.Load() || s.session.ctx.Err() != nil
}

// failure is the error of a stream that has ended.
func (s *Stream) failure() error {
	switch {
	case s.closed.Load():
		return net.ErrClosed
	case s.peerClosed.Load():
		return io.ErrClosedPipe
	}
	return s.session.Err()
}

// explain replaces an error of yamux with its cause.
func (s *Stream) explain(err error) error {
	switch {
	case errors.Is(err, io.EOF) && s.peerClosed.Load() && !s.closed.Load():
		return io.EOF
	case s.ended():
	case errors.Is(err, yamux.ErrTimeout):
		return os.ErrDeadlineExceeded
	default:
		s.session.end(fmt.Errorf("%w: %v", ErrBroken, err)) //nolint:errorlint // a lost session must not match io.EOF
	}
	return s.failure()
}

func (s *Stream) Read(p []byte) (int, error) {
	if s.closed.Load() {
		return 0, net.ErrClosed
	}
	n, err := s.raw.Read(p)
	if err != nil {
		err = s.explain(err)
	}
	return n, err
}

func (s *Stream) Write(p []byte) (int, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	written := 0
	for written < len(p) {
		if err := s.awaitRoom(); err != nil {
			return written, err
		}
		n, err := s.raw.Write(p[written:min(len(p), written+s.session.shape.chunk)])
		written += n
		if err != nil {
			return written, s.explain(err)
		}
	}
	return written, nil
}

func (s *Stream) awaitRoom() error {
	for !s.ended() {
		s.mu.Lock()
		deadline := s.writeDeadline
		s.mu.Unlock()
		if !deadline.IsZero() && time.Until(deadline) <= 0 {
			return os.ErrDeadlineExceeded
		}
		room := s.session.link.full()
		if room == nil {
			return nil
		}
		var expired <-chan time.Time
		if !deadline.IsZero() {
			expired = time.After(time.Until(deadline))
		}
		select {
		case <-room:
			// Not checking again gives every waiting stream a turn in each batch.
			return nil
		case <-s.done:
		case <-s.moved:
		case <-expired:
		}
	}
	return s.failure()
}

// ReadFrom copies in chunks of the lane's size, which io.Copy would not.
func (s *Stream) ReadFrom(r io.Reader) (int64, error) { return s.copy(s, r) }

// WriteTo copies in chunks of the lane's size, which io.Copy would not.
func (s *Stream) WriteTo(w io.Writer) (int64, error) { return s.copy(w, s) }

func (s *Stream) copy(w io.Writer, r io.Reader) (int64, error) {
	buffer, size := takeBuffer(), s.session.shape.chunk
	defer returnBuffer(buffer)
	*buffer = slices.Grow(*buffer, size)
	return io.CopyBuffer(struct{ io.Writer }{w}, struct{ io.Reader }{r}, (*buffer)[:size])
}

// Send writes v as one JSON message.
func (s *Stream) Send(v any) error {
	body, err := json.Marshal(v, jsontext.AllowInvalidUTF8(true))
	if err != nil {
		return fmt.Errorf("%w: %w", ErrBadMessage, err)
	}
	if len(body) > protocol.MaxControlMessage {
		return errTooLarge(int64(len(body)))
	}
	message := binary.BigEndian.AppendUint32(make([]byte, 0, 4+len(body)), uint32(len(body))) // bounded above
	_, err = s.Write(append(message, body...))
	return err
}

// Receive reads one message into v, and not a byte more.
func (s *Stream) Receive(v any) error {
	var prefix [4]byte
	if _, err := io.ReadFull(s, prefix[:]); err != nil {
		return err
	}
	size := binary.BigEndian.Uint32(prefix[:])
	if size > protocol.MaxControlMessage {
		return errTooLarge(int64(size))
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(s, body); errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	} else if err != nil {
		return err
	}
	// A control stream lives long and is mostly quiet.
	s.raw.Shrink()
	if err := json.Unmarshal(body, v); err != nil {
		return fmt.Errorf("%w: %v", ErrBadMessage, err) //nolint:errorlint // cut-off JSON must not match io.ErrUnexpectedEOF
	}
	return nil
}

func errTooLarge(size int64) error {
	return fmt.Errorf("%w: %d bytes are over the limit of %d", ErrBadMessage, size, protocol.MaxControlMessage)
}

// Close wakes every reader and writer, at both ends. It does not wait for the network.
func (s *Stream) Close() error {
	s.closed.Store(true)
	s.interrupt()
	s.sendClose()
	return nil
}

func (s *Stream) sendClose() { s.finOnce.Do(func() { _ = s.raw.Close() }) }

// interrupt ends all waiting for good. Only a deadline wakes yamux's readers.
func (s *Stream) interrupt() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.interrupted = true
	_ = s.raw.SetDeadline(time.Unix(1, 0))
	s.signal()
}

// SetDeadline sets both deadlines.
func (s *Stream) SetDeadline(t time.Time) error {
	return errors.Join(s.SetReadDeadline(t), s.SetWriteDeadline(t))
}

// SetReadDeadline limits the wait for data. What has arrived is read regardless.
func (s *Stream) SetReadDeadline(t time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.interrupted {
		return nil
	}
	return s.raw.SetReadDeadline(t)
}

// SetWriteDeadline limits present and future writes.
func (s *Stream) SetWriteDeadline(t time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.interrupted {
		return nil
	}
	s.writeDeadline = t
	notify(s.moved)
	return s.raw.SetWriteDeadline(t)
}

// LocalAddr is that of the tunnel's connection.
func (s *Stream) LocalAddr() net.Addr { return s.session.link.carrier.LocalAddr() }

// RemoteAddr is that of the tunnel's connection.
func (s *Stream) RemoteAddr() net.Addr { return s.session.link.carrier.RemoteAddr() }

func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
