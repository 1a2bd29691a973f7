package forward

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io/fs"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/protocol"
)

const (
	// logPrefix starts the id of a published log, and the name of its file.
	logPrefix = "log-"
	// maxPublishedLogs is how many copies of its log a lease keeps.
	maxPublishedLogs = 8
)

// artifact is an entry of a result's data.artifacts, which the client downloads.
type artifact struct {
	Field        string `json:"field"`
	ArtifactType string `json:"artifactType"`
	ArtifactID   string `json:"artifactId"`
	FileName     string `json:"fileName"`
}

func asksForLogPath(call *protocol.Call) bool {
	if call.Command != protocol.CommandLogs {
		return false
	}
	action := strings.TrimSpace(gjson.GetBytes(call.Body, "params.positionals.0").Str)
	return action == "" || strings.EqualFold(action, "path")
}

// publishLog adds a copy of the app's log to the answer of "logs path", which
// otherwise names only a file on the host. The log goes on growing, so a copy is
// what lets a download be resumed.
func (f *Forwarder) publishLog(answer []byte, stream bool) ([]byte, error) {
	progress, last, data := []byte(nil), bytes.TrimSpace(answer), []string{"result", "data"}
	if stream {
		start := bytes.LastIndexByte(last, '\n') + 1
		progress, last, data = last[:start:start], last[start:], []string{"response", "result", "data"}
	}
	name, inside := strings.CutPrefix(gjson.GetBytes(last, strings.Join(data, ".")+".path").Str, f.daemon.Dir()+"/")
	if !inside {
		return answer, nil
	}
	id := logPrefix + strings.ToLower(rand.Text())
	if err := f.copyLog(name, id); err != nil {
		_ = f.root.Remove(id)
		return nil, err
	}
	f.mu.Lock()
	if f.logs = append(f.logs, id); len(f.logs) > maxPublishedLogs {
		_ = f.root.Remove(f.logs[0])
		f.logs = f.logs[1:]
	}
	f.mu.Unlock()
	published := []artifact{{Field: "path", ArtifactType: "app-log", ArtifactID: id, FileName: f.logFileName()}}
	last, err := protocol.SetMember(last, published, append(data, "artifacts")...)
	return append(append(progress, last...), '\n'), err
}

// logFileName lands in the caller's working directory, so it must be unlike any
// file that is there already.
func (f *Forwarder) logFileName() string { return "agent-device-" + f.handle + ".log" }

func (f *Forwarder) copyLog(name, id string) error {
	published, err := f.root.Create(id)
	if err != nil {
		return err
	}
	defer published.Close()
	log, err := f.root.Open(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // nothing has been logged yet
	}
	if err != nil {
		return err
	}
	defer log.Close()
	return f.masker.Copy(published, log)
}
