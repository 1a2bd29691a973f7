package harness

import (
	"cmp"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	// cleanupGrace is how long a process has to leave politely after its test.
	cleanupGrace = 10 * time.Second
	// shownLog is how much of a log a failed test shows.
	shownLog = 12 << 10
)

var (
	crashPattern = regexp.MustCompile(`(?m)^(WARNING: DATA RACE|panic: |fatal error: )|panic serving|request panicked`)
	tokenPattern = regexp.MustCompile(`eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.`)
)

// Command is a program to run.
type Command struct {
	// Name labels its output in failures. It defaults to the program's.
	Name string
	// Args starts with the program.
	Args []string
	// Env is the whole environment; see [Env]. A later entry beats an earlier one.
	Env []string
	Dir string

	// drains is a program that takes a second signal to stop at once.
	drains bool
}

// Result is how a process ended.
type Result struct {
	Stdout, Stderr string
	// Code is the exit code, or -1 after a signal.
	Code int
}

// Output is all that the process printed.
func (r Result) Output() string { return r.Stdout + r.Stderr }

func (r Result) String() string { return fmt.Sprintf("exit code %d\n%s", r.Code, tail(r.Output())) }

// Process is a running program, or one that has ended.
type Process struct {
	name           string
	drains         bool
	command        *exec.Cmd
	stdout, stderr syncBuffer
	done           chan struct{}
}

// Start starts a program, and stops it when t ends. t fails if its stderr shows
// a data race, a panic or a token. If t has failed, the end of its output is shown.
func Start(t T, c Command) *Process {
	t.Helper()
	p := launch(t, c)
	t.Cleanup(func() { p.finish(t) })
	return p
}

// Exec runs a program to its end.
func Exec(t T, c Command) Result {
	t.Helper()
	p := launch(t, c)
	defer p.Kill()
	result := p.Wait(t)
	p.audit(t)
	return result
}

func launch(t T, c Command) *Process {
	t.Helper()
	p := &Process{name: c.Name, drains: c.drains, command: exec.Command(c.Args[0], c.Args[1:]...), done: make(chan struct{})}
	if p.name == "" {
		p.name = filepath.Base(c.Args[0])
	}
	p.command.Env, p.command.Dir = c.Env, c.Dir
	p.command.Stdout, p.command.Stderr = &p.stdout, &p.stderr
	p.command.SysProcAttr = childAttributes()
	p.command.WaitDelay = time.Second // its children may keep the pipes open
	Check(t, p.command.Start())
	go func() {
		_ = p.command.Wait() // Result has the exit code
		close(p.done)
	}()
	return p
}

// PID is the process's id.
func (p *Process) PID() int { return p.command.Process.Pid }

// Stdout is what the process has printed so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Logs is what the process has written to stderr so far.
func (p *Process) Logs() string { return p.stderr.String() }

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool { return p.endsWithin(0) }

// Signal signals the process, if it is still there. SIGSTOP freezes it.
func (p *Process) Signal(signal syscall.Signal) { _ = p.command.Process.Signal(signal) }

// Kill is kill -9, of this process and not of its children.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.done
}

// Stop sends SIGTERM and waits for the end.
func (p *Process) Stop(t T) Result {
	t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait(t)
}

// Wait waits for the process to end by itself.
func (p *Process) Wait(t T) Result {
	t.Helper()
	if !p.endsWithin(Patience) {
		t.Fatalf("%s has not ended after %v:\n%s", p.name, Patience, tail(p.Stdout()+p.Logs()))
	}
	return Result{Stdout: p.Stdout(), Stderr: p.Logs(), Code: p.command.ProcessState.ExitCode()}
}

// Succeed waits for exit code 0 and returns stdout.
func (p *Process) Succeed(t T) string {
	t.Helper()
	return succeeded(t, p.name, p.Wait(t))
}

func succeeded(t T, name string, result Result) string {
	t.Helper()
	if result.Code != 0 {
		t.Fatalf("%s: %v", name, result)
	}
	return result.Stdout
}

// WaitFor waits until the output matches pattern, and returns the last group of the match.
func (p *Process) WaitFor(t T, pattern string) string {
	t.Helper()
	expression := regexp.MustCompile(pattern)
	var match []string
	p.await(t, "print "+pattern, func() bool {
		match = expression.FindStringSubmatch(p.Stdout() + p.Logs())
		return match != nil
	})
	return match[len(match)-1]
}

// await is Eventually for something that only a living process can bring about.
func (p *Process) await(t T, what string, done func() bool) {
	t.Helper()
	Eventually(t, p.name+" to "+what, func() bool {
		t.Helper()
		exited := p.Exited()
		ok := done()
		if exited && !ok {
			t.Fatalf("%s did not %s: %v", p.name, what, p.Wait(t))
		}
		return ok
	})
}

func (p *Process) endsWithin(limit time.Duration) bool {
	select {
	case <-p.done:
		return true
	default:
	}
	select {
	case <-p.done:
		return true
	case <-time.After(limit):
		return false
	}
}

func (p *Process) finish(t T) {
	p.Signal(syscall.SIGTERM)
	if p.drains {
		p.Signal(syscall.SIGINT)
	}
	p.Signal(syscall.SIGCONT)
	if !p.endsWithin(cleanupGrace) {
		_ = syscall.Kill(-p.PID(), syscall.SIGKILL) // with its children
		p.Kill()
	}
	p.audit(t)
	if t.Failed() {
		t.Logf("--- output of %s (pid %d)\n%s", p.name, p.PID(), tail(cmp.Or(p.Logs(), p.Stdout())))
	}
}

func (p *Process) audit(t T) {
	t.Helper()
	logs := p.Logs()
	if at := crashPattern.FindStringIndex(logs); at != nil {
		t.Errorf("%s raced or crashed:\n%s", p.name, logs[at[0]:min(len(logs), at[0]+shownLog)])
	}
	if at := tokenPattern.FindStringIndex(logs); at != nil {
		t.Errorf("%s logged a token after: %s", p.name, logs[strings.LastIndexByte(logs[:at[0]], '\n')+1:at[0]])
	}
}

func tail(text string) string { return text[max(0, len(text)-shownLog):] }

type syncBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// service is a program that can be started again. Every run lasts as long as
// the T of the first, and is stopped at the point where the first would be.
type service struct {
	// Process is the latest run.
	*Process
	// Command is what the next run will be.
	Command Command

	earlier []*Process
}

func (s *service) begin(t T) {
	t.Helper()
	s.Process = launch(t, s.Command)
	t.Cleanup(func() {
		for _, run := range append(s.earlier, s.Process) {
			run.finish(t)
		}
	})
}

func (s *service) rerun(t T) {
	t.Helper()
	s.Stop(t)
	s.earlier = append(s.earlier, s.Process)
	s.Process = launch(t, s.Command)
}
