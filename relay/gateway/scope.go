package gateway

import (
	"cmp"
	"slices"
	"strings"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/refusal"
)

// scope is whose the request says it is, wherever it says so.
type scope struct {
	// tenants can differ and still be right: the CLI's placeholder is one.
	tenants                              [2]string
	run, leaseID                         string
	provider, backend, client, deviceKey string
	isolated                             bool
}

// readScope reads key if it says whose the request is. None of this is passed on.
func (r *request) readScope(key string) bool {
	switch key {
	case "tenant", "tenantId":
		r.stateTenant(r.word(key))
	case "runId":
		r.agree(&r.run, r.word(key), "run")
	case "leaseId":
		r.agree(&r.leaseID, strings.ToLower(r.word(key)), "lease")
	case "sessionIsolation":
		r.isolated = strings.EqualFold(r.word(key), "tenant") || r.isolated
	case "leaseProvider", "provider":
		r.provider = cmp.Or(r.provider, r.word(key))
	case "leaseBackend":
		r.backend = cmp.Or(r.backend, r.word(key))
	case "clientId":
		r.client = cmp.Or(r.client, r.word(key))
	case "deviceKey":
		r.deviceKey = cmp.Or(r.deviceKey, r.word(key))
	default:
		return false
	}
	return true
}

func (r *request) stateTenant(tenant string) {
	switch {
	case slices.Contains(r.tenants[:], tenant):
	case r.tenants[0] == "":
		r.tenants[0] = tenant
	default:
		r.agree(&r.tenants[1], tenant, "tenant")
	}
}

func (r *request) agree(known *string, stated, what string) {
	if *known == "" {
		*known = stated
	} else if stated != "" && stated != *known {
		r.refuse(&protocol.Error{
			Code: protocol.CodeUnauthorized, Reason: refusal.ReasonScopeMismatch,
			Message: "The request names more than one " + what, Hint: "State the same " + what + " in params, meta, flags and every step.",
		})
	}
}
