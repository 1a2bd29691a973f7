package refusal

import (
	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay/auth"
)

// Event is the history's line for a refused request. The caller may be unknown.
func Event(caller auth.Principal, err error, requestID string) leasing.Event {
	event := leasing.Event{Kind: leasing.EventRefused, Actor: "anonymous", Reason: Of(err).Reason, Detail: "request " + requestID}
	if caller.TokenID != "" {
		event.Actor, event.Tenant = caller.Actor(), caller.Tenant
	}
	return event
}
