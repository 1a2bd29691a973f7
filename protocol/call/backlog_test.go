package call

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestBacklogKeepsWhatIsNotDropped(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	reply := make([]byte, 12*maxPart)
	_, _ = rand.NewChaCha8([32]byte{}).Read(reply)
	// Whole pages are among the steps, so that offsets fall on their edges too.
	step := func() int { return []int{1, random.IntN(ackEvery), maxPart, random.IntN(3 * maxPart)}[random.IntN(4)] }
	for range 20 {
		var b backlog
		for int(b.end) < len(reply) {
			if more := reply[b.end:][:min(step(), len(reply)-int(b.end))]; len(more) > 0 {
				b.add(more)
			}
			if random.IntN(3) == 0 {
				b.drop(min(b.end, b.base+uint64(step())))
			}
			var kept []byte
			for len(kept) < b.size() {
				kept = append(kept, b.from(b.base+uint64(len(kept)))...)
			}
			if !bytes.Equal(kept, reply[b.base:b.end]) || len(b.pages) > b.size()/maxPart+2 {
				t.Fatalf("from %d to %d it holds %d bytes in %d pages, or the wrong ones", b.base, b.end, len(kept), len(b.pages))
			}
		}
	}
}
