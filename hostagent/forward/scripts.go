package forward

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/device-relay/device-relay/protocol"
)

const (
	scriptsDir = "scripts"
	// sourcesName is the flag that carries the scripts of a test run.
	sourcesName = "replayScriptSources"
	// maxDaemonBody is the size beyond which a daemon drops a request unanswered.
	maxDaemonBody = 1 << 20
)

// script is a test's entry point with the text of every file that it includes.
type script struct {
	Entry string            `json:"entry"`
	Files map[string]string `json:"files"`
}

// mayRunTests includes the commands whose steps can be tests.
func mayRunTests(call *protocol.Call) bool {
	switch call.Command {
	case protocol.CommandTest, protocol.CommandBatch, "replay":
		return bytes.Contains(call.Body, []byte(sourcesName)) || bytes.Contains(call.Body, []byte(`\u`))
	}
	return false
}

// beginStaging keeps scriptsDir until the last call that uses it has ended.
func (f *Forwarder) beginStaging() (end func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.staging++
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.staging--; f.staging == 0 {
			_ = f.root.RemoveAll(scriptsDir)
		}
	}
}

// stageScripts writes the scripts of a request to the lease's directory, and
// points the request there. The daemon copies each entry from its own disk into
// the results, so it must find there exactly what the caller sent.
func (f *Forwarder) stageScripts(body []byte) ([]byte, error) {
	staged, err := f.rewriteSources(body, true)
	if err == nil && len(staged) > maxDaemonBody {
		staged, err = f.rewriteSources(body, false)
	}
	if err == nil && len(staged) > maxDaemonBody {
		return nil, badScript("The test scripts and their names come to more than 1 MiB", "Run them in several smaller suites.")
	}
	return staged, err
}

// rewriteSources finds the scripts at any depth, since a batch step has flags too.
// With keepNames, included files also keep their first names, by which a flow
// with an absolute path looks them up.
func (f *Forwarder) rewriteSources(body []byte, keepNames bool) ([]byte, error) {
	var out bytes.Buffer
	decoder := jsontext.NewDecoder(bytes.NewBuffer(body), jsontext.AllowInvalidUTF8(true))
	encoder := jsontext.NewEncoder(&out, jsontext.AllowInvalidUTF8(true))
	for {
		token, err := decoder.ReadToken()
		if errors.Is(err, io.EOF) {
			return out.Bytes(), nil
		}
		if err == nil {
			err = encoder.WriteToken(token)
		}
		if err != nil {
			return nil, err
		}
		if kind, count := decoder.StackIndex(decoder.StackDepth()); kind != '{' || count%2 == 0 || token.String() != sourcesName {
			continue
		}
		var scripts []script
		if json.UnmarshalDecode(decoder, &scripts) != nil {
			return nil, badScript(sourcesName+" must be a list of scripts, each with an entry and its files", "Send the tests with 'agent-device test'.")
		}
		for i := range scripts {
			if scripts[i], err = f.stage(scripts[i], keepNames); err != nil {
				return nil, err
			}
		}
		if err := json.MarshalEncode(encoder, scripts); err != nil {
			return nil, err
		}
	}
}

func (f *Forwarder) stage(sent script, keepNames bool) (script, error) {
	text, ok := sent.Files[sent.Entry]
	if !ok {
		return script{}, badScript(fmt.Sprintf("The text of the script %q was not sent", sent.Entry), "Put it in files, under the entry's name.")
	}
	stagedPath := func(name string) string { return filepath.Join(f.daemon.Dir(), scriptsDir, name) }
	staged := script{Entry: stagedPath(sent.Entry), Files: map[string]string{}}
	if keepNames && len(sent.Files) > 1 {
		maps.Copy(staged.Files, sent.Files)
	}
	for name, text := range sent.Files {
		if path.Clean("/"+name) == "/" || strings.ContainsRune(name, 0) || slices.Contains(strings.Split(name, "/"), "..") {
			return script{}, badScript(fmt.Sprintf("A script cannot be named %q", name), "Name it by its full path, without '..'.")
		}
		staged.Files[stagedPath(name)] = text
	}
	// Only the entry is read from disk.
	name := filepath.Join(scriptsDir, sent.Entry)
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.root.MkdirAll(filepath.Dir(name), 0o700); err != nil {
		return script{}, err
	}
	return staged, f.root.WriteFile(name, []byte(text), 0o600)
}

func badScript(message, hint string) error {
	return &protocol.Error{Code: protocol.CodeInvalidArgs, Message: message, Hint: hint}
}
