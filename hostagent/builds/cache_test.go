package builds_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/device-relay/device-relay/hostagent/builds"
	"github.com/device-relay/device-relay/protocol"
)

type build struct {
	protocol.BuildOffer
	content []byte
}

func newBuild(fill string, size int) build {
	content := bytes.Repeat([]byte(fill), size)[:size]
	key, sum := sha256.Sum256([]byte(fill)), sha256.Sum256(content)
	return build{protocol.BuildOffer{Key: hex.EncodeToString(key[:]), SHA256: hex.EncodeToString(sum[:]), Size: int64(size)}, content}
}

const notAsked = -1

// send plays a relay whose stream ends after byte upTo, and returns the offset that it was asked for.
func (b build) send(c *builds.Cache, upTo int64) (offset int64, err error) {
	offset, source := notAsked, new(bytes.Reader)
	err = c.Receive(b.BuildOffer, io.NopCloser(source), func(have int64) error {
		offset = have
		source.Reset(b.content[have:upTo])
		return nil
	})
	return offset, err
}

func (b build) mustSend(t *testing.T, c *builds.Cache, wantOffset int64) {
	t.Helper()
	if offset, err := b.send(c, b.Size); err != nil || offset != wantOffset {
		t.Fatalf("asked for offset %d, want %d; error %v", offset, wantOffset, err)
	}
	if !b.isIn(c) {
		t.Fatal("the cache does not give the build back")
	}
}

func (b build) isIn(c *builds.Cache) bool {
	file, err := c.Build(b.Key)
	if err != nil {
		return false
	}
	defer file.Close()
	content, _ := io.ReadAll(file)
	return bytes.Equal(content, b.content)
}

func open(t *testing.T, dir string, limit int64) *builds.Cache {
	t.Helper()
	c, err := builds.Open(dir, limit)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func wantReason(t *testing.T, err error, reason string) {
	t.Helper()
	if known, ok := errors.AsType[*protocol.Error](err); !ok || known.Reason != reason || known.Hint == "" {
		t.Fatalf("got %#v, want reason %q with a hint", err, reason)
	}
}

func TestABuildCrossesOnceEvenThroughBreaksAndRestarts(t *testing.T) {
	dir, b := t.TempDir(), newBuild("abc", 700_000)
	c := open(t, dir, 1<<20)
	if _, err := b.send(c, 300_000); err == nil || b.isIn(c) {
		t.Fatal("half a build counts as whole")
	}
	c = open(t, dir, 1<<20)
	b.mustSend(t, c, 300_000)
	b.mustSend(t, c, notAsked)
	b.mustSend(t, open(t, dir, 1<<20), notAsked)
	newBuild("empty", 0).mustSend(t, c, notAsked)
}

func TestDamageIsNeverServed(t *testing.T) {
	dir, b := t.TempDir(), newBuild("abc", 1000)
	c, wrong := open(t, dir, 1<<20), build{b.BuildOffer, newBuild("xyz", 1000).content}
	_, _ = wrong.send(c, 500)
	_, err := b.send(c, b.Size)
	wantReason(t, err, "BUILD_DAMAGED")
	b.mustSend(t, c, 0)

	// As after a power cut, or a cleaner's visit.
	path := filepath.Join(dir, b.Key)
	if err := os.WriteFile(path, wrong.content, 0o600); err != nil {
		t.Fatal(err)
	}
	c = open(t, dir, 1<<20)
	if _, err := c.Build(b.Key); err == nil {
		t.Fatal("a file from an earlier run was served without being hashed")
	}
	b.mustSend(t, c, 0)
	_ = os.Remove(path)
	b.mustSend(t, c, 0)
}

func TestTheLeastRecentlyUsedBuildMakesRoom(t *testing.T) {
	dir := t.TempDir()
	c, first, second, third := open(t, dir, 2500), newBuild("1", 1000), newBuild("2", 1000), newBuild("3", 1000)
	first.mustSend(t, c, 0)
	second.mustSend(t, c, 0)
	first.mustSend(t, c, notAsked)
	third.mustSend(t, c, 0)
	_, err := newBuild("4", 2501).send(c, 0)
	wantReason(t, err, "BUILD_TOO_LARGE")
	if files, _ := os.ReadDir(dir); !first.isIn(c) || second.isIn(c) || len(files) != 2 {
		t.Fatalf("the cache holds %v", files)
	}
}

func TestUnusedBuildsExpire(t *testing.T) {
	dir, old, recent := t.TempDir(), newBuild("old", 10), newBuild("recent", 10)
	c := open(t, dir, 1000)
	old.mustSend(t, c, 0)
	recent.mustSend(t, c, 0)
	_ = os.Chtimes(filepath.Join(dir, old.Key), time.Time{}, time.Now().Add(-100*time.Hour))
	c = open(t, dir, 1000)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_ = c.Run(ended)
	recent.mustSend(t, c, notAsked)
	old.mustSend(t, c, 0)
}

func TestANewerOfferTakesOverFromAStalledOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, b := open(t, t.TempDir(), 1500), newBuild("abc", 1000)
		source, relay := io.Pipe()
		stalled := make(chan error)
		go func() { stalled <- c.Receive(b.BuildOffer, source, func(int64) error { return nil }) }()
		_, _ = relay.Write(b.content[:400])

		_, err := newBuild("other", 1000).send(c, 1000)
		wantReason(t, err, "BUILD_CACHE_BUSY")
		b.mustSend(t, c, 400)
		if err := <-stalled; err == nil {
			t.Fatal("the older offer succeeded")
		}
	})
}

// Each of two replicas has a copy if both got an upload's first bytes.
func TestTwoOffersOfOneBuildDoNotCutEachOtherOff(t *testing.T) {
	// The first bytes come after the host has hashed what it has, and a round trip.
	const firstBytesAfter, retryAfter = 200 * time.Millisecond, 100 * time.Millisecond
	synctest.Test(t, func(t *testing.T) {
		c, b := open(t, t.TempDir(), 1500), newBuild("abc", 1000)
		var replicas sync.WaitGroup
		push := func() error {
			source, relay := io.Pipe()
			defer source.Close()
			return c.Receive(b.BuildOffer, source, func(have int64) error {
				replicas.Go(func() {
					time.Sleep(firstBytesAfter)
					for piece := range slices.Chunk(b.content[have:], 10) {
						_, _ = relay.Write(piece)
						time.Sleep(time.Second)
					}
				})
				return nil
			})
		}
		for range 2 {
			replicas.Go(func() {
				for cuts := 0; push() != nil; cuts++ {
					if cuts == 20 {
						t.Error("a push is cut off again and again")
						return
					}
					time.Sleep(retryAfter)
				}
			})
			time.Sleep(retryAfter / 2)
		}
		replicas.Wait()
		if !b.isIn(c) {
			t.Error("the build has not arrived")
		}
	})
}

func TestAFullDiskFailsOnlyThatBuild(t *testing.T) {
	dir, small, huge := t.TempDir(), newBuild("small", 10), newBuild("huge", 10)
	c := open(t, dir, 1<<61)
	small.mustSend(t, c, 0)
	huge.Size = 1 << 60
	_, err := huge.send(c, 0)
	wantReason(t, err, "HOST_STORAGE")
	if !strings.Contains(err.Error(), "no space left") || strings.Contains(err.Error(), dir) {
		t.Errorf("the message is %q", err)
	}
	small.mustSend(t, c, notAsked)
}

func TestAKeyIsNeverAPath(t *testing.T) {
	b := newBuild("abc", 10)
	b.Key = "../" + b.Key[3:]
	_, err := b.send(open(t, t.TempDir(), 1000), b.Size)
	wantReason(t, err, "")
}
