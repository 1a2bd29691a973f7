// Package builds is a host's cache of uploaded apps, so that each crosses the
// host's link once.
package builds

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/device-relay/device-relay/protocol"
)

const (
	// DefaultSize holds five of the largest builds.
	DefaultSize = 10 << 30
	// maxAge is how long a build stays after its last use.
	maxAge = 72 * time.Hour
	// maxBuilds bounds a cache of tiny builds.
	maxBuilds = 1000
	// spareDisk is left free, so that an upload cannot take running leases down.
	spareDisk = 64 << 20
	// stalledAfter is how long a transfer gets no bytes before a newer offer takes over.
	stalledAfter = 10 * time.Second
)

// Cache keeps one file for each key. Nothing is synced to disk: a file counts as
// a build only once this process has hashed it.
type Cache struct {
	dir   string
	limit int64

	// mu guards entries and their fields.
	mu      sync.Mutex
	entries map[string]*entry
}

type entry struct {
	key string
	// size is the file's, or what it will be when the transfer is over.
	size     int64
	used     time.Time
	verified bool
	// transfer is set while one offer owns the file.
	transfer *transfer
}

type transfer struct {
	source io.ReadCloser
	// awaitedSince is when the wait for the next bytes began, or nil.
	awaitedSince atomic.Pointer[time.Time]
	done         chan struct{}
}

func (t *transfer) Read(p []byte) (int, error) {
	t.awaitedSince.Store(new(time.Now()))
	defer t.awaitedSince.Store(nil)
	return t.source.Read(p)
}

// outlast waits for the transfer to end, and ends it only if it stalls: two replicas
// that push one build would otherwise cut each other off for ever.
func (t *transfer) outlast() {
	for {
		if since := t.awaitedSince.Load(); since != nil && time.Since(*since) >= stalledAfter {
			_ = t.source.Close()
		}
		select {
		case <-t.done:
			return
		case <-time.After(time.Second):
		}
	}
}

// Open returns the cache in dir, which holds up to limit bytes.
func Open(dir string, limit int64) (*Cache, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	files, err := os.ReadDir(dir)
	c := &Cache{dir: dir, limit: limit, entries: map[string]*entry{}}
	for _, file := range files {
		if info, err := file.Info(); err == nil && isDigest(file.Name()) {
			c.entries[file.Name()] = &entry{key: file.Name(), size: info.Size(), used: info.ModTime()}
		}
	}
	return c, err
}

// Run expires builds.
func (c *Cache) Run(ctx context.Context) error {
	for {
		c.mu.Lock()
		c.evictWhile(func(oldest *entry) bool { return time.Since(oldest.used) > maxAge || c.total() > c.limit })
		c.mu.Unlock()
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(time.Hour):
		}
	}
}

// Build opens a verified build. The file stays readable if it is evicted meanwhile.
func (c *Cache) Build(key string) (*os.File, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entries[key]; e == nil || !e.verified {
		return nil, fs.ErrNotExist
	}
	return os.Open(c.path(key))
}

func (c *Cache) path(key string) string { return filepath.Join(c.dir, key) }

// claim gives the caller the offer's file and room for all of it, unless the
// build is there already. It waits for an earlier transfer.
func (c *Cache) claim(offer protocol.BuildOffer, t *transfer) (claimed *entry, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[offer.Key]
	for ; e != nil && e.transfer != nil; e = c.entries[offer.Key] {
		earlier := e.transfer
		c.mu.Unlock()
		earlier.outlast()
		c.mu.Lock()
	}
	now := time.Now()
	if e != nil && e.verified && e.size == offer.Size && os.Chtimes(c.path(e.key), now, now) == nil {
		e.used = now
		return nil, nil
	}
	if e == nil {
		e = &entry{key: offer.Key}
	}
	delete(c.entries, e.key)
	if err := c.makeRoom(offer.Size, offer.Size-e.size); err != nil {
		_ = os.Remove(c.path(e.key))
		return nil, err
	}
	*e = entry{key: e.key, size: offer.Size, used: now, transfer: t}
	c.entries[e.key] = e
	return e, nil
}

// settle ends a claim. What has arrived of an unfinished build is kept.
func (c *Cache) settle(e *entry, verified bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	close(e.transfer.done)
	e.transfer, e.verified, e.used = nil, verified, time.Now()
	if info, err := os.Stat(c.path(e.key)); err == nil {
		e.size = info.Size()
	} else {
		delete(c.entries, e.key)
	}
}

// makeRoom evicts until size more bytes fit the limit and missing more fit the disk.
func (c *Cache) makeRoom(size, missing int64) error {
	if size > c.limit {
		return &protocol.Error{
			Code: protocol.CodeCommandFailed, Reason: "BUILD_TOO_LARGE",
			Message: fmt.Sprintf("The build is %s, and this host keeps at most %s of builds", humanize.IBytes(uint64(size)), humanize.IBytes(uint64(c.limit))),
			Hint:    "Ask the pool's admin to raise the host's --build-cache-size.",
		}
	}
	overLimit := func() bool { return c.total()+size > c.limit || len(c.entries) >= maxBuilds }
	overDisk := func() bool { return c.freeDisk() < missing+spareDisk }
	// If even an empty cache would not do, the other builds are spared.
	if c.freeDisk()+c.total() >= missing+spareDisk {
		c.evictWhile(func(*entry) bool { return overLimit() || overDisk() })
	}
	switch {
	case overDisk():
		return storageError(unix.ENOSPC)
	case overLimit():
		return &protocol.Error{
			Code: protocol.CodeCommandFailed, Reason: "BUILD_CACHE_BUSY", Retriable: true,
			Message: "The host's build cache is taken up by other uploads that are still arriving",
			Hint:    "Try again in a minute, or ask the pool's admin to raise the host's --build-cache-size.",
		}
	}
	return nil
}

// evictWhile deletes the least recently used build for as long as must says so.
func (c *Cache) evictWhile(must func(oldest *entry) bool) {
	for _, e := range slices.SortedFunc(maps.Values(c.entries), func(a, b *entry) int { return a.used.Compare(b.used) }) {
		if e.transfer != nil {
			continue
		}
		if !must(e) {
			return
		}
		_ = os.Remove(c.path(e.key))
		delete(c.entries, e.key)
	}
}

func (c *Cache) total() (size int64) {
	for _, e := range c.entries {
		size += e.size
	}
	return size
}

// freeDisk does not hold a transfer up if the file system cannot tell.
func (c *Cache) freeDisk() int64 {
	var stat unix.Statfs_t
	if unix.Statfs(c.dir, &stat) != nil {
		return 1 << 62
	}
	return int64(stat.Bavail * uint64(stat.Bsize))
}

func isDigest(s string) bool { return len(s) == 64 && strings.Trim(s, "0123456789abcdef") == "" }
