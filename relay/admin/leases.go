package admin

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

func (s *Service) listLeases(c *call) error {
	l, err := c.listing(leaseStates()...)
	if err != nil {
		return err
	}
	now := s.broker.Now()
	var leases []protocol.LeaseInfo
	for _, lease := range s.broker.Leases() {
		if !lease.OnHost() || !c.allows("tenant", lease.Tenant) {
			continue
		}
		info := s.leaseInfo(lease, now)
		if c.allows("host", info.Host) &&
			l.matches(info.State, info.ID, info.Tenant, info.Run, info.Token, info.Host, info.Device, info.DeviceName, info.Platform, info.LastCommand) {
			leases = append(leases, info)
		}
	}
	page := pageOf(l, slices.Values(leases), func(info protocol.LeaseInfo) string { return arrivalKey(info.QueuedAt, info.ID) })
	for i, info := range page.Items {
		if info.State == string(leasing.Reserving) {
			page.Items[i].Reason = s.broker.Explain(info.ID)
		}
	}
	return c.reply(page)
}

func (s *Service) leaseInfo(lease *leasing.Lease, now time.Time) protocol.LeaseInfo {
	info := protocol.LeaseInfo{
		ID: lease.Handle, State: string(lease.State), Tenant: lease.Tenant, Run: lease.Run, Token: lease.TokenID,
		Host: lease.HostID, Device: cmp.Or(lease.DeviceID, lease.Offer.ID), DeviceName: lease.Offer.Name, Platform: lease.Offer.Platform,
		QueuedAt: lease.QueuedAt.UTC(), GrantedAt: lease.GrantedAt.UTC(), LastCommand: lease.LastCommand, Reason: lease.Detail,
		AgeMs: max(now.Sub(cmp.Or(lease.GrantedAt, lease.QueuedAt)).Milliseconds(), 0),
	}
	if host, ok := s.broker.Host(lease.HostID); ok {
		info.Host = host.Name
	}
	if lease.State == leasing.Active {
		info.ExpiresAt = lease.ExpiresAt().UTC()
		info.TimeLeftMs = max(info.ExpiresAt.Sub(now).Milliseconds(), 0)
		info.TakenOver = len(lease.ActiveHolds(now)) > 0
	}
	return info
}

func (s *Service) releaseLease(c *call) error {
	handle := c.r.PathValue("id")
	// The id is not repeated, since someone may have pasted a holder's secret one.
	if _, err := s.broker.LeaseByHandle(c.ctx, handle); errors.Is(err, leasing.ErrNoLease) {
		return notFound("the pool has no lease with that id", "Use the id that 'device-relay leases list' or 'queue list' shows.")
	} else if err != nil {
		return err
	}
	ended, err := s.broker.End(c.ctx, handle, leasing.CauseAdmin, c.principal.Actor())
	if err != nil {
		return err
	}
	return c.reply(protocol.Released{ID: handle, Released: ended})
}

func (s *Service) listQueue(c *call) error {
	l, err := c.listing()
	if err != nil {
		return err
	}
	wants := map[leasing.Selector]string{}
	wantOf := func(lease *leasing.Lease) string {
		if wants[lease.Selector] == "" {
			wants[lease.Selector] = lease.Selector.String()
		}
		return wants[lease.Selector]
	}
	waiting := slices.DeleteFunc(s.broker.Leases(), func(lease *leasing.Lease) bool {
		return lease.State != leasing.Waiting || !c.allows("tenant", lease.Tenant) ||
			len(l.words) > 0 && !l.matches("", lease.Handle, lease.Tenant, lease.Run, wantOf(lease))
	})
	page := pageOf(l, slices.Values(waiting), func(lease *leasing.Lease) string { return arrivalKey(lease.QueuedAt, lease.Handle) })
	// An explanation may look at every host, and a long queue is mostly equal requests.
	now, reasons := s.broker.Now(), map[waitKind]string{}
	return c.reply(describePage(page, func(lease *leasing.Lease) protocol.Waiter {
		kind := waitKind{lease.Tenant, lease.Detail, lease.Selector, lease.Exclusive}
		if reasons[kind] == "" {
			reasons[kind] = s.broker.Explain(lease.Handle)
		}
		return protocol.Waiter{
			ID: lease.Handle, Tenant: lease.Tenant, Run: lease.Run, Wants: wantOf(lease), Why: reasons[kind],
			QueuedAt: lease.QueuedAt.UTC(), WaitedMs: max(now.Sub(lease.QueuedAt).Milliseconds(), 0),
		}
	}))
}

// waitKind is equal for requests that wait for the same reason.
type waitKind struct {
	tenant, earlierFailure string
	selector               leasing.Selector
	exclusive              bool
}
