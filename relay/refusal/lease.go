package refusal

import (
	"context"
	"strings"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/broker"
)

// Lease returns the caller's active lease, or a [*protocol.Error]. An empty run
// is not checked. It never uses up an end notice: clients swallow the errors of
// some routes, and the holder must hear it from a command.
func Lease(ctx context.Context, pool *broker.Broker, caller auth.Principal, leaseID, run string) (*leasing.Lease, error) {
	lease, err := Owned(ctx, pool, caller, leaseID, run)
	if err != nil {
		return nil, err
	}
	if lease.State != leasing.Active {
		return nil, Inactive(lease, lease.OwesNotice())
	}
	return lease, nil
}

// Owned is [Lease] for a lease in any state.
func Owned(ctx context.Context, pool *broker.Broker, caller auth.Principal, leaseID, run string) (*leasing.Lease, error) {
	lease, err := pool.Lease(ctx, strings.ToLower(leaseID))
	if err != nil {
		return nil, Of(err)
	}
	if !caller.Reaches(lease.Tenant, lease.TokenID) || (run != "" && run != lease.Run) {
		return nil, &protocol.Error{
			Code: protocol.CodeUnauthorized, Reason: ReasonScopeMismatch, Message: "Lease does not match tenant/run scope",
			Hint: "Pass the tenant and run with which the lease was allocated, or allocate a lease of your own.",
		}
	}
	return lease, nil
}
