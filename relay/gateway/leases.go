package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/refusal"
)

// How long a request waits in the queue unless it says: a little less than its
// client will, so that the user reads why and not just that time ran out.
const (
	allocateWait = 300 * time.Second
	// oldClientWait is for CLIs before 0.21, which give every call 90 s.
	oldClientWait = 80 * time.Second
	commandWait   = 60 * time.Second
)

const (
	// defaultBackend is only a label: a daemon gives it to a lease of any device.
	defaultBackend = "ios-simulator"
	providerProxy  = "proxy"
)

// wireLease is a lease as agent-device knows it. Times are epoch milliseconds.
type wireLease struct {
	LeaseID     string     `json:"leaseId"`
	TenantID    string     `json:"tenantId"`
	RunID       string     `json:"runId"`
	Backend     string     `json:"backend"`
	Provider    string     `json:"leaseProvider,omitzero"`
	ClientID    string     `json:"clientId,omitzero"`
	DeviceKey   string     `json:"deviceKey"`
	Device      wireDevice `json:"device"`
	CreatedAt   int64      `json:"createdAt"`
	HeartbeatAt int64      `json:"heartbeatAt"`
	ExpiresAt   int64      `json:"expiresAt"`
}

// wireDevice confirms a request by spec, which the client gives up if a field is empty.
type wireDevice struct {
	Model     string `json:"model"`
	OSVersion string `json:"osVersion"`
	ImageTag  string `json:"imageTag,omitzero"`
	Physical  bool   `json:"physical"`
}

func describeLease(l *leasing.Lease) wireLease {
	os := cmp.Or(l.Offer.OSVersion, "unknown")
	if l.Offer.APILevel > 0 {
		os = strconv.Itoa(l.Offer.APILevel)
	}
	return wireLease{
		LeaseID: l.ID, TenantID: l.Tenant, RunID: l.Run, Backend: cmp.Or(l.Backend, defaultBackend),
		Provider: l.Provider, ClientID: l.Client, DeviceKey: l.DeviceKey(),
		Device:    wireDevice{Model: cmp.Or(l.Offer.Model, l.Offer.Name), OSVersion: os, ImageTag: l.Offer.ImageTag, Physical: !l.Offer.Virtual()},
		CreatedAt: l.GrantedAt.UnixMilli(), HeartbeatAt: l.RenewedAt.UnixMilli(), ExpiresAt: l.ExpiresAt().UnixMilli(),
	}
}

func (x *exchange) allocate(ctx context.Context) error {
	wait := allocateWait
	if x.hasSession && x.selector.Platform == "" {
		wait = oldClientWait
	}
	request, err := x.leaseRequest(ctx)
	if err != nil {
		return err
	}
	reused, err := x.obtain(ctx, request, x.waitOr(wait))
	if err != nil {
		return err
	}
	return x.answer(struct {
		Lease  wireLease `json:"lease"`
		Reused bool      `json:"reused"`
	}{describeLease(x.lease), reused})
}

// obtain waits for a lease.
func (x *exchange) obtain(ctx context.Context, request leasing.Request, wait time.Duration) (reused bool, err error) {
	x.out.keepAlive(x.progress)
	x.lease, reused, err = x.config.Broker.Allocate(ctx, request, wait)
	return reused, err
}

func (x *exchange) leaseRequest(ctx context.Context) (request leasing.Request, err error) {
	if err := x.checkHolder(); err != nil {
		return request, err
	}
	if err := x.selectByBackend(); err != nil {
		return request, err
	}
	if err := x.selectByKey(); err != nil {
		return request, err
	}
	if x.refused != nil {
		return request, x.refused
	}
	request = leasing.Request{
		Holder: leasing.Holder{
			Tenant: x.caller.Tenant, Run: strings.Clone(x.run), TokenID: x.caller.TokenID,
			Client: strings.Clone(x.client), Provider: strings.Clone(x.provider), Backend: strings.Clone(x.backend),
		},
		Selector: detached(x.selector), ProposedID: strings.Clone(x.leaseID), TTL: x.ttl,
		EndsOnClose: x.provider == providerProxy && !x.retainOnClose,
	}
	// A CI job's token shares its tenant and perhaps its run with others, but no lease.
	job := ""
	if x.caller.Job {
		job = x.caller.TokenID
		if _, err := refusal.Owned(ctx, x.config.Broker, x.caller, x.leaseID, ""); err != nil && refusal.Of(err).Reason != refusal.ReasonLeaseNotFound {
			request.ProposedID = ""
		}
	}
	// The CLI never repeats an allocate, and identical sandboxes must not share a device.
	if !x.hasSession && x.leaseID == "" {
		s := x.selector
		request.RepeatKey = leasing.RepeatKey("repeat", job, x.run, cmp.Or(x.backend, defaultBackend), x.provider, x.client, s.String(), s.PreferID)
	}
	return request, nil
}

func (x *exchange) checkHolder() error {
	hint := "Use " + protocol.NameRule + "."
	switch id := x.leaseID; {
	case x.caller.Tenant == "":
		return refusal.Invalid(reasonScopeMissing, "Invalid tenant id: this token belongs to no tenant, so the request must name one.", "Pass tenantId. "+hint)
	case x.run == "":
		return refusal.Invalid(reasonScopeMissing, "Invalid run id: the request names none.", "Pass runId. "+hint)
	case !protocol.ValidName(x.run):
		return refusal.Invalid(reasonBadParams, "Invalid run id.", hint)
	case x.client != "" && !protocol.ValidName(x.client):
		return refusal.Invalid(reasonBadParams, "Invalid client id.", hint)
	case id != "" && (len(id) < 16 || len(id) > 128 || strings.Trim(id, "0123456789abcdef") != ""):
		return refusal.Invalid(reasonBadParams, "Invalid lease id.", "Propose 16 to 128 hex digits, or leave leaseId out.")
	case x.provider != "" && x.provider != providerProxy && x.provider != "cloud":
		return &protocol.Error{
			Code: protocol.CodeUnsupported, Reason: "provider-not-registered",
			Message: fmt.Sprintf("The relay leases its own devices, and has no provider %.64q", x.provider), Hint: "Leave the provider out.",
		}
	}
	return nil
}

func (r *request) selectByBackend() error {
	r.backend = strings.ToLower(r.backend)
	switch r.backend {
	case "", defaultBackend:
	case "ios-instance", "android-instance", "harmonyos-instance":
		r.choose(&r.selector.Platform, strings.TrimSuffix(r.backend, "-instance"), "platform")
	default:
		return refusal.Invalid(reasonBadParams, fmt.Sprintf("Unsupported lease backend: %.64s", r.backend), "Use ios-instance or android-instance, or leave backend out.")
	}
	return nil
}

// selectByKey reads deviceKey. After a lease has ended, the CLI sends its key again
// unasked; that is only a preference, and the device may not even exist any more.
func (x *exchange) selectByKey() error {
	if x.deviceKey == "" {
		return nil
	}
	parts := strings.SplitN(x.deviceKey, ":", 3)
	if len(parts) < 3 || slices.Contains(parts, "") {
		return refusal.Invalid(reasonBadParams, "Invalid device key.", "Use <platform>:<target>:<id>, such as android:mobile:emulator-5554.")
	}
	s, id := &x.selector, parts[2]
	if s.ID == "" {
		if ended := x.config.Broker.EndedOn(x.caller.Tenant, x.run, x.deviceKey); ended != nil {
			s.PreferID = ended.Offer.ID
		} else if x.hasSession && s.Platform != "" && !x.offers(id) {
			s.PreferID = id
		} else {
			s.ID = id
		}
	}
	s.Platform, s.Target = cmp.Or(s.Platform, platformOf(parts[0])), cmp.Or(s.Target, parts[1])
	return nil
}

func (x *exchange) offers(id string) bool {
	return slices.ContainsFunc(x.config.Broker.Devices(x.caller.Tenant), func(d leasing.Device) bool { return d.ID == id })
}

func (x *exchange) heartbeat(ctx context.Context) error {
	if err := x.findLease(ctx); err != nil {
		return err
	}
	renewed, err := x.config.Broker.Heartbeat(ctx, x.lease, x.ttl)
	if err != nil {
		return err
	}
	return x.answer(struct {
		Lease wireLease `json:"lease"`
	}{describeLease(renewed)})
}

// release succeeds for a lease that is gone already, as a daemon's does.
func (x *exchange) release(ctx context.Context) error {
	var released bool
	err := x.findLease(ctx)
	if err == nil {
		released, err = x.config.Broker.End(ctx, x.lease.Handle, leasing.CauseReleased, x.caller.Actor())
	}
	if _, ended := errors.AsType[*leasing.EndedError](err); err != nil && !ended && refusal.Of(err).Reason != refusal.ReasonLeaseNotFound {
		return err
	}
	return x.answer(struct {
		Released bool `json:"released"`
	}{released})
}
