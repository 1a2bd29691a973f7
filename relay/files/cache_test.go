package files

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"testing/iotest"
	"time"
)

const mib = 1 << 20

// fixture is a cache with a clock that the test moves.
type fixture struct {
	*cache
	t     *testing.T
	clock time.Time
}

func newFixture(t *testing.T, space int64) *fixture {
	f := &fixture{t: t, clock: time.Now()}
	f.start(t.TempDir(), space)
	return f
}

func (f *fixture) start(dir string, space int64) {
	var err error
	f.cache, err = openCache(dir, space, time.Hour, func() time.Time { return f.clock })
	f.check(err)
}

func (f *fixture) check(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func sample(owner string, seed byte, size int) (buildID, []byte) {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	sum := sha256.Sum256(data)
	return buildID{ownerOf(owner), content{hex.EncodeToString(sum[:]), int64(size)}}, data
}

func (f *fixture) write(id buildID, body io.Reader, offset int64) error {
	file, err := f.create(id)
	if err != nil {
		return err
	}
	defer file.close()
	return file.fill(body, offset)
}

// upload stores a build of one MiB that waits for its install.
func (f *fixture) upload(owner string, seed byte) (buildID, error) {
	f.clock = f.clock.Add(time.Second)
	id, data := sample(owner, seed, mib)
	err := f.write(id, bytes.NewReader(data), 0)
	f.promise(id, 1)
	return id, err
}

func (f *fixture) mustUpload(owner string, seed byte) buildID {
	f.t.Helper()
	id, err := f.upload(owner, seed)
	f.check(err)
	return id
}

func (f *fixture) wantFiles(want int) {
	f.t.Helper()
	if entries, _ := os.ReadDir(f.dir); len(entries) != want || len(f.builds) != want {
		f.t.Errorf("%d files and %d builds, want %d", len(entries), len(f.builds), want)
	}
	if want == 0 && (f.total != 0 || len(f.byOwner) != 0) {
		f.t.Errorf("an empty cache counts %d bytes of %d owners", f.total, len(f.byOwner))
	}
}

func wantReason(t *testing.T, err error, reason string) {
	t.Helper()
	if !hasReason(err, reason) {
		t.Errorf("got %v, want %s", err, reason)
	}
}

func TestOverlappingUploadsMakeOneBuild(t *testing.T) {
	for seed := range byte(20) {
		f := newFixture(t, 8*mib)
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		id, data := sample("acme", seed, 1+random.IntN(mib))
		follower, err := f.create(id)
		f.check(err)
		var running sync.WaitGroup
		var pushed bytes.Buffer
		running.Go(func() {
			if err := follower.send(t.Context(), &pushed, 0); err != nil {
				t.Error(err)
			}
		})
		for range 4 {
			breakAt := random.IntN(len(data))
			running.Go(func() {
				_ = f.write(id, io.MultiReader(iotest.HalfReader(bytes.NewReader(data[:breakAt])), iotest.ErrReader(io.ErrUnexpectedEOF)), 0)
				resume := f.received(id)
				if err := f.write(id, iotest.HalfReader(bytes.NewReader(data[resume:])), resume); err != nil {
					t.Error(err)
				}
			})
		}
		running.Wait()
		if !bytes.Equal(pushed.Bytes(), data) || !follower.intact() {
			t.Fatalf("seed %d: the build has other bytes", seed)
		}
		follower.close()
	}
}

func TestWrongBytesLeaveNothingAndEndThePush(t *testing.T) {
	f := newFixture(t, 8*mib)
	id, data := sample("acme", 1, mib)
	data[10]++
	follower, err := f.create(id)
	f.check(err)
	wantReason(t, f.write(id, bytes.NewReader(data), 0), "UPLOAD_HASH_MISMATCH")
	var pushed bytes.Buffer
	wantReason(t, follower.send(t.Context(), &pushed, 0), reasonGone)
	if pushed.Len() == len(data) {
		t.Error("all of an unverified build was pushed")
	}
	follower.close()
	f.wantFiles(0)
}

func TestARestartKeepsBuildsAndResumes(t *testing.T) {
	f := newFixture(t, 6*mib)
	waiting := f.mustUpload("acme", 1)
	half, data := sample("acme", 2, mib)
	f.check(f.write(half, bytes.NewReader(data[:1000]), 0))
	unknown, err := f.createUnknown(ownerOf("acme"))
	f.check(err)
	f.check(unknown.fill(bytes.NewReader(data), 0))
	defer unknown.file.Close()

	f.start(f.dir, 4*mib)
	f.wantFiles(2)
	f.check(f.write(half, bytes.NewReader(data[1000:]), 1000))
	if !f.promise(half, 1) {
		t.Error("the resumed build is not complete")
	}
	_, err = f.upload("acme", 3)
	wantReason(t, err, "UPLOAD_SPACE_FULL")
	if f.received(waiting) != mib {
		t.Error("a build that waited for its install is gone")
	}
}

func TestEvictionSparesWhatIsAwaitedAndOtherTenants(t *testing.T) {
	f := newFixture(t, 4*mib)
	others := f.mustUpload("beta", 1)
	f.promise(others, -1)
	first, second := f.mustUpload("acme", 2), f.mustUpload("acme", 3)
	f.promise(second, 1)
	_, err := f.upload("acme", 4)
	wantReason(t, err, "UPLOAD_SPACE_FULL")

	f.promise(second, -1) // one of its two installs
	f.promise(first, -1)
	f.mustUpload("acme", 4)
	if f.received(first) != 0 || f.received(second) == 0 || f.received(others) == 0 {
		t.Error("the tenant's share did not cost it exactly its installed build")
	}

	f.mustUpload("gamma", 5)
	f.mustUpload("gamma", 6)
	if f.received(others) != 0 {
		t.Error("a full cache kept its only idle build")
	}
	_, err = f.upload("beta", 1)
	wantReason(t, err, "UPLOAD_SPACE_FULL")
	f.clock = f.clock.Add(promiseTime)
	f.mustUpload("beta", 1)
	f.wantFiles(4)
}

func TestExpiry(t *testing.T) {
	f := newFixture(t, 8*mib)
	whole := f.mustUpload("acme", 1)
	half, data := sample("acme", 2, mib)
	f.check(f.write(half, bytes.NewReader(data[:10]), 0))
	f.clock = f.clock.Add(promiseTime)
	f.sweep()
	f.wantFiles(1)

	pushing, err := f.open(whole)
	f.check(err)
	f.clock = f.clock.Add(f.retention)
	f.sweep()
	f.wantFiles(1)
	pushing.close()
	f.clock = f.clock.Add(f.retention)
	f.sweep()
	f.wantFiles(0)
}

func TestAnUploadOfUnknownSizeStopsAtItsShare(t *testing.T) {
	f := newFixture(t, 4*mib)
	file, err := f.createUnknown(ownerOf("acme"))
	f.check(err)
	wantReason(t, file.fill(rand.NewChaCha8([32]byte{}), 0), "UPLOAD_TOO_LARGE")
	file.close()
	f.wantFiles(0)
}

func TestAFullDiskFailsOnlyThatUpload(t *testing.T) {
	f := newFixture(t, 1<<62)
	kept := f.mustUpload("acme", 1)
	id, data := sample("acme", 2, mib)
	_, err := f.create(buildID{id.owner, content{id.sha256, 1 << 60}})
	wantReason(t, err, "DISK_FULL")

	if _, err := os.Stat("/dev/full"); !errors.Is(err, os.ErrNotExist) { // Linux alone has it
		f.check(os.Symlink("/dev/full", f.path(id)))
		wantReason(t, f.write(id, bytes.NewReader(data), 0), "DISK_FULL")
	}
	f.wantFiles(1)
	f.check(f.write(id, bytes.NewReader(data), 0))
	if f.received(kept) != mib {
		t.Error("another build was lost")
	}
}

func TestADeletedFileIsNoCacheHit(t *testing.T) {
	f := newFixture(t, 8*mib)
	id := f.mustUpload("acme", 1)
	f.check(os.Remove(f.path(id)))
	if f.promise(id, 1) {
		t.Error("promised a build that is gone")
	}
	f.wantFiles(0)
}

// Old clients send no preflight, which would notice the loss.
func TestAnUploadOfUnknownSizeReplacesADeletedFile(t *testing.T) {
	f := newFixture(t, 8*mib)
	id := f.mustUpload("acme", 1)
	f.check(os.Remove(f.path(id)))
	_, data := sample("acme", 1, mib)
	_, err := (&Service{cache: f.cache}).receiveUnknown(t.Context(), id.owner, "", bytes.NewReader(data))
	f.check(err)
	f.wantFiles(1)
}

func TestSlots(t *testing.T) {
	s := newSlots(3, 2)
	var releases []func()
	for i, try := range []struct {
		owner string
		free  bool
	}{{"a", true}, {"a", true}, {"a", false}, {"b", true}, {"c", false}} {
		release, ok := s.tryTake(try.owner)
		if ok != try.free {
			t.Fatalf("try %d: got %v", i, ok)
		}
		if ok {
			releases = append(releases, release)
		}
	}
	go releases[0]()
	release, _ := s.take(context.Background(), "a")
	for _, release := range append(releases[1:], release) {
		release()
	}
	if release, ok := s.tryTake("c"); ok {
		release()
	} else {
		t.Error("a slot was not given back")
	}
}
