// Package mask replaces a host's private strings in what is sent to a tenant.
package mask

import (
	"bytes"
	"cmp"
	"io"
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
}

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
	// next holds each rule's next match, so that no rule reads a byte twice.
	next := make([]int, 0, 32)
	for _, r := range m.rules {
		next = append(next, indexFrom(text, 0, r.old))
	}
	out, done, limit := (*scratch)[:0], 0, len(text)
	if !final {
		limit = m.undecided(text, 0)
	}
	for len(next) > 0 {
		at := slices.Min(next)
		if at >= limit {
			break
		}
		r := m.rules[slices.Index(next, at)]
		out = append(append(out, text[done:at]...), r.new...)
		done = at + len(r.old)
		if done > limit {
			limit = m.undecided(text, done)
		}
		for i := range next {
			if next[i] < done {
				next[i] = indexFrom(text, done, m.rules[i].old)
			}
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

// indexFrom returns len(text) if there is no match.
func indexFrom(text []byte, start int, old []byte) int {
	if i := bytes.Index(text[start:], old); i >= 0 {
		return start + i
	}
	return len(text)
}
