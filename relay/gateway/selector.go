package gateway

import (
	"fmt"
	"strings"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/refusal"
)

// readSelector reads key if it chooses a device. None is passed on: a serial means
// something only on one host, and a daemon has only its lease's device.
func (r *request) readSelector(key string) bool {
	s := &r.selector
	switch key {
	case "platform":
		r.choose(&s.Platform, platformOf(r.word(key)), key)
	case "target", "deviceTarget":
		r.choose(&s.Target, r.word(key), key)
	case "device":
		r.choose(&s.Name, r.word(key), key)
	case "udid", "serial":
		r.choose(&s.ID, r.word(key), key)
	case "osVersion":
		r.choose(&s.OS, r.word(key), key)
	case "imageTag":
		r.choose(&s.ImageTag, r.word(key), key)
	case "physical":
		v := r.next()
		if s.Physical = s.Physical || v == "true"; v.on() && v != "true" {
			r.invalid(key, "true or false")
		}
	default:
		return false
	}
	return true
}

// choose narrows the selector.
func (r *request) choose(chosen *string, stated, what string) {
	if *chosen == "" {
		*chosen = stated
	} else if stated != "" && !strings.EqualFold(stated, *chosen) {
		r.refuse(errTwoDevices(what, *chosen, stated))
	}
}

func errTwoDevices(what, one, other string) *protocol.Error {
	return &protocol.Error{
		Code: protocol.CodeUnauthorized, Reason: refusal.ReasonLeasePinned,
		Message: fmt.Sprintf("The request selects both %.64q and %.64q as its %s, but a lease has one device", one, other, what),
		Hint:    "Select one device. For two, use two sessions or connections, each with its own lease.",
	}
}

// readHostLabels takes {"key":"value"}, or "key=value" pairs joined by commas.
func (r *request) readHostLabels() {
	if r.peek() != '{' {
		r.selector.HostLabels = r.word("hostLabels")
		return
	}
	labels := map[string]string{}
	for name := range r.object("hostLabels") {
		key, label := name.str(), r.string("each of hostLabels")
		if strings.ContainsAny(key, ",=") || strings.Contains(label, ",") {
			r.invalid("each of hostLabels", "free of commas")
		}
		labels[key] = label
	}
	r.selector.HostLabels = leasing.JoinLabels(labels)
}

func platformOf(stated string) string {
	if stated = strings.ToLower(stated); stated == "apple" {
		return leasing.PlatformIOS
	}
	return stated
}

// wanted is the device that a command needs. pinned says that its lease cannot move.
func (r *request) wanted(pinned bool) (leasing.Selector, error) {
	wanted, lock := r.selector, platformOf(r.lockPlatform)
	conflict := lock != "" && wanted.Platform != "" && wanted.Platform != lock
	switch {
	case r.stripsConflicts && (conflict || pinned):
		wanted = leasing.Selector{}
	case conflict:
		return wanted, refusal.Invalid("SESSION_LOCK_CONFLICT",
			fmt.Sprintf("The session is locked to %.64s, but the request selects %.64s", lock, wanted.Platform), "Drop --platform, or use another session.")
	}
	if lock != "" {
		wanted.Platform = lock
	}
	if !pinned {
		wanted = detached(wanted)
	}
	return wanted, nil
}

// detached copies a selector out of the request's text, which a lease must not keep.
func detached(s leasing.Selector) leasing.Selector {
	for _, field := range []*string{&s.Platform, &s.Target, &s.Name, &s.ID, &s.OS, &s.ImageTag, &s.HostLabels, &s.PreferID} {
		*field = strings.Clone(*field)
	}
	return s
}
