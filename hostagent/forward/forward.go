// Package forward carries one lease's commands and files to and from its daemon,
// and keeps the host's paths and the daemon's token out of what comes back.
package forward

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/device-relay/device-relay/hostagent/builds"
	"github.com/device-relay/device-relay/hostagent/daemon"
	"github.com/device-relay/device-relay/hostagent/mask"
	"github.com/device-relay/device-relay/protocol"
)

// Writer receives the answer to a call.
type Writer interface {
	Start(status int, stream bool)
	io.Writer
}

// Forwarder serves one lease.
type Forwarder struct {
	handle string
	daemon *daemon.Daemon
	builds *builds.Cache
	// root is the daemon's directory. Once that is deleted, nothing can be made in it.
	root *os.Root
	// masker applies own and shared, which are the daemon's rules and the host's.
	masker      *mask.Masker
	own, shared []mask.Rule
	// sharedDirs is the Old of each shared rule.
	sharedDirs [][]byte

	// mu guards the rest, and the files in scriptsDir.
	mu sync.Mutex
	// staging counts the calls whose scripts are on disk.
	staging int
	// logs are the ids of the published copies of the app's log, oldest first.
	logs []string
}

// New returns a Forwarder to d that also applies more rules. It must be closed.
func New(handle string, d *daemon.Daemon, cache *builds.Cache, more ...mask.Rule) (*Forwarder, error) {
	root, err := os.OpenRoot(d.Dir())
	if err != nil {
		return nil, err
	}
	f := &Forwarder{handle: handle, daemon: d, builds: cache, root: root, shared: d.HostMasks()}
	// A staged script's path becomes the caller's again, even where the caller's
	// directories have the same names as the host's.
	scripts := filepath.Join(d.Dir(), scriptsDir)
	f.own = slices.Concat(d.Masks(), more, []mask.Rule{{Old: scripts}})
	for _, rule := range f.shared {
		f.own = append(f.own, mask.Rule{Old: scripts + rule.Old, New: rule.Old})
		f.sharedDirs = append(f.sharedDirs, []byte(rule.Old))
	}
	f.masker = mask.New(slices.Concat(f.own, f.shared)...)
	return f, nil
}

// Close frees the Forwarder. Its files go with the daemon's.
func (f *Forwarder) Close() { _ = f.root.Close() }

// Call runs a command and writes its masked answer as it comes.
func (f *Forwarder) Call(ctx context.Context, call *protocol.Call, w Writer) error {
	body, masker := call.Body, f.maskerFor(call.Body)
	var err error
	if call.Build != nil {
		if body, err = f.attachBuild(ctx, *call.Build, body); err != nil {
			return f.explain(err, "hand the build to the daemon")
		}
	}
	if mayRunTests(call) {
		defer f.beginStaging()()
		if body, err = f.stageScripts(body); err != nil {
			return f.explain(err, "store the test scripts")
		}
	}
	reply, err := f.daemon.Post(ctx, body)
	if err != nil {
		return lostAnswer(err)
	}
	defer reply.Close()
	var answer io.Reader = reply
	if asksForLogPath(call) {
		text, err := io.ReadAll(reply)
		if err != nil {
			return lostAnswer(err)
		}
		if text, err = f.publishLog(text, reply.Stream); err != nil {
			return f.explain(err, "publish the app's log")
		}
		answer = bytes.NewReader(text)
	}
	w.Start(reply.Status, reply.Stream)
	if err := masker.Copy(w, answer); err != nil {
		return lostAnswer(err)
	}
	return nil
}

// maskerFor spares the directories that the caller names itself: its home may
// well be called what the host's is, and its own paths must come back whole.
func (f *Forwarder) maskerFor(body []byte) *mask.Masker {
	if !slices.ContainsFunc(f.sharedDirs, func(dir []byte) bool { return bytes.Contains(body, dir) }) {
		return f.masker
	}
	unnamed := slices.DeleteFunc(slices.Clone(f.shared), func(r mask.Rule) bool { return bytes.Contains(body, []byte(r.Old)) })
	return mask.New(append(unnamed, f.own...)...)
}

func (f *Forwarder) attachBuild(ctx context.Context, build protocol.BuildRef, body []byte) ([]byte, error) {
	file, err := f.builds.Build(build.Key)
	if err != nil {
		return nil, &protocol.Error{
			Code: protocol.CodeCommandFailed, Reason: "RESOURCE_EXPIRED", Retriable: true,
			Message: "The build has left the host's cache", Hint: "Nothing was installed. Run the install again.",
		}
	}
	defer file.Close()
	id, err := f.daemon.Upload(ctx, build, file)
	if err != nil {
		return nil, err
	}
	return protocol.SetMember(body, id, "params", "meta", "uploadedArtifactId")
}

// explain words a failure for the tenant. The daemon's refusals keep their code.
func (f *Forwarder) explain(err error, attempt string) *protocol.Error {
	if known, ok := errors.AsType[*protocol.Error](err); ok {
		masked := *known
		masked.Message, masked.Hint = f.masker.String(known.Message), f.masker.String(known.Hint)
		if masked.Hint == "" {
			masked.Hint = "The host could not " + attempt + ". Check what was sent, and try again."
		}
		return &masked
	}
	return &protocol.Error{
		Code: protocol.CodeCommandFailed, Reason: "HOST_FAILED",
		Message: "The host could not " + attempt + ": " + f.masker.String(err.Error()),
		Hint:    "Try again. If it keeps failing, ask the pool's admin to check the host and its free disk space.",
	}
}

// lostAnswer is a command that may or may not have run.
func lostAnswer(cause error) error {
	return fmt.Errorf("%w: %w", &protocol.Error{
		Code: protocol.CodeCommandFailed, Reason: "DAEMON_LOST",
		Message: "The lease's daemon stopped before it had answered, so it is not known whether the command ran",
		Hint:    "Nothing was retried. The next command says whether the lease has ended.",
	}, cause)
}
