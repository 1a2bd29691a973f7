package gateway

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/refusal"
)

// A takeover keeps its lease from expiring, so even one that names no TTL ends.
const (
	defaultHoldTTL = 10 * time.Minute
	minHoldTTL     = time.Second
	maxHoldTTL     = 24 * time.Hour
	maxHoldReason  = 512
)

type wireHold struct {
	ID    string `json:"id"`
	Scope struct {
		Backend   string `json:"backend"`
		Provider  string `json:"leaseProvider,omitzero"`
		DeviceKey string `json:"deviceKey"`
	} `json:"scope"`
	Reason    string `json:"reason,omitzero"`
	State     string `json:"state"`
	CreatedAt int64  `json:"createdAt"`
	UpdatedAt int64  `json:"updatedAt"`
	ExpiresAt int64  `json:"expiresAt"`
}

func describeHold(lease *leasing.Lease, h leasing.Hold) *wireHold {
	hold := &wireHold{
		ID: h.ID, Reason: h.Reason, State: "active",
		CreatedAt: h.CreatedAt.UnixMilli(), UpdatedAt: h.UpdatedAt.UnixMilli(), ExpiresAt: h.ExpiresAt.UnixMilli(),
	}
	hold.Scope.Backend, hold.Scope.Provider, hold.Scope.DeviceKey = cmp.Or(lease.Backend, defaultBackend), lease.Provider, lease.DeviceKey()
	return hold
}

// takeover serves human_control, with which a person pauses the lease's agent.
func (x *exchange) takeover(ctx context.Context) error {
	if _, err := x.config.Broker.Heartbeat(ctx, x.lease, 0); err != nil {
		return err
	}
	action, id := x.args[0], strings.Clone(strings.TrimSpace(x.args[1]))
	switch {
	case action == "list" && x.argCount == 1:
		var list struct {
			Holds []*wireHold `json:"holds"`
		}
		for _, hold := range x.lease.ActiveHolds(x.config.Broker.Now()) {
			list.Holds = append(list.Holds, describeHold(x.lease, hold))
		}
		return x.answer(list)
	case action == "put" && x.argCount == 3 && protocol.ValidName(id):
		return x.putHold(ctx, id)
	case action == "remove" && x.argCount == 2 && protocol.ValidName(id):
		hold, found, err := x.config.Broker.RemoveHold(ctx, x.lease, id)
		if err != nil {
			return err
		}
		removed := struct {
			Released bool      `json:"released"`
			Hold     *wireHold `json:"hold,omitzero"`
		}{Released: found}
		if found {
			removed.Hold = describeHold(x.lease, hold)
		}
		return x.answer(removed)
	}
	return refusal.Invalid(reasonBadParams, "human_control requires list, put <id> <payload>, or remove <id>.", "An id is "+protocol.NameRule+".")
}

func (x *exchange) putHold(ctx context.Context, id string) error {
	payload := struct {
		Reason string `json:"reason"`
		TTL    int64  `json:"ttlMs"`
	}{TTL: defaultHoldTTL.Milliseconds()}
	err := json.Unmarshal([]byte(x.args[2]), &payload)
	if err != nil || payload.TTL < minHoldTTL.Milliseconds() || payload.TTL > maxHoldTTL.Milliseconds() || len([]rune(payload.Reason)) > maxHoldReason {
		return refusal.Invalid(reasonBadParams, "The takeover's payload is not valid.",
			"Send a JSON object with ttlMs between 1000 and 86400000, and a reason of at most 512 characters. Both are optional.")
	}
	// The person is at this device, so the lease must not move to another.
	lease, err := x.config.Broker.Bind(ctx, x.lease, leasing.Selector{}, 0)
	if err != nil {
		return err
	}
	hold, err := x.config.Broker.PutHold(ctx, lease, id, strings.TrimSpace(payload.Reason), time.Duration(payload.TTL)*time.Millisecond)
	if err != nil {
		return err
	}
	return x.answer(struct {
		Hold  *wireHold `json:"hold"`
		State string    `json:"state"`
	}{describeHold(lease, hold), "active"})
}
