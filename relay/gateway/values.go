package gateway

import (
	"cmp"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/refusal"
)

// object yields the names in the next value, each of whose values must be read.
// Null counts as an empty object.
func (r *request) object(what string) func(yield func(value) bool) {
	return func(yield func(value) bool) {
		if !r.enter('{') {
			if !r.next().absent() {
				r.invalid(what, "an object")
			}
			return
		}
		for r.more() && yield(r.next()) {
		}
	}
}

// string reads a string, or null as an empty one.
func (r *request) string(what string) string {
	v := r.next()
	if !v.isString() && !v.absent() {
		r.invalid(what, "a string")
	}
	return v.str()
}

// word reads a string without the space around it.
func (r *request) word(what string) string { return strings.TrimSpace(r.string(what)) }

func (r *request) label(what string) string {
	label := r.string(what)
	if len(label) > maxLabel {
		r.invalid(what, fmt.Sprintf("at most %d bytes long", maxLabel))
	}
	return label
}

// duration converts a number of milliseconds, and reports whether v is one.
func (r *request) duration(what string, v value) (time.Duration, bool) {
	if v.absent() {
		return 0, false
	}
	ms, err := strconv.ParseFloat(string(v), 64)
	if err != nil || ms != math.Trunc(ms) {
		r.invalid(what, "a whole number of milliseconds")
		return 0, false
	}
	const farthest = 1e12 // beyond every limit, and within a Duration
	return time.Duration(max(-farthest, min(ms, farthest))) * time.Millisecond, true
}

func (r *request) refuse(reason *protocol.Error) { r.refused = cmp.Or(r.refused, reason) }

func (r *request) invalid(what, want string) {
	if r.refused == nil {
		r.refused = refusal.Invalid(reasonBadParams, "Invalid params: "+what+" must be "+want, "Correct the request and send it again.")
	}
}
