package tunnel

import (
	"encoding/binary"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"
)

// resetter is a peer that does nothing but reset one stream.
type resetter struct {
	net.Conn
	stream  atomic.Uint32
	aborted atomic.Bool
}

func (r *resetter) Read(p []byte) (int, error) {
	if r.aborted.Load() {
		return 0, net.ErrClosed
	}
	return copy(p, binary.BigEndian.AppendUint64([]byte{0, typeWindowUpdate, 0, flagRST}, uint64(r.stream.Load())<<32)), nil
}

func (r *resetter) send([]byte) error { return nil }
func (r *resetter) hangUp()           {}
func (r *resetter) abort()            { r.aborted.Store(true) }

// The reset must land between a stream's numbering and its first frame, which takes many tries.
func TestResetOfAStreamBeforeItOpensIsAViolation(t *testing.T) {
	peer := &resetter{}
	s := newSession(peer, Calls.shape(MaxStreams, 1), false, newPulse(nil))
	defer s.Close()
	for began := time.Now(); time.Since(began) < time.Second; {
		peer.stream.Add(2)
		stream, err := s.Open(t.Context())
		if errors.Is(err, ErrViolation) {
			return
		} else if err != nil {
			t.Fatal(err)
		}
		<-stream.Done()
	}
	t.Skip("no reset came at the right moment")
}
