// Package harness runs device-relay as its users do: the built binary as a relay
// and as host agents, the published agent-device as daemon and as client, and
// stand-ins for the devices alone.
//
//	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
//	job := pool.NewJob(t, harness.JobConfig{})
//	job.Connect(t, harness.Profile{Platform: "android"})
//	job.Run(t, "open", "com.android.settings")
//
// The first use installs Node, agent-device and Metro with npm and builds the
// binaries, all into the user's cache directory. Whatever a function starts ends
// with the [T] that it was given. A function that takes a T fails it when it
// cannot do its job, so subtests that share a pool each pass their own.
package harness

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"
)

// Patience bounds each wait. It is far above what anything takes, so that a
// loaded machine fails no test.
const Patience = 90 * time.Second

// T is the part of [testing.TB] that the harness uses. Programs get one from [Run].
type T interface {
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}

// Run calls body outside a test, stops all that it started, and returns its failures.
func Run(log io.Writer, body func(T)) error {
	p := &program{log: log}
	for step := func() { body(p) }; step != nil; step = p.nextCleanup() {
		var running sync.WaitGroup
		running.Go(step) // Fatalf ends its goroutine
		running.Wait()
	}
	return p.failures
}

type program struct {
	log io.Writer

	mu       sync.Mutex
	failures error
	cleanups []func()
}

func (p *program) Helper()                         {}
func (p *program) Logf(format string, args ...any) { fmt.Fprintf(p.log, format+"\n", args...) }

func (p *program) Errorf(format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failures = errors.Join(p.failures, fmt.Errorf(format, args...))
}

func (p *program) Fatalf(format string, args ...any) {
	p.Errorf(format, args...)
	runtime.Goexit()
}

func (p *program) Failed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failures != nil
}

func (p *program) Cleanup(cleanup func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = slices.Insert(p.cleanups, 0, cleanup)
}

func (p *program) nextCleanup() (cleanup func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.cleanups) > 0 {
		cleanup, p.cleanups = p.cleanups[0], p.cleanups[1:]
	}
	return cleanup
}

// Check fails t at once if err is not nil.
func Check(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Eventually waits until done reports true. what completes "waiting for".
func Eventually(t T, what string, done func() bool) {
	t.Helper()
	if !poll(Patience, done) {
		t.Fatalf("gave up waiting for %s after %v", what, Patience)
	}
}

// poll backs off, since many checks start a process.
func poll(limit time.Duration, done func() bool) bool {
	deadline := time.Now().Add(limit)
	for pause := 5 * time.Millisecond; !done(); pause = min(pause*3/2, 400*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

// TempDir makes a directory whose path, unlike a test's own, is short enough to
// hold Unix sockets.
func TempDir(t T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "dr")
	Check(t, err)
	t.Cleanup(func() { removeAll(t, dir) })
	resolved, err := filepath.EvalSymlinks(dir)
	Check(t, err)
	return resolved
}

// removeAll retries, since a process on its way out may still write there.
func removeAll(t T, dir string) {
	if !poll(Patience, func() bool { return os.RemoveAll(dir) == nil }) {
		t.Errorf("something keeps writing to %s", dir)
	}
}

// FreeAddr returns a loopback address that nothing listens on, for a server
// whose address must be known before it starts.
func FreeAddr(t T) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Check(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

// Skipper is a [T] that can skip: a test or a benchmark.
type Skipper interface {
	T
	Skipf(format string, args ...any)
}

// Unavailable skips a test that this machine cannot run, or fails it if CI=true.
func Unavailable(t Skipper, why string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("%s", why)
	}
	t.Skipf("%s", why)
}

// Need returns the path of a system program. Without it the test is [Unavailable].
func Need(t Skipper, program string) string {
	t.Helper()
	for _, name := range []string{program, "/usr/sbin/" + program} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	Unavailable(t, program+" is not installed")
	return ""
}
