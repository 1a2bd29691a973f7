// Package mask replaces a host's private strings in what is sent to a tenant.
package mask

import (
	"bytes"
	"cmp"
	"io"
	"math"
	"slices"
	"sync"
)

// Rule replaces every Old with New. A rule with an empty Old is ignored.
type Rule struct{ Old, New string }

// Masker applies rules from left to right, the longest first where several
// match. Replaced text is not searched again. It is safe for concurrent use.
type Masker struct {
	// rules are sorted by falling length.
	rules []rule
	// The search is Wu and Manber's: it slides a window as wide as the shortest
	// rule, and the window's last two bytes say how far the next match is at least.
	last, beforeLast int
	skips            [1 << 12]uint8
}

func pair(a, b byte) uint { return (uint(a)<<5 ^ uint(b)) % (1 << 12) }

type rule struct{ old, new []byte }

// New returns a Masker for the rules.
func New(rules ...Rule) *Masker {
	m := &Masker{}
	for _, r := range rules {
		if r.Old != "" {
			m.rules = append(m.rules, rule{[]byte(r.Old), []byte(r.New)})
		}
	}
	slices.SortStableFunc(m.rules, func(a, b rule) int { return cmp.Compare(len(b.old), len(a.old)) })
	window := math.MaxUint8
	for _, r := range m.rules {
		window = min(window, len(r.old))
	}
	m.last, m.beforeLast = window-1, max(window-2, 0)
	for i := range m.skips {
		m.skips[i] = uint8(m.beforeLast + 1)
	}
	for _, r := range m.rules {
		for skip := range m.beforeLast + 1 {
			i := pair(r.old[m.beforeLast-skip], r.old[m.last-skip])
			m.skips[i] = min(m.skips[i], uint8(skip))
		}
	}
	return m
}

// String masks a whole text.
func (m *Masker) String(text string) string {
	var scratch []byte
	masked, _ := m.apply(&scratch, []byte(text), true)
	return string(masked)
}

type buffers struct {
	in      [64 << 10]byte
	scratch []byte
}

var bufferPool = sync.Pool{New: func() any { return new(buffers) }}

// Copy masks src into dst. Each read is written at once, but for an ending that
// may be the start of a match, so a finished line is never held back.
func (m *Masker) Copy(dst io.Writer, src io.Reader) error {
	b := bufferPool.Get().(*buffers)
	defer bufferPool.Put(b)
	for held := 0; ; {
		n, err := src.Read(b.in[held:])
		masked, rest := m.apply(&b.scratch, b.in[:held+n], err == io.EOF)
		if len(masked) > 0 {
			if _, err := dst.Write(masked); err != nil {
				return err
			}
		}
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
		held = copy(b.in[:], rest)
	}
}

// apply masks text up to rest, which cannot be decided without what follows.
// The result is part of text if nothing matched, and in scratch otherwise.
func (m *Masker) apply(scratch *[]byte, text []byte, final bool) (masked, rest []byte) {
	out, done, limit := (*scratch)[:0], 0, len(text)
	if !final {
		limit = m.undecided(text, 0)
	}
	for at, r := m.find(text, 0); r != nil && at < limit; at, r = m.find(text, done) {
		out = append(append(out, text[done:at]...), r.new...)
		if done = at + len(r.old); done > limit {
			limit = m.undecided(text, done)
		}
	}
	if done == 0 {
		return text[:limit], text[limit:]
	}
	*scratch = append(out, text[done:limit]...)
	return *scratch, text[limit:]
}

// undecided returns the first place, from start on, where a match may begin that
// text is too short to hold.
func (m *Masker) undecided(text []byte, start int) int {
	first := len(text)
	for _, r := range m.rules {
		for at := max(start, len(text)-len(r.old)+1); at < first; at++ {
			if text[at] == r.old[0] && bytes.HasPrefix(r.old, text[at:]) {
				first = at
			}
		}
	}
	return first
}

// find returns the first match from at on, or a nil rule.
func (m *Masker) find(text []byte, at int) (int, *rule) {
	for at+m.last < len(text) {
		if skip := m.skips[pair(text[at+m.beforeLast], text[at+m.last])]; skip > 0 {
			at += int(skip)
			continue
		}
		for i := range m.rules {
			if r := &m.rules[i]; r.old[0] == text[at] && bytes.HasPrefix(text[at:], r.old) {
				return at, r
			}
		}
		at++
	}
	return 0, nil
}
