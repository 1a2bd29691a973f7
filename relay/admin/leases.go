package admin

import (
	"cmp"
	"errors"
	"fmt"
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
	page := pageOf(l, leases, func(info *protocol.LeaseInfo) string { return arrivalKey(info.QueuedAt, info.ID) })
	for i, info := range page.Items {
		if info.State == string(leasing.Reserving) {
			page.Items[i].Reason = s.broker.Explain(info.ID)
		}
	}
	return c.reply(page)
}

func arrivalKey(at time.Time, id string) string { return fmt.Sprintf("%020d %s", at.UnixNano(), id) }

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
	now := s.broker.Now()
	wants, waiting := map[leasing.Selector]string{}, map[string]*leasing.Lease{}
	var waiters []protocol.Waiter
	for _, lease := range s.broker.Leases() {
		if lease.State != leasing.Waiting || !c.allows("tenant", lease.Tenant) {
			continue
		}
		if wants[lease.Selector] == "" {
			wants[lease.Selector] = lease.Selector.String()
		}
		if l.matches("", lease.Handle, lease.Tenant, lease.Run, wants[lease.Selector]) {
			waiting[lease.Handle] = lease
			waiters = append(waiters, protocol.Waiter{
				ID: lease.Handle, Tenant: lease.Tenant, Run: lease.Run, Wants: wants[lease.Selector],
				QueuedAt: lease.QueuedAt.UTC(), WaitedMs: max(now.Sub(lease.QueuedAt).Milliseconds(), 0),
			})
		}
	}
	page := pageOf(l, waiters, func(w *protocol.Waiter) string { return arrivalKey(w.QueuedAt, w.ID) })
	// An explanation may look at every host, and a long queue is mostly equal requests.
	reasons := map[waitKind]string{}
	for i, waiter := range page.Items {
		lease := waiting[waiter.ID]
		kind := waitKind{lease.Tenant, lease.Detail, lease.Selector, lease.Exclusive}
		if reasons[kind] == "" {
			reasons[kind] = s.broker.Explain(waiter.ID)
		}
		page.Items[i].Why = reasons[kind]
	}
	return c.reply(page)
}

// waitKind is equal for requests that wait for the same reason.
type waitKind struct {
	tenant, earlierFailure string
	selector               leasing.Selector
	exclusive              bool
}
