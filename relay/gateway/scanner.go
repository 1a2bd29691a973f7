package gateway

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// scanner walks a JSON text once. It refuses duplicate names, which JavaScript and
// Go read differently. Everything it returns is a part of text, so that reading
// allocates nothing; after a failure it returns only zero values.
type scanner struct {
	decoder *jsontext.Decoder
	buffer  *bytes.Buffer
	text    string
	err     error
}

// value is the text of one JSON value.
type value string

var errTooDeep = fmt.Errorf("it is nested more than %d levels deep", maxDepth)

func (s *scanner) start(text []byte) {
	if s.decoder == nil {
		s.decoder, s.buffer = new(jsontext.Decoder), new(bytes.Buffer)
	}
	// The decoder reads a bytes.Buffer in place. JavaScript's strings may hold
	// half a surrogate pair, which to Go is invalid.
	*s.buffer = *bytes.NewBuffer(text)
	s.decoder.Reset(s.buffer, jsontext.AllowInvalidUTF8(true))
	s.text, s.err = string(text), nil
}

// finish checks that nothing follows the text's one value.
func (s *scanner) finish() error {
	if s.err == nil && strings.TrimLeft(s.text[s.offset():], " \t\r\n") != "" {
		s.err = errors.New("more follows the first JSON value")
	}
	if errors.Is(s.err, io.EOF) {
		s.err = io.ErrUnexpectedEOF
	}
	return s.err
}

func (s *scanner) offset() int { return int(s.decoder.InputOffset()) }

func (s *scanner) peek() jsontext.Kind {
	if s.err != nil {
		return 0
	}
	return s.decoder.PeekKind()
}

func (s *scanner) token() {
	if s.err == nil {
		_, s.err = s.decoder.ReadToken()
	}
	if s.err == nil && s.decoder.StackDepth() > maxDepth {
		s.err = errTooDeep
	}
}

// enter steps into the next value if it opens with kind.
func (s *scanner) enter(kind jsontext.Kind) bool {
	if s.peek() != kind {
		return false
	}
	s.token()
	return s.err == nil
}

// more reports whether the object or array goes on, and otherwise steps out of it.
func (s *scanner) more() bool {
	if kind := s.peek(); kind == '}' || kind == ']' {
		s.token()
		return false
	}
	return s.err == nil
}

// next returns the next name or value, whole.
func (s *scanner) next() value {
	if kind := s.peek(); kind == '{' || kind == '[' {
		s.token()
		start := s.offset() - 1
		for s.more() {
			s.next()
		}
		return s.since(start)
	}
	if s.err != nil {
		return ""
	}
	var raw jsontext.Value
	raw, s.err = s.decoder.ReadValue()
	return s.since(s.offset() - len(raw))
}

func (s *scanner) since(start int) value {
	if s.err != nil {
		return ""
	}
	return value(s.text[start:s.offset()])
}

func (v value) isString() bool { return v != "" && v[0] == '"' }

// absent reports whether the value is as good as none.
func (v value) absent() bool { return v == "" || v == "null" }

// on reports whether a flag with this value asks for anything.
func (v value) on() bool { return !v.absent() && v != "false" }

// str returns a string's text, and "" for any other value.
func (v value) str() string {
	if !v.isString() {
		return ""
	}
	if strings.IndexByte(string(v), '\\') < 0 {
		return string(v[1 : len(v)-1])
	}
	text, _ := jsontext.AppendUnquote(nil, []byte(v)) // what is invalid is replaced, and reported
	return string(text)
}

// members collects the members of a JSON object, each with a comma after it.
type members []byte

func (m *members) add(name, v value) {
	*m = append(append(append(append(*m, name...), ':'), v...), ',')
}

func (m *members) addString(name value, text string) {
	*m = append(appendQuoted(append(append(*m, name...), ':'), text), ',')
}

func (m *members) addObject(name value, object members) {
	*m = append(append(append(*m, name...), ":{"...), object...)
	m.end('}')
}

// end closes an object or array, in place of its last comma.
func (m *members) end(bracket byte) { *m = append(bytes.TrimSuffix(*m, []byte(",")), bracket, ',') }

func appendQuoted(to []byte, text string) []byte {
	to, _ = jsontext.AppendQuote(to, text) // what is invalid is replaced, and reported
	return to
}
