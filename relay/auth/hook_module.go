package auth

import (
	"bufio"
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tidwall/gjson"
)

//go:embed hook_module.js
var hookRunner string

const (
	// respawnGap keeps a hook that cannot load from costing a process per request.
	respawnGap = time.Second
	// silenceLimit is how long the child may miss its heartbeats: longer than any call may take.
	silenceLimit = hookTimeout + 2*time.Second
)

// moduleHook runs a JavaScript module in one Node child, which is replaced when it fails.
type moduleHook struct {
	path, export string
	logger       *slog.Logger

	// mu guards the rest.
	mu      sync.Mutex
	child   *hookChild
	stopped bool
}

// run starts the child early, so that a hook that cannot load shows in the log
// at once, and stops it when ctx ends.
func (h *moduleHook) run(ctx context.Context) {
	if _, err := h.running(); err != nil {
		h.logger.Error("cannot start the auth hook; callers' requests will be refused", "error", err)
	}
	<-ctx.Done()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stopped = true
	if h.child != nil {
		h.child.kill(errHookStopped)
		<-h.child.exited
	}
}

var errHookStopped = errors.New("the relay is stopping")

func (h *moduleHook) ask(ctx context.Context, input []byte) ([]byte, error) {
	child, err := h.running()
	if err != nil {
		return nil, err
	}
	return child.ask(ctx, input)
}

func (h *moduleHook) running() (*hookChild, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.stopped {
		return nil, errHookStopped
	}
	if h.child == nil || (h.child.life.Err() != nil && time.Since(h.child.startedAt) > respawnGap) {
		child, err := h.start()
		if err != nil {
			return nil, fmt.Errorf("start node, which must be on the relay's PATH to run a JavaScript hook: %w", err)
		}
		h.child = child
	}
	return h.child, nil
}

// hookChild is one Node process.
type hookChild struct {
	startedAt time.Time
	// life ends, with the cause, when the process is of no more use.
	life   context.Context
	kill   context.CancelCauseFunc
	exited chan struct{}
	// calls is safe for concurrent use, and never interleaves two writes.
	calls *os.File

	// mu guards the rest.
	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan gjson.Result
}

func (h *moduleHook) start() (*hookChild, error) {
	childCalls, calls, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer childCalls.Close()
	results, childResults, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, calls.Close())
	}
	defer childResults.Close()

	c := &hookChild{startedAt: time.Now(), exited: make(chan struct{}), calls: calls, waiting: map[uint64]chan gjson.Result{}}
	c.life, c.kill = context.WithCancelCause(context.Background())
	cmd := exec.CommandContext(c.life, "node", "--eval", hookRunner, "--", h.path, h.export, strconv.Itoa(maxVerdict)) // the admin's own module
	// The relay's own settings hold the database's password, which the hook does not need.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "DEVICE_RELAY_") })
	cmd.Stdout, cmd.Stderr = hookOutput{h.logger, slog.LevelInfo}, hookOutput{h.logger, slog.LevelWarn}
	cmd.Stdin, cmd.ExtraFiles = childCalls, []*os.File{childResults}
	cmd.WaitDelay = time.Second // the hook's own children may hold its output open
	if err := cmd.Start(); err != nil {
		c.kill(err)
		return nil, errors.Join(err, calls.Close(), results.Close())
	}
	go func() {
		defer close(c.exited)
		c.kill(c.deliver(results))
		_, _, _ = calls.Close(), results.Close(), cmd.Wait()
		if cause := context.Cause(c.life); !errors.Is(cause, errHookStopped) {
			h.logger.Error("the auth hook stopped; the next request starts it again", "error", cause)
		}
	}()
	return c, nil
}

// hookOutput logs what the hook prints. The writer of slog.NewLogLogger reports
// a short write at a level that is off, which would break the child's pipe.
type hookOutput struct {
	logger *slog.Logger
	level  slog.Level
}

func (o hookOutput) Write(text []byte) (int, error) {
	o.logger.Log(context.Background(), o.level, "the auth hook printed", "text", strings.TrimSpace(string(text)))
	return len(text), nil
}

// deliver hands results to their callers until the child fails.
func (c *hookChild) deliver(results *os.File) error {
	lines := bufio.NewScanner(results)
	lines.Buffer(nil, maxVerdict)
	for results.SetReadDeadline(time.Now().Add(silenceLimit)) == nil && lines.Scan() {
		result := gjson.Parse(lines.Text())
		if caller := c.forget(result.Get("id").Uint()); caller != nil {
			caller <- result
		}
	}
	if errors.Is(lines.Err(), os.ErrDeadlineExceeded) {
		return fmt.Errorf("it blocked its process for %s", silenceLimit)
	}
	return cmp.Or(lines.Err(), errors.New("its process ended"))
}

func (c *hookChild) forget(id uint64) chan gjson.Result {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer delete(c.waiting, id)
	return c.waiting[id]
}

func (c *hookChild) ask(ctx context.Context, input []byte) ([]byte, error) {
	answer := make(chan gjson.Result, 1)
	c.mu.Lock()
	c.lastID++
	id := c.lastID
	c.waiting[id] = answer
	c.mu.Unlock()
	defer c.forget(id)

	// A child that stops reading stops its heartbeat too, which ends this write.
	if _, err := c.calls.Write(fmt.Appendf(nil, `{"id":%d,"input":%s}`+"\n", id, input)); err != nil {
		c.kill(err)
	}
	select {
	case result := <-answer:
		if thrown := result.Get("error"); thrown.Exists() {
			return nil, errors.New(thrown.Str)
		}
		return []byte(result.Get("verdict").Raw), nil
	case <-c.life.Done():
		return nil, context.Cause(c.life)
	case <-ctx.Done():
		return nil, fmt.Errorf("it gave no answer in %s", hookTimeout)
	}
}
