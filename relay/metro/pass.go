package metro

import (
	"encoding/base64"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
)

const (
	// passLife is short because addresses end up in proxies' logs. A companion
	// registers anew before each dial.
	passLife    = time.Minute
	passPurpose = "metro companion"
)

// pass admits a companion, which dials its websocket without a token. It holds no secret.
type pass struct {
	// Lease is the lease's handle.
	Lease string `json:"lease"`
	// TokenID names the token that registered. Revoking it closes the websocket.
	TokenID string `json:"token"`
	// Until is in Unix seconds.
	Until int64 `json:"until"`
}

func (p pass) sign(authority *auth.Authority) string {
	claims, _ := json.Marshal(p) // strings of our own and a number
	text := base64.RawURLEncoding.EncodeToString(claims)
	return text + "." + authority.Sign(passPurpose, text)
}

func checkPass(authority *auth.Authority, signed string, now time.Time) (p pass, err error) {
	text, signature, _ := strings.Cut(signed, ".")
	claims, _ := base64.RawURLEncoding.DecodeString(text) // what has our signature is well formed
	if !authority.Verify(passPurpose, text, signature) || json.Unmarshal(claims, &p) != nil || now.Unix() > p.Until || authority.Revoked(p.TokenID) {
		return p, &protocol.Error{
			Code: protocol.CodeUnauthorized, Reason: "METRO_ADDRESS_INVALID",
			Message: "This websocket address is not valid, or has expired", Hint: "Register the companion again.",
		}
	}
	return p, nil
}
