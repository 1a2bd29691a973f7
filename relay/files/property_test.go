package files

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// trickle reads a few bytes at a time, with pauses in which others get their turn.
type trickle struct {
	io.Reader
	random *rand.Rand
}

func (r trickle) Read(p []byte) (int, error) {
	time.Sleep(time.Duration(r.random.IntN(1000)) * time.Millisecond)
	return r.Reader.Read(p[:min(len(p), 1+r.random.IntN(400))])
}

// jostle takes one random step on a build. Any step may be refused.
func jostle(t *testing.T, s *Service, random *rand.Rand, id buildID, data []byte) {
	from := random.Int64N(id.size)
	upload := func(start int64, body []byte) {
		_, _ = s.receive(t.Context(), holder{}, part{build: id, start: start, body: trickle{bytes.NewReader(body), random}})
	}
	switch have := s.cache.received(id); random.IntN(9) {
	case 0:
		upload(0, data[:from])
	case 1:
		upload(have, data[have:])
	case 2:
		upload(from, data[from:])
	case 3:
		upload(0, make([]byte, id.size))
	case 4:
		_, _ = s.receiveUnknown(t.Context(), id.owner, "", trickle{bytes.NewReader(data), random})
	case 5:
		time.Sleep(promiseTime)
		s.cache.sweep()
	default:
		file, err := s.cache.open(id)
		if err != nil {
			return
		}
		defer file.close()
		var pushed bytes.Buffer
		if file.send(t.Context(), &pushed, from) == nil && !bytes.Equal(pushed.Bytes(), data[from:]) {
			t.Errorf("a push from %d ended with other bytes", from)
		}
		s.cache.promise(id, -1)
	}
}

func TestInterleavedTransfersKeepTheCacheSound(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			f := newFixture(t, 4*mib)
			f.now = time.Now
			s := &Service{cache: f.cache}
			var clients sync.WaitGroup
			for client := range uint64(8) {
				clients.Go(func() {
					random := rand.New(rand.NewPCG(seed, client))
					for range 30 {
						which := random.IntN(3)
						id, data := sample("acme", byte(which), 1+700*which)
						jostle(t, s, random, id, data)
					}
				})
			}
			clients.Wait()
			for id, b := range f.builds {
				data, err := os.ReadFile(f.path(id))
				if err != nil || int64(len(data)) != b.received.Load() || b.complete() && hashText(string(data)) != id.sha256 {
					t.Errorf("a file of %d bytes is not what the cache takes it for: %v", len(data), err)
				}
			}
			time.Sleep(f.retention)
			f.sweep()
			f.wantFiles(0)
			if t.Failed() {
				t.Logf("seed %d", seed)
			}
		})
	}
}
