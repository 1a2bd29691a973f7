package call

import "sync"

// backlog is the stretch of a reply that the relay has not acknowledged. It is kept
// in pages, so that a large reply is never moved and leaves no garbage.
type backlog struct {
	// base and end are offsets in the reply. The first page is the one that base is in.
	base, end uint64
	pages     [][]byte
}

// page holds what one frame can carry.
type page = [maxPart]byte

var pages = sync.Pool{New: func() any { return new(page) }}

func (b *backlog) size() int { return int(b.end - b.base) }

// add takes as much of p as fits the last page, and returns how much that was.
func (b *backlog) add(p []byte) int {
	used := int(b.end % maxPart)
	if used == 0 {
		b.pages = append(b.pages, nil)
	}
	p = p[:min(len(p), maxPart-used)]
	last := &b.pages[len(b.pages)-1]
	// A small reply is kept until its stream's next call, and must not hold a whole page so long.
	if cap(*last) != maxPart && b.end+uint64(len(p)) >= ackEvery {
		*last = append(pages.Get().(*page)[:0], *last...) // the pool holds nothing else
	}
	*last = append(*last, p...)
	b.end += uint64(len(p))
	return len(p)
}

// from returns the bytes from offset to the end of its page. They last until the next drop.
func (b *backlog) from(offset uint64) []byte {
	if offset == b.end {
		return nil
	}
	return b.pages[offset/maxPart-b.base/maxPart][offset%maxPart:]
}

// drop forgets what is before offset.
func (b *backlog) drop(offset uint64) {
	b.free(int(offset/maxPart - b.base/maxPart))
	b.base = offset
}

// free gives up the first count pages.
func (b *backlog) free(count int) {
	for _, p := range b.pages[:count] {
		if cap(p) == maxPart {
			pages.Put((*page)(p[:maxPart]))
		}
	}
	clear(b.pages[:count])
	b.pages = b.pages[count:]
}
