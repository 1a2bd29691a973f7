package files

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// promiseTime is how long a build waits for its install, safe from eviction.
	// The CLI allows an install 8 minutes. Half-received builds are kept as long.
	promiseTime = 10 * time.Minute
	// chargeUnit is the step in which space is counted. It bounds the number of files too.
	chargeUnit = 1 << 20
	// diskHeadroom is left free for the database and the logs.
	diskHeadroom = 256 << 20
)

// cache keeps builds in a directory, a file each. A file's name says what it
// should hold and its length how much has arrived, so a restart needs no index.
type cache struct {
	dir       string
	space     int64
	retention time.Duration
	now       func() time.Time

	mu      sync.Mutex
	builds  map[buildID]*build
	total   int64
	byOwner map[string]int64
}

func openCache(dir string, space int64, retention time.Duration, now func() time.Time) (*cache, error) {
	c := &cache{dir: dir, space: space, retention: retention, now: now, builds: map[buildID]*build{}, byOwner: map[string]int64{}}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		id, named := parseBuildID(entry.Name())
		info, err := entry.Info()
		if err != nil || !named || info.Size() > id.size {
			// What a crash left of an upload of unknown size cannot be resumed.
			_ = os.Remove(filepath.Join(dir, entry.Name()))
			continue
		}
		b := newBuild(id, info.ModTime())
		b.received.Store(info.Size())
		if b.complete() {
			b.promises = 1 // its install may still come
		}
		c.builds[id] = b
		c.charge(b, id.size)
	}
	return c, nil
}

// share is the most that one owner may hold.
func (c *cache) share() int64 { return c.space / 2 }

func (c *cache) path(id buildID) string { return filepath.Join(c.dir, id.String()) }

// received tells how much of a build is here.
func (c *cache) received(id buildID) int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if b := c.builds[id]; b != nil {
		return b.received.Load()
	}
	return 0
}

// open returns a build that has arrived or is arriving.
func (c *cache) open(id buildID) (*buildFile, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := c.builds[id]
	if b == nil {
		return nil, errNoUpload()
	}
	return c.openFile(b, 0)
}

// create opens a build for writing, and makes room for all of it if it is new.
func (c *cache) create(id buildID) (*buildFile, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if b := c.builds[id]; b != nil {
		return c.openFile(b, 0)
	}
	b := newBuild(id, c.now())
	if err := c.makeRoom(b, id.size); err != nil {
		return nil, err
	}
	c.builds[id] = b
	return c.openFile(b, os.O_CREATE|os.O_TRUNC)
}

// createUnknown starts a build that [cache.settle] names once it has ended.
func (c *cache) createUnknown(owner string) (*buildFile, error) {
	return c.create(buildID{owner, content{rand.Text(), unknownSize}})
}

func (c *cache) openFile(b *build, flag int) (*buildFile, error) {
	file, err := os.OpenFile(c.path(b.id), os.O_RDWR|flag, 0o600)
	if err != nil {
		if errors.Is(err, os.ErrNotExist) || flag&os.O_CREATE != 0 {
			c.remove(b)
		}
		if errors.Is(err, os.ErrNotExist) && flag&os.O_CREATE == 0 {
			return nil, errNoUpload()
		}
		return nil, diskError(err)
	}
	b.users++
	return &buildFile{build: b, cache: c, file: file}, nil
}

func (c *cache) release(b *build) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b.users--
	b.usedAt = c.now()
	if b.id.size == unknownSize {
		c.remove(b)
	}
}

// settle files a build of unknown size under what it turned out to hold, and
// promises it to one install.
func (c *cache) settle(arrived *build, found content) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	id := buildID{arrived.id.owner, found}
	b := c.builds[id]
	if b != nil && !b.complete() {
		c.remove(b)
		b = nil
	}
	// A whole build's file is replaced too, since it may have been deleted.
	if err := os.Rename(c.path(arrived.id), c.path(id)); err != nil {
		return diskError(err)
	}
	c.remove(arrived)
	if b == nil {
		b = newBuild(id, c.now())
		b.received.Store(id.size)
		c.builds[id] = b
		c.charge(b, id.size)
	}
	return c.addPromises(b, 1)
}

// promise changes the number of installs that a build waits for, and starts its
// wait anew. It reports whether the whole build is here.
func (c *cache) promise(id buildID, installs int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := c.builds[id]
	if b == nil || !b.complete() {
		return false
	}
	if errors.Is(c.addPromises(b, installs), os.ErrNotExist) {
		c.remove(b)
		return false
	}
	return true
}

// addPromises also stamps the file, which tells a restarted relay of its last use.
func (c *cache) addPromises(b *build, installs int) error {
	now := c.now()
	if !b.promised(now) {
		b.promises = 0
	}
	b.promises = max(b.promises+installs, 0)
	b.usedAt = now
	return os.Chtimes(c.path(b.id), now, now)
}

// pending lists the builds that a client is still to finish or to install.
func (c *cache) pending() []buildID {
	c.mu.Lock()
	defer c.mu.Unlock()
	var ids []buildID
	for id, b := range c.builds {
		if id.size != unknownSize && (b.promised(c.now()) || !b.complete() && b.writers.Load() == 0) {
			ids = append(ids, id)
		}
	}
	return ids
}

// sweep removes what has expired.
func (c *cache) sweep() {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.now()
	for _, b := range c.builds {
		keep := promiseTime
		if b.complete() {
			keep = c.retention
		}
		if b.evictable(now) && now.Sub(b.usedAt) >= keep {
			c.remove(b)
		}
	}
}

// grow makes room for a build of unknown size to reach size.
func (c *cache) grow(b *build, size int64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.makeRoom(b, size)
}

// keepHeadroom checks the disk during an upload, since other writers share it.
func (c *cache) keepHeadroom() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.freeDisk(0)
}

func (c *cache) drop(b *build) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(b)
}

// makeRoom charges size to b. An owner at its share evicts only its own builds.
func (c *cache) makeRoom(b *build, size int64) error {
	if charged(size) > c.share() {
		return errOverShare(c.share())
	}
	more := charged(size) - b.charged
	for c.byOwner[b.id.owner]+more > c.share() {
		if !c.evict(b.id.owner) {
			return errNoSpace("This tenant's", c.share())
		}
	}
	for c.total+more > c.space {
		if !c.evict("") {
			return errNoSpace("The relay's", c.space)
		}
	}
	if err := c.freeDisk(more); err != nil {
		return err
	}
	c.charge(b, size)
	return nil
}

func (c *cache) freeDisk(need int64) error {
	for {
		var disk unix.Statfs_t
		if err := unix.Statfs(c.dir, &disk); err != nil {
			return fmt.Errorf("measure the disk of %s: %w", c.dir, err)
		}
		block := uint64(disk.Bsize)
		if disk.Bavail*block >= uint64(need)+min(diskHeadroom, disk.Blocks*block/10) {
			return nil
		}
		if !c.evict("") {
			return errDiskFull()
		}
	}
}

// evict removes the least recently used build that nobody needs: the owner's, or anyone's for "".
func (c *cache) evict(owner string) bool {
	var oldest *build
	now := c.now()
	for id, b := range c.builds {
		if (owner == "" || id.owner == owner) && b.evictable(now) && (oldest == nil || b.usedAt.Before(oldest.usedAt)) {
			oldest = b
		}
	}
	if oldest != nil {
		c.remove(oldest)
	}
	return oldest != nil
}

func (c *cache) remove(b *build) {
	if c.builds[b.id] != b {
		return
	}
	delete(c.builds, b.id)
	c.charge(b, 0)
	close(b.dropped)
	_ = os.Remove(c.path(b.id)) // a file that stays is found again at the next start
}

func (c *cache) charge(b *build, size int64) {
	more := charged(size) - b.charged
	b.charged += more
	c.total += more
	if c.byOwner[b.id.owner] += more; c.byOwner[b.id.owner] == 0 {
		delete(c.byOwner, b.id.owner)
	}
}

func charged(size int64) int64 { return (size + chargeUnit - 1) / chargeUnit * chargeUnit }

func diskError(err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return errDiskFull()
	}
	return fmt.Errorf("store an upload: %w", err)
}
