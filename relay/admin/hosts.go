package admin

import (
	"errors"
	"fmt"
	"slices"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
)

func (s *Service) listHosts(c *call) error {
	l, err := c.listing(hostStates()...)
	if err != nil {
		return err
	}
	hosts := slices.DeleteFunc(s.hostViews(s.broker.Leases()), func(h hostView) bool {
		var labels string
		if len(l.words) > 0 {
			labels = leasing.JoinLabels(h.Labels)
		}
		state, reason := h.status()
		return !l.matches(string(state), h.Name, reason, h.ReservedFor, h.Version, h.AgentDeviceVersion, labels)
	})
	page := pageOf(l, slices.Values(hosts), func(h hostView) string { return sortKey(h.Name, h.ID) })
	return c.reply(describePage(page, hostView.info))
}

// findHost takes a name or an id.
func (s *Service) findHost(name string) (*leasing.Host, error) {
	host, ok := s.broker.Host(name)
	if !ok {
		host, ok = s.broker.HostByName(name)
	}
	if !ok || host.Removed() {
		return nil, noHost(name)
	}
	return host, nil
}

func noHost(name string) error {
	return notFound(fmt.Sprintf("the pool has no host named %.64q", name), "'device-relay hosts list' shows the names.")
}

func (s *Service) getHost(c *call) error {
	host, err := s.findHost(c.r.PathValue("host"))
	if err != nil {
		return err
	}
	return c.reply(s.hostView(host).info())
}

func (s *Service) changeHost(c *call) error {
	var change protocol.HostChange
	if err := c.decode(&change); err != nil {
		return err
	}
	if tenant := change.ReservedFor; tenant != nil && *tenant != "" {
		if err := auth.CheckTenant(*tenant); err != nil {
			return err
		}
	}
	err := s.withHost(c, func(id string) (err error) {
		if change.ReservedFor != nil {
			err = s.broker.Reserve(c.ctx, id, *change.ReservedFor, c.principal.Actor())
		}
		if change.Drained != nil && err == nil {
			err = s.broker.Drain(c.ctx, id, *change.Drained, c.principal.Actor())
		}
		return err
	})
	if err != nil {
		return err
	}
	return s.getHost(c)
}

func (s *Service) removeHost(c *call) error {
	if err := s.withHost(c, func(id string) error { return s.broker.Remove(c.ctx, id, c.principal.Actor()) }); err != nil {
		return err
	}
	return c.replyEmpty()
}

func (s *Service) withHost(c *call, change func(id string) error) error {
	host, err := s.findHost(c.r.PathValue("host"))
	if err == nil {
		err = change(host.ID)
	}
	if errors.Is(err, leasing.ErrNoHost) {
		return noHost(c.r.PathValue("host"))
	}
	return err
}
