package gateway

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/refusal"
)

const reasonScopeMissing = "LEASE_SCOPE_REQUIRED"

// adoptTenant holds every tenant that the request states against the caller's.
func (x *exchange) adoptTenant() error {
	for _, stated := range x.tenants {
		tenant, err := x.caller.TenantFor(stated)
		if err != nil {
			return err
		}
		if tenant != x.caller.Tenant {
			x.caller.Tenant = strings.Clone(tenant)
		}
	}
	return nil
}

// admit finds the lease of a command. It leaves none for those that need none.
func (x *exchange) admit(ctx context.Context, deadline time.Time) error {
	stated := x.isolated || x.tenants[0] != "" || x.run != "" || x.leaseID != ""
	switch {
	case !stated && x.unscoped:
		return x.admitUnscoped(ctx, deadline)
	case !stated && !x.caller.AnyTenant:
		return x.admitImplicit(ctx, deadline)
	// A saved connection that has no lease yet, or a token that can have no implicit one.
	case x.leaseID == "" && x.needsNoLease() && (x.provider != "" || x.backend != "" || !stated):
		return nil
	}
	var missing []string
	if x.caller.Tenant == "" || (x.tenants[0] == "" && !x.caller.Attested && !x.caller.AnyTenant) {
		missing = append(missing, "tenant id")
	}
	if x.run == "" {
		missing = append(missing, "run id")
	}
	if x.leaseID == "" {
		missing = append(missing, "lease id")
	}
	if missing != nil {
		return refusal.Invalid(reasonScopeMissing, "tenant isolation requires "+strings.Join(missing, " and ")+".",
			"Pass --tenant, --run-id and --lease-id together, or let agent-device connect allocate the lease: for that, a profile needs \"platform\".")
	}
	return x.findLease(ctx)
}

func (r *request) needsNoLease() bool {
	switch r.command.Name {
	case protocol.CommandDevices, protocol.CommandSessionList, protocol.CommandArtifacts, protocol.CommandClose:
		return true
	}
	return false
}

// findLease finds the live lease that the request names.
func (x *exchange) findLease(ctx context.Context) (err error) {
	if x.leaseID == "" {
		return refusal.Invalid(reasonScopeMissing, "Invalid lease id.", "Pass the leaseId that allocate returned.")
	}
	if x.lease, err = refusal.Owned(ctx, x.config.Broker, x.caller, x.leaseID, x.run); err != nil {
		return err
	}
	if !x.lease.Live() {
		return &leasing.EndedError{Lease: x.lease}
	}
	return nil
}

// admitImplicit finds or makes the lease that is kept for the token and session.
func (x *exchange) admitImplicit(ctx context.Context, deadline time.Time) error {
	key := x.implicitKey()
	last, err := x.config.Broker.LeaseByRepeatKey(ctx, x.caller.Tenant, key)
	switch {
	case err != nil && !errors.Is(err, leasing.ErrNoLease):
		return err
	case err == nil && last.State == leasing.Active:
		x.lease = last
		return nil
	case err == nil && x.expectsLost(last):
		x.lease = last
		return &leasing.EndedError{Lease: last}
	case x.command.Is(protocol.Deviceless|protocol.AtRelay) || x.needsNoLease():
		return nil
	}
	wanted, err := x.wanted(false)
	if err != nil {
		return err
	}
	run := leasing.ImplicitRun(x.session)
	if !protocol.ValidName(run) {
		run = "session"
	}
	_, err = x.obtain(ctx, leasing.Request{
		Holder:   leasing.Holder{Tenant: x.caller.Tenant, Run: run, TokenID: x.caller.TokenID},
		Selector: wanted, RepeatKey: key, Implicit: true, EndsOnClose: true,
	}, time.Until(deadline))
	return err
}

// expectsLost reports whether the command would carry on a job whose device is gone.
func (r *request) expectsLost(last *leasing.Lease) bool {
	if !last.Used || !last.Cause.Unwilling() || r.command.Is(protocol.Starts|protocol.Deviceless) {
		return false
	}
	// Once the holder knows, these may begin the next job, or end this one.
	return !last.Told || !slices.Contains([]string{"replay", "boot", protocol.CommandTest, protocol.CommandBatch, protocol.CommandClose}, r.command.Name)
}

func (x *exchange) implicitKey() string {
	return leasing.ImplicitKey(x.caller.TokenID, x.session, x.config.Auth.ClientAddr(x.http).String())
}

// admitUnscoped finds the lease of a method that names none: the session's implicit
// one, or else the only one that the token has allocated.
func (x *exchange) admitUnscoped(ctx context.Context, deadline time.Time) error {
	var own []*leasing.Lease
	key := x.implicitKey()
	for _, lease := range x.config.Broker.LeasesOf(x.caller.Tenant) {
		if lease.RepeatKey == key {
			return x.admitImplicit(ctx, deadline)
		}
		if lease.TokenID == x.caller.TokenID && !lease.Implicit {
			own = append(own, lease)
		}
	}
	switch {
	case len(own) == 1:
		x.leaseID = own[0].ID
		return x.findLease(ctx)
	case len(own) == 0 && !x.caller.AnyTenant:
		return x.admitImplicit(ctx, deadline)
	}
	return refusal.Invalid(reasonScopeMissing, "This method names no lease, and the token does not have exactly one",
		fmt.Sprintf("Add tenantId, runId and leaseId to its params, or send agent_device.command with the command %s and those three in meta.", x.command.Name))
}

// tellEnd gives exactly one of a holder's calls the notice that its device is gone.
func (x *exchange) tellEnd(err error) error {
	ended, ok := errors.AsType[*leasing.EndedError](err)
	if !ok {
		return err
	}
	first, err := x.config.Broker.TellEnd(x.http.Context(), ended.Lease)
	// A notice that cannot be recorded is given again, rather than never.
	refused := refusal.Inactive(ended.Lease, first || err != nil)
	if ended.Lease.Implicit && refused.Code == protocol.CodeUnauthorized {
		refused.Hint = "Its sessions and installed apps are gone. Start again from install or open, which takes a new device."
	}
	return refused
}
