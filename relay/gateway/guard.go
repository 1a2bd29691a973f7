package gateway

import (
	"bytes"
	"errors"
	"io"
	"net/http"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
)

// How a daemon begins its lines and its envelopes.
const (
	progressPrefix = `{"type":"progress",`
	responsePrefix = `{"type":"response","response":`
	envelopePrefix = `{"jsonrpc":"2.0",`
)

// guard checks one reply. The client downloads each artifact of a reply to the
// path that the reply names, so no such path may be of the host's choosing.
type guard struct {
	lease   *leasing.Lease
	signer  *auth.Authority
	command protocol.Command
	// asked is where the caller wants the file of the command's ArtifactField.
	asked string
	// ticket is the last one that was verified, and signed the path in it.
	ticket, signed string
	// forged is set by a ticket that is not ours, after which none is looked at.
	forged bool
}

func errHostReply(problem string) error {
	return &protocol.Error{
		Status: http.StatusBadGateway, Code: protocol.CodeCommandFailed, Reason: "HOST_REPLY_INVALID",
		Message: "The host's reply was withheld, because " + problem,
		Hint:    "The command may have run. Look at the device before you repeat it, and tell the pool's admin.",
	}
}

// inert reports whether text, however it is parsed, has nothing to check or
// restore. A name is spelled either outright or with a \u escape of a letter,
// and JavaScript itself escapes only control characters so.
func (g *guard) inert(text []byte) bool {
	// The needles begin with bytes that are rare in JSON, which makes the search fast.
	if bytes.Contains(text, []byte("factId")) || bytes.Contains(text, []byte("Record")) && bytes.Contains(text, []byte("diagnosticsRecord")) ||
		bytes.Contains(text, []byte(g.lease.Handle)) {
		return false
	}
	for {
		var found bool
		if _, text, found = bytes.Cut(text, []byte(`\u00`)); !found {
			return true
		}
		if len(text) > 0 && text[0] >= '4' && text[0] <= '7' {
			return false
		}
	}
}

// checkLine sorts a line of a stream into checked progress or an unchecked envelope.
func (g *guard) checkLine(line []byte) (progress, envelope []byte, err error) {
	if len(line) == 0 {
		return nil, nil, nil
	}
	if inner, ok := bytes.CutPrefix(line, []byte(responsePrefix)); ok && bytes.HasSuffix(inner, []byte("}}")) {
		return nil, inner[:len(inner)-1], nil
	}
	// A second "type" could make this an answer, whose path must be the one asked for.
	if g.asked == "" && bytes.HasPrefix(line, []byte(progressPrefix)) && g.inert(line) {
		return line, nil, nil
	}
	var parts struct {
		Type     string         `json:"type"`
		Response jsontext.Value `json:"response"`
	}
	switch err := json.Unmarshal(line, &parts, jsontext.AllowInvalidUTF8(true)); {
	case err == nil && parts.Type == "progress":
		progress, err = g.rewrite(line)
		return progress, nil, err
	case err == nil && parts.Type == "response" && parts.Response != nil:
		return nil, parts.Response, nil
	}
	return nil, nil, errHostReply("a line of it is neither progress nor an answer")
}

// checkAnswer returns the envelope for the caller, on one line, and whether it is
// an error. Most answers, and nearly all large ones, are only searched.
func (g *guard) checkAnswer(envelope []byte) (checked []byte, failed bool, err error) {
	envelope = bytes.TrimSpace(envelope)
	if g.asked == "" && g.command.Name != protocol.CommandArtifacts && looksSuccessful(envelope) && g.inert(envelope) {
		return envelope, false, nil
	}
	if checked, err = g.rewrite(envelope); err != nil {
		return nil, false, err
	}
	failed = gjson.GetBytes(checked, "error").IsObject()
	if !failed && !gjson.GetBytes(checked, "result").IsObject() {
		return nil, false, errHostReply("it is no JSON-RPC answer")
	}
	// The client goes on to read the screenshot at this path, whether or not it downloaded one.
	if !failed && g.asked != "" && g.command.ArtifactField == "path" {
		if checked, err = protocol.SetMember(checked, g.asked, "result", "data", "path"); err != nil {
			return nil, false, errHostReply("its answer has the wrong shape")
		}
	}
	return checked, failed, nil
}

func looksSuccessful(envelope []byte) bool {
	const head = 320 // room for an id
	return bytes.HasPrefix(envelope, []byte(envelopePrefix)) && bytes.HasSuffix(envelope, []byte("}}")) &&
		bytes.Contains(envelope[:min(len(envelope), head)], []byte(`,"result":{`)) && bytes.IndexByte(envelope, '\n') < 0
}

// rewrite copies a JSON value with its artifacts made safe, its ids routable and
// the caller's own names in place of the daemon's. Duplicate names are refused.
func (g *guard) rewrite(text []byte) ([]byte, error) {
	var out bytes.Buffer
	out.Grow(len(text) + 256)
	decoder := jsontext.NewDecoder(bytes.NewBuffer(text), jsontext.AllowInvalidUTF8(true))
	encoder := jsontext.NewEncoder(&out, jsontext.AllowInvalidUTF8(true), jsontext.PreserveRawStrings(true))
	err := g.copyToken(encoder, decoder)
	for err == nil && decoder.StackDepth() > 0 {
		err = g.copyToken(encoder, decoder)
	}
	if _, after := decoder.ReadToken(); err != nil || !errors.Is(after, io.EOF) {
		return nil, errHostReply("it is not well-formed, or can be read in two ways")
	}
	return bytes.TrimSpace(out.Bytes()), nil
}

func (g *guard) copyToken(to *jsontext.Encoder, from *jsontext.Decoder) error {
	token, err := from.ReadToken()
	if err != nil {
		return err
	}
	if token.Kind() != '"' {
		return to.WriteToken(token)
	}
	text := token.String()
	if within, count := from.StackIndex(from.StackDepth()); within != '{' || count%2 == 0 {
		// Only values are restored: a name that changed could become one that matters.
		if restored := g.restore(text); restored != text {
			token = jsontext.String(restored)
		}
		return to.WriteToken(token)
	}
	if err := to.WriteToken(token); err != nil {
		return err
	}
	switch {
	case text == "artifacts" && from.PeekKind() == '[':
		return replace(to, from, g.checkArtifacts)
	case text == "diagnosticsRecord" && from.PeekKind() == '{':
		return replace(to, from, g.routeDiagnostics)
	}
	return nil
}

// replace copies the next value by way of a T, which change may alter.
func replace[T any](to *jsontext.Encoder, from *jsontext.Decoder, change func(*T) error) error {
	var decoded T
	if err := json.UnmarshalDecode(from, &decoded); err != nil {
		return err
	}
	if err := change(&decoded); err != nil {
		return err
	}
	return json.MarshalEncode(to, &decoded)
}

type diagnosticsRecord struct {
	Session   string `json:"session"`
	RequestID string `json:"requestId"`
}

func (g *guard) routeDiagnostics(record *diagnosticsRecord) error {
	record.Session = protocol.Routed(g.lease.Handle, record.Session)
	return nil
}

// restore returns the caller's own name or path for the one that the daemon was given.
func (g *guard) restore(text string) string {
	if len(text) <= protocol.HandleLength {
		return text
	}
	switch scope := protocol.DaemonScopeOf(g.lease.Handle); text {
	case scope.Tenant:
		return g.lease.Tenant
	case scope.Run:
		return g.lease.Run
	case scope.LeaseID:
		return g.lease.ID
	}
	if before, after, asked, ok := g.cutTicket(text); ok {
		dir, _ := splitPath(asked)
		return before + dir + after
	}
	return text
}
