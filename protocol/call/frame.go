// Package call carries commands from a relay to a host. A command runs at most
// once, and its reply arrives whole however often the tunnel drops.
//
// The relay sends a call on an idle stream and reads the reply. The host keeps
// the reply until it is acknowledged. After a drop the relay sends the same id
// again, as a further attempt, with the offset that it has reached. The host
// attaches to the call that it knows, or starts one that never arrived. It
// remembers an id for as long as an attempt may still be on its way.
package call

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/device-relay/device-relay/protocol"
)

const (
	// ResumeWindow is how long both sides keep a call that has lost its tunnel. The
	// host then cancels it. A relay starts no call later than this after its first attempt.
	ResumeWindow = 5 * time.Minute
	// MaxBody limits a call's request.
	MaxBody = 64 << 20

	// maxPart is the most of a reply in one frame, before compression.
	maxPart = 128 << 10
	// ackEvery is how much of a reply the relay reads between acknowledgements.
	ackEvery = 32 << 10
	// maxFields bounds what a request holds besides its body.
	maxFields = 64 << 10
)

var errMalformed = errors.New("malformed frame")

// kind is what a relay's frame asks for.
type kind byte

const (
	// kindStart attaches to a call, and starts it if the host does not know it.
	kindStart kind = iota + 1
	// kindResume only attaches.
	kindResume
	// kindCancel ends a call, and keeps it from starting.
	kindCancel
	// kindAck lets the host drop the reply up to an offset.
	kindAck
	// kindDone acknowledges a whole reply. So does the next call on the stream.
	kindDone
)

// request is a frame from the relay: its length (4 bytes), kind (1), attempt (4)
// and offset (8), six strings that each follow their length as a varint, and the body.
type request struct {
	kind kind
	// attempt counts the start, resume and cancel frames of one call, from 1.
	attempt uint32
	offset  uint64
	call    protocol.Call
}

const requestFixed = 1 + 4 + 8

func requestFields(c *protocol.Call, b *protocol.BuildRef) [6]*string {
	return [...]*string{&c.ID, &c.Lease, &c.Command, &b.Key, &b.FileName, &b.ArtifactType}
}

func (q *request) append(frame []byte) []byte {
	start := len(frame)
	frame = append(frame, 0, 0, 0, 0, byte(q.kind))
	frame = binary.BigEndian.AppendUint32(frame, q.attempt)
	frame = binary.BigEndian.AppendUint64(frame, q.offset)
	var build protocol.BuildRef
	if q.call.Build != nil {
		build = *q.call.Build
	}
	for _, field := range requestFields(&q.call, &build) {
		frame = append(binary.AppendUvarint(frame, uint64(len(*field))), *field...)
	}
	frame = append(frame, q.call.Body...)
	binary.BigEndian.PutUint32(frame[start:], uint32(len(frame)-start-4)) // see fits
	return frame
}

func (q *request) write(w io.Writer) error {
	frame := takeBuffer()
	defer returnBuffer(frame)
	*frame = q.append(*frame)
	_, err := w.Write(*frame)
	return err
}

// fits reports whether a host would accept the frame of c.
func fits(c *protocol.Call) bool {
	fields := len(c.ID) + len(c.Lease) + len(c.Command)
	if b := c.Build; b != nil {
		fields += len(b.Key) + len(b.FileName) + len(b.ArtifactType)
	}
	return len(c.Body) <= MaxBody && fields <= maxFields/2
}

func readRequest(r io.Reader) (*request, error) {
	var prefix [4]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(prefix[:])
	if size < requestFixed || size > MaxBody+maxFields {
		return nil, fmt.Errorf("%w: a request of %d bytes", errMalformed, size)
	}
	frame := make([]byte, size)
	if _, err := io.ReadFull(r, frame); err != nil {
		return nil, err
	}
	q := &request{kind: kind(frame[0]), attempt: binary.BigEndian.Uint32(frame[1:]), offset: binary.BigEndian.Uint64(frame[5:])}
	if q.kind < kindStart || q.kind > kindDone {
		return nil, fmt.Errorf("%w: a request of kind %d", errMalformed, q.kind)
	}
	rest := frame[requestFixed:]
	var build protocol.BuildRef
	for _, field := range requestFields(&q.call, &build) {
		length, n := binary.Uvarint(rest)
		if n <= 0 || length > uint64(len(rest[n:])) {
			return nil, fmt.Errorf("%w: a field runs past its request", errMalformed)
		}
		*field, rest = string(rest[n:][:length]), rest[n:][length:]
	}
	if build != (protocol.BuildRef{}) {
		q.call.Build = new(build)
	}
	q.call.Body = rest
	return q, nil
}

// The flags of a part.
const (
	// flagStream marks a reply whose lines are wanted as they come.
	flagStream = 1 << iota
	flagEnd
	// flagFailed marks a payload that is a protocol.Error. It ends the reply.
	flagFailed
	flagCompressed
)

// part heads a frame from the host: flags (1 byte), status (2) and the size of
// the payload that follows (4). A status of zero says that the reply has not begun.
type part struct {
	flags  byte
	status uint16
	size   int
}

const partHeader = 1 + 2 + 4

// append adds a whole frame. Compression is tried, and kept if it helps.
func (p part) append(frame, payload []byte, compress bool) []byte {
	start := len(frame)
	frame = append(frame, make([]byte, partHeader)...)
	if compress {
		if frame = encoder().EncodeAll(payload, frame); len(frame)-start-partHeader < len(payload) {
			p.flags |= flagCompressed
		}
	}
	if p.flags&flagCompressed == 0 {
		frame = append(frame[:start+partHeader], payload...)
	}
	frame[start] = p.flags
	binary.BigEndian.PutUint16(frame[start+1:], p.status)
	binary.BigEndian.PutUint32(frame[start+3:], uint32(len(frame)-start-partHeader)) // at most maxPart
	return frame
}

// readPart reads a frame, and leaves its plain payload in *payload. It never holds
// more than maxPart, whatever the host sends.
func readPart(r io.Reader, payload *[]byte) (part, error) {
	header := slices.Grow((*payload)[:0], partHeader)[:partHeader]
	if _, err := io.ReadFull(r, header); err != nil {
		return part{}, err
	}
	size := binary.BigEndian.Uint32(header[3:])
	p := part{flags: header[0], status: binary.BigEndian.Uint16(header[1:]), size: int(size)}
	if err := p.check(); err != nil {
		return part{}, err
	}
	*payload = header[:0]
	wire := payload
	if p.flags&flagCompressed != 0 {
		wire = takeBuffer()
		defer returnBuffer(wire)
	}
	*wire = slices.Grow(*wire, p.size)[:p.size]
	if _, err := io.ReadFull(r, *wire); err != nil {
		return part{}, err
	}
	if wire != payload {
		plain, err := decoder().DecodeAll(*wire, *payload)
		if err != nil {
			return part{}, fmt.Errorf("%w: %s", errMalformed, err.Error())
		}
		*payload = plain
	}
	return p, nil
}

func (p part) check() error {
	switch {
	case p.size < 0 || p.size > maxPart:
		return fmt.Errorf("%w: a part of %d bytes", errMalformed, p.size)
	case p.flags >= flagCompressed<<1:
		return fmt.Errorf("%w: the flags %b", errMalformed, p.flags)
	case p.flags&flagFailed != 0, p.status == 0 && p.size == 0 && p.flags == 0:
	case p.status < 200 || p.status > 599:
		return fmt.Errorf("%w: the status %d", errMalformed, p.status)
	}
	return nil
}

// The codecs are safe for concurrent use. Their errors can only come from a wrong option.
var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(maxPart),
			zstd.WithEncoderCRC(false), zstd.WithEncoderConcurrency(2), zstd.WithLowerEncoderMem(true))
		return e
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxPart), zstd.WithDecoderConcurrency(0))
		return d
	})
)

var buffers = sync.Pool{New: func() any { return new([]byte) }}

func takeBuffer() *[]byte { return buffers.Get().(*[]byte) } // the pool holds nothing else

func returnBuffer(b *[]byte) {
	if cap(*b) <= 4*maxPart {
		*b = (*b)[:0]
		buffers.Put(b)
	}
}
