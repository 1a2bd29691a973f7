package auth

import (
	"hash/maphash"
	"net/http"
	"time"

	"golang.org/x/time/rate"

	"github.com/device-relay/device-relay/protocol"
)

const (
	// An address may fail failureBurst times at once, and then once a second.
	failureBurst = 30
	// failureBuckets fixes the limit's memory. Addresses that share a bucket lose
	// nothing by it, since only requests that fail anyway are limited.
	failureBuckets = 4096
)

// failures counts failed sign-ins by address.
type failures struct {
	seed    maphash.Seed
	buckets [failureBuckets]*rate.Limiter
	// logged and warned keep floods out of the log, without one hiding the other.
	logged, warned *rate.Limiter
}

func newFailures() *failures {
	f := &failures{seed: maphash.MakeSeed(), logged: rate.NewLimiter(1, failureBurst), warned: rate.NewLimiter(1, failureBurst)}
	for i := range f.buckets {
		f.buckets[i] = rate.NewLimiter(rate.Every(time.Second), failureBurst)
	}
	return f
}

// countFailure returns refusal, or the limit's own once r's address has failed too often.
func (a *Authority) countFailure(r *http.Request, refusal *protocol.Error) *protocol.Error {
	if refusal.Retriable { // the fault is on our side
		return refusal
	}
	addr, now := a.ClientAddr(r), a.config.Now()
	network, _ := addr.Prefix(min(addr.BitLen(), 64)) // one IPv6 machine has a whole /64
	if !a.failures.buckets[maphash.Comparable(a.failures.seed, network)%failureBuckets].AllowN(now, 1) {
		limited := unauthorized(ReasonTooManyFailures, "Too many failed sign-ins from this address. "+refusal.Message,
			"A valid token is still accepted. "+refusal.Hint)
		limited.Status = http.StatusTooManyRequests
		return limited
	}
	if a.failures.logged.AllowN(now, 1) {
		a.config.Logger.Info("failed sign-in", "address", addr, "reason", refusal.Reason)
	}
	return refusal
}

// warnSometimes logs a fault of which every request may remind us.
func (a *Authority) warnSometimes(message string, args ...any) {
	if a.failures.warned.Allow() {
		a.config.Logger.Warn(message, args...)
	}
}
