package gateway

import (
	"math/bits"
	"sync"
)

// buffers pools replies' buffers by size, since fresh memory costs a large reply more
// than the tunnel does. Sizes are powers of two, but for the largest.
type buffers [bits.UintSize]sync.Pool

func (b *buffers) of(size int) *sync.Pool { return &b[bits.Len(uint(size-1))] }

// take returns an empty buffer with room for exactly size bytes.
func (b *buffers) take(size int) []byte {
	if pooled, ok := b.of(size).Get().(*[]byte); ok && cap(*pooled) == size {
		return (*pooled)[:0]
	}
	return make([]byte, 0, size)
}

func (b *buffers) put(buffer []byte) {
	if cap(buffer) > 0 {
		b.of(cap(buffer)).Put(&buffer)
	}
}
