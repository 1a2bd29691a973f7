package auth

import (
	"fmt"
	"time"

	"github.com/device-relay/device-relay/protocol"
)

// Role is what a token is for.
type Role string

// The roles. Admins hand out the first four; the relay makes the others for itself.
const (
	RoleCaller Role = "caller"
	RoleAdmin  Role = "admin"
	// RoleViewer may read what an admin may. Admins pass wherever viewers do.
	RoleViewer Role = "viewer"
	// RoleHost is a join token, with which any number of hosts may enrol.
	RoleHost Role = "host"
	// RoleEnrolled is one host's own credential.
	RoleEnrolled Role = "enrolled"
	RoleReplica  Role = "replica"
)

// LocalActor is an admin on the relay's own machine, and the TokenID of [Authority.LocalAdminToken].
const LocalActor = "local"

// Principal is who made a request.
type Principal struct {
	TokenID string
	Role    Role
	// Tenant is empty for an AnyTenant token whose request has no tenant header.
	Tenant    string
	AnyTenant bool
	// Attested is set, and AnyTenant cleared, when the auth hook named the tenant
	// of an any-tenant token. That name replaces whichever the request states.
	Attested bool
	// Job confines the token to the leases that it made itself.
	Job       bool
	HostID    string
	ExpiresAt time.Time
}

// Actor names p in the history.
func (p Principal) Actor() string {
	if p.TokenID == LocalActor {
		return LocalActor
	}
	return string(p.Role) + ":" + p.TokenID
}

// Reaches reports whether p may touch a lease that this tenant's token made.
func (p Principal) Reaches(tenant, tokenID string) bool {
	if p.Role != RoleCaller || (p.Job && p.TokenID != tokenID) {
		return false
	}
	return p.Tenant == tenant || (p.AnyTenant && p.Tenant == "")
}

// UploadOwner names who may install what p uploads. Clients state no tenant on
// uploads, so an any-tenant token keeps its own; no tenant's name has a colon.
func (p Principal) UploadOwner() string {
	if p.AnyTenant {
		return "token:" + p.TokenID
	}
	return p.Tenant
}

// TenantFor returns the tenant as which p acts in a request that states claimed,
// which may be empty. The result is empty if an any-tenant token names none.
func (p Principal) TenantFor(claimed string) (string, error) {
	switch {
	case claimed == "" || claimed == protocol.PlaceholderTenant || claimed == p.Tenant || p.Attested:
		return p.Tenant, nil
	case p.AnyTenant && p.Tenant == "":
		return claimed, CheckTenant(claimed)
	}
	return "", unauthorized(ReasonTenantMismatch,
		fmt.Sprintf("The request names the tenant %.128q, but it is signed in as %q", claimed, p.Tenant),
		fmt.Sprintf("Pass --tenant %s, or use a token of the other tenant.", p.Tenant))
}

// CheckTenant refuses a name that no tenant may have.
func CheckTenant(name string) error {
	if name == protocol.PlaceholderTenant {
		return invalid(`No tenant may be called "proxy", which agent-device sends when its user names none`, "Choose another name.")
	}
	if !protocol.ValidName(name) {
		return invalid(fmt.Sprintf("%.128q is not a tenant's name", name), "Use "+protocol.NameRule+".")
	}
	return nil
}

// The reasons of this package's refusals.
const (
	ReasonTokenMissing    = "TOKEN_MISSING"
	ReasonTokenInvalid    = "TOKEN_INVALID"
	ReasonTokenExpired    = "TOKEN_EXPIRED"
	ReasonTokenRevoked    = "TOKEN_REVOKED"
	ReasonWrongRole       = "TOKEN_WRONG_ROLE"
	ReasonTenantMismatch  = "TENANT_MISMATCH"
	ReasonTooManyFailures = "TOO_MANY_FAILED_SIGN_INS"
	ReasonHookRefused     = "AUTH_HOOK_REFUSED"
	ReasonHookFailed      = "AUTH_HOOK_FAILED"
	ReasonIdentityRefused = "IDENTITY_REFUSED"
	ReasonIssuerAway      = "ISSUER_UNAVAILABLE"
	ReasonStoreAway       = "STORE_UNAVAILABLE"
)

func unauthorized(reason, message, hint string) *protocol.Error {
	return &protocol.Error{Code: protocol.CodeUnauthorized, Reason: reason, Message: message, Hint: hint}
}

func invalid(message, hint string) *protocol.Error {
	return &protocol.Error{Code: protocol.CodeInvalidArgs, Reason: "INVALID_REQUEST", Message: message, Hint: hint}
}
