package files

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// diskCheckEvery is how many bytes of an upload may pass between looks at the disk.
const diskCheckEvery = 16 << 20

// build is one file of the cache. Several uploads of it may run at once, as when
// a tenant's jobs start together, or a client resumes before its old connection
// is seen to be dead. Each adds only the bytes that are still missing.
//
// The last bytes are written only if the hash is right, so a build that has its
// full size is a verified one.
type build struct {
	id       buildID
	received atomic.Int64
	// writers counts the uploads that are adding to it.
	writers atomic.Int32
	// handedOver is how much of it another replica has taken.
	handedOver atomic.Int64
	// dropped is closed when the build leaves the cache.
	dropped chan struct{}

	// The cache's mutex guards these.
	charged  int64
	users    int
	promises int
	usedAt   time.Time

	// mu is taken before the cache's mutex. It is held to append, and guards these.
	mu    sync.Mutex
	hash  hash.Hash
	grown chan struct{}
}

func newBuild(id buildID, usedAt time.Time) *build {
	return &build{id: id, usedAt: usedAt, dropped: make(chan struct{})}
}

func (b *build) complete() bool { return b.received.Load() == b.id.size }

func (b *build) promised(now time.Time) bool {
	return b.promises > 0 && now.Sub(b.usedAt) < promiseTime
}

func (b *build) evictable(now time.Time) bool { return b.users == 0 && !b.promised(now) }

// await returns how much has arrived, once that is more than offset or has grown.
func (b *build) await(ctx context.Context, offset int64) (int64, error) {
	if received := b.received.Load(); received > offset {
		return received, nil
	}
	b.mu.Lock()
	if b.grown == nil {
		b.grown = make(chan struct{})
	}
	grown, received := b.grown, b.received.Load()
	b.mu.Unlock()
	if received > offset {
		return received, nil
	}
	select {
	case <-grown:
		return b.received.Load(), nil
	case <-b.dropped:
		return 0, errNoUpload()
	case <-time.After(stallTimeout):
		return 0, errNoUpload()
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
}

// buildFile is one user's hold on a build, which is not evicted until it is closed.
type buildFile struct {
	*build
	cache *cache
	file  *os.File
}

func (f *buildFile) close() {
	_ = f.file.Close() // every write has reported for itself
	f.cache.release(f.build)
}

// fill adds body, which starts at offset, until it ends or the build is complete.
// The offset must not lie beyond what has arrived.
func (f *buildFile) fill(body io.Reader, offset int64) error {
	f.writers.Add(1)
	defer f.writers.Add(-1)
	buffer := newBuffer(f.id.size)
	if f.id.size != unknownSize {
		body = io.LimitReader(body, f.id.size-offset)
	}
	for !f.complete() {
		n, readErr := body.Read(buffer)
		if err := f.add(buffer[:n], offset); err != nil {
			f.cache.drop(f.build)
			return err
		}
		offset += int64(n)
		if errors.Is(readErr, io.EOF) {
			break
		} else if readErr != nil && !f.complete() {
			return readErr
		}
	}
	return nil
}

// add appends the part of p that is new. After an error the build is useless.
func (f *buildFile) add(p []byte, offset int64) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	start, end := f.received.Load(), offset+int64(len(p))
	if end <= start {
		return nil
	}
	p = p[start-offset:]
	if err := f.prepare(start, end); err != nil {
		return err
	}
	f.hash.Write(p)
	if end == f.id.size && hexSum(f.hash) != f.id.sha256 {
		f.hash = nil
		return errHashMismatch()
	}
	if _, err := f.file.WriteAt(p, start); err != nil {
		f.hash = nil
		return diskError(err)
	}
	f.received.Store(end)
	if f.grown != nil {
		close(f.grown)
		f.grown = nil
	}
	return nil
}

// prepare checks that the build may grow from start to end, and brings its hash up to start.
func (f *buildFile) prepare(start, end int64) (err error) {
	select {
	case <-f.dropped:
		return errBroken("was discarded because another upload of the same build failed or overtook it")
	default:
	}
	switch {
	case end > MaxUploadSize:
		return errTooLarge()
	case f.id.size == unknownSize && charged(end) > charged(start):
		err = f.cache.grow(f.build, end)
	case end/diskCheckEvery > start/diskCheckEvery:
		err = f.cache.keepHeadroom()
	}
	if err == nil && f.hash == nil {
		f.hash, err = f.hashFile()
	}
	return err
}

func (f *buildFile) hashFile() (hash.Hash, error) {
	sum, size := sha256.New(), f.received.Load()
	_, err := io.CopyBuffer(sum, io.NewSectionReader(f.file, 0, size), newBuffer(size+1))
	return sum, err
}

// intact reads the build again. Uploads are not synced to disk, so a power cut can damage one.
func (f *buildFile) intact() bool {
	sum, err := f.hashFile()
	return err == nil && hexSum(sum) == f.id.sha256
}

// send writes the build from offset on, as fast as it arrives.
func (f *buildFile) send(ctx context.Context, w io.Writer, offset int64) error {
	buffer := newBuffer(f.id.size)
	for offset < f.id.size {
		received, err := f.await(ctx, offset)
		if err != nil {
			return err
		}
		if received <= offset {
			continue // the host has kept more of an earlier upload than has arrived of this one
		}
		n, err := f.file.ReadAt(buffer[:min(received-offset, int64(len(buffer)))], offset)
		if err != nil {
			f.cache.drop(f.build)
			return errNoUpload()
		}
		if _, err := w.Write(buffer[:n]); err != nil {
			return err
		}
		offset += int64(n)
	}
	return nil
}

func hexSum(sum hash.Hash) string { return hex.EncodeToString(sum.Sum(nil)) }

// newBuffer is large enough to make system calls rare, and no larger than the file.
func newBuffer(fileSize int64) []byte {
	const largest = 256 << 10
	if fileSize <= 0 {
		fileSize = largest
	}
	return make([]byte, min(fileSize, largest))
}
