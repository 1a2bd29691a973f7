package hostagent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"time"

	"github.com/device-relay/device-relay/hostagent/bridge"
	"github.com/device-relay/device-relay/hostagent/devices"
	"github.com/device-relay/device-relay/hostagent/forward"
	"github.com/device-relay/device-relay/hostagent/mask"
	"github.com/device-relay/device-relay/protocol"
)

// maxFailure bounds the words of a failure in a report.
const maxFailure = 500

// lease is one device and its private daemon.
type lease struct {
	logger *slog.Logger
	handle string
	// ctx ends with the lease, and its cause says why.
	ctx context.Context
	end context.CancelCauseFunc

	// report is guarded by the lock of leases.
	report protocol.LeaseReport
	// These are set before the lease is reported ready.
	forwarder *forward.Forwarder
	bridge    *bridge.Bridge
}

// run takes a lease through all its phases.
func (ls *leases) run(l *lease, offerID string) {
	defer ls.clean(l)
	began := time.Now()
	leased, err := ls.host.devices.Acquire(l.ctx, l.handle, offerID)
	if err != nil {
		ls.finish(l, fmt.Errorf("the device could not be made ready: %w", err))
		return
	}
	d, err := ls.host.launcher.StartLease(l.ctx, l.handle, leased.Device, leased.Env)
	if err != nil {
		ls.finish(l, err)
		return
	}
	defer d.Stop()
	if l.forwarder, err = forward.New(l.handle, d, ls.host.builds, offeredName(leased)); err != nil {
		ls.finish(l, err)
		return
	}
	defer l.forwarder.Close()
	l.bridge = bridge.New(bridge.Config{Logger: l.logger, Reverse: func(ctx context.Context, port int) error {
		return ls.host.devices.Reverse(ctx, l.handle, port)
	}})
	defer l.bridge.Close()
	ls.update(l, func(r *protocol.LeaseReport) { r.Phase, r.DeviceID = protocol.PhaseReady, leased.Device.ID })
	l.logger.Info("the lease is ready", "device", leased.Device.ID, "took", time.Since(began).Round(time.Millisecond))
	select {
	case <-l.ctx.Done():
	case <-d.Done():
	}
	ls.finish(l, d.Err())
}

// finish reports a lease as ended, for cause unless it had ended before.
func (ls *leases) finish(l *lease, cause error) {
	l.end(cause)
	if cause = context.Cause(l.ctx); errors.Is(cause, errWithdrawn) {
		l.logger.Info("the lease has ended")
	} else {
		l.logger.Warn("gave the lease up", "error", cause)
	}
	ls.update(l, func(r *protocol.LeaseReport) { r.Phase, r.Failure = protocol.PhaseCleaning, failureOf(cause) })
}

func (ls *leases) clean(l *lease) {
	var failure string
	if err := ls.host.devices.Release(ls.cleaning, l.handle); err != nil {
		l.logger.Error("could not clean the device, which stays out of the pool", "error", err)
		failure = protocol.Shorten(err.Error(), maxFailure)
	}
	ls.update(l, func(r *protocol.LeaseReport) { r.Phase, r.CleaningFailure = protocol.PhaseDone, failure })
}

// offeredName shows a created device under the name by which it was leased.
func offeredName(leased devices.Leased) mask.Rule {
	// The rule is applied to JSON text.
	return mask.Rule{Old: leased.CreatedName, New: strings.NewReplacer(`"`, "'", `\`, "/").Replace(leased.Device.Name)}
}

// anyPath matches a path of two or more parts.
var anyPath = regexp.MustCompile(`~?/[^\s/"']+/[^\s"':]*`)

// failureOf words a lease's end for its holder. A tool may name any path in its
// message, so all are cut out; the host's log has the whole text.
func failureOf(cause error) string {
	if cause == nil || errors.Is(cause, errWithdrawn) {
		return ""
	}
	return protocol.Shorten(anyPath.ReplaceAllString(cause.Error(), "<path>"), maxFailure)
}
