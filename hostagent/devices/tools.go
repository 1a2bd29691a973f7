package devices

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	// toolTimeout bounds a call that should answer at once, such as adb's to a frozen phone.
	toolTimeout = time.Minute
	// maxComplaint is how much of a tool's last words goes into an error.
	maxComplaint = 400
)

// tools runs the device tools, found as agent-device finds them: in the Android
// SDK first, and then on the PATH of env.
type tools struct {
	env []string
	// private hides the host's paths in errors, which a lease's holder may read.
	private *strings.Replacer
}

func newTools(env []string, stateDir string) tools {
	t := tools{env: env}
	var pairs []string
	for _, pair := range [][2]string{{stateDir, "<state>"}, {t.getenv("HOME"), "~"}} {
		if len(pair[0]) > 1 {
			pairs = append(pairs, pair[:]...)
		}
	}
	t.private = strings.NewReplacer(pairs...)
	return t
}

func (t tools) getenv(key string) string {
	for _, pair := range slices.Backward(t.env) {
		if value, ok := strings.CutPrefix(pair, key+"="); ok {
			return value
		}
	}
	return ""
}

// under joins the value of a variable and more, or is empty if the variable is.
func (t tools) under(key string, more ...string) string {
	if base := t.getenv(key); base != "" {
		return filepath.Join(base, filepath.Join(more...))
	}
	return ""
}

// sdkRoots are the places where an Android SDK may be, the likeliest first.
func (t tools) sdkRoots() []string {
	return slices.DeleteFunc([]string{
		t.under("ANDROID_SDK_ROOT"), t.under("ANDROID_HOME"),
		t.under("HOME", "Library/Android/sdk"), t.under("HOME", "Android/Sdk"),
	}, func(root string) bool { return root == "" })
}

// find returns the path of a tool, or "" if it is not installed.
func (t tools) find(tool string) string {
	if filepath.IsAbs(tool) {
		return tool
	}
	var dirs []string
	for _, root := range t.sdkRoots() {
		for _, dir := range []string{"emulator", "platform-tools", "cmdline-tools/latest/bin", "cmdline-tools/tools/bin"} {
			dirs = append(dirs, filepath.Join(root, dir))
		}
	}
	for _, dir := range append(dirs, filepath.SplitList(t.getenv("PATH"))...) {
		if path, err := exec.LookPath(filepath.Join(dir, tool)); err == nil && filepath.IsAbs(path) {
			return path
		}
	}
	return ""
}

// invocation is one run of a tool.
type invocation struct {
	tool  string
	args  []string
	env   []string
	stdin string
	// label names the call in errors, if its words should not.
	label   string
	timeout time.Duration
}

// command prepares a tool in a process group of its own, which ctx ends as a whole.
func (t tools) command(ctx context.Context, call invocation) (*exec.Cmd, error) {
	path := t.find(call.tool)
	if path == "" {
		return nil, fmt.Errorf("%s is not installed, or not on the host agent's PATH", call.tool)
	}
	cmd := exec.CommandContext(ctx, path, call.args...)
	cmd.Env = slices.Concat(t.env, call.env)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	// A server that a tool starts, as adb does, may keep the tool's output open.
	cmd.WaitDelay = time.Second
	return cmd, nil
}

// run returns a tool's standard output.
func (t tools) run(ctx context.Context, call invocation) (string, error) {
	timeout := cmp.Or(call.timeout, toolTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer within %s", timeout))
	defer cancel()
	cmd, err := t.command(ctx, call)
	if err != nil {
		return "", err
	}
	var stdout, stderr bytes.Buffer
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(call.stdin), &stdout, &stderr
	err = cmd.Run()
	if err == nil || errors.Is(err, exec.ErrWaitDelay) {
		return stdout.String(), nil
	}
	label := cmp.Or(call.label, t.private.Replace(call.tool+" "+strings.Join(call.args, " ")))
	if ctx.Err() != nil {
		return "", fmt.Errorf("%s: %w", label, context.Cause(ctx))
	}
	return "", fmt.Errorf("%s failed: %s", label, t.complaint(cmp.Or(stderr.String(), stdout.String(), err.Error())))
}

// complaint is the end of a tool's output, on one line.
func (t tools) complaint(output string) string {
	line := strings.Join(strings.Fields(t.private.Replace(output)), " ")
	return strings.ToValidUTF8(line[max(0, len(line)-maxComplaint):], "")
}

func (t tools) adb(ctx context.Context, serial string, args ...string) (string, error) {
	return t.run(ctx, invocation{tool: "adb", args: append([]string{"-s", serial}, args...)})
}

func (t tools) simctl(ctx context.Context, args ...string) (string, error) {
	return t.run(ctx, invocation{tool: "xcrun", args: append([]string{"simctl"}, args...)})
}

// devicectl returns the JSON that the tool writes, which goes only to a file.
func (t tools) devicectl(ctx context.Context, args ...string) (string, error) {
	dir, err := os.MkdirTemp("", "device-relay-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	file := filepath.Join(dir, "result.json")
	args = append([]string{"devicectl"}, args...)
	call := invocation{tool: "xcrun", args: append(args, "--json-output", file), label: strings.Join(args, " ")}
	if _, err := t.run(ctx, call); err != nil {
		return "", err
	}
	result, err := os.ReadFile(file)
	return string(result), err
}

func tcp(port int) string { return "tcp:" + strconv.Itoa(port) }

func firstLine(text string) string {
	line, _, _ := strings.Cut(text, "\n")
	return strings.TrimSpace(line)
}

// pause reports whether ctx outlasted the wait.
func pause(ctx context.Context, wait time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(wait):
		return true
	}
}
