package admin

import (
	"cmp"
	"strconv"
	"unique"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

func (s *Service) listDevices(c *call) error {
	l, err := c.listing(protocol.DeviceFree, protocol.DeviceLeased, protocol.DeviceUnavailable, protocol.DeviceOnDemand)
	if err != nil {
		return err
	}
	var hosts []hostView
	if name := c.query.Get("host"); name == "" {
		hosts = s.hostViews(s.broker.Leases())
	} else if host, err := s.findHost(name); err == nil {
		hosts = []hostView{s.hostView(host)}
	} else {
		return err
	}
	matching := func(yield func(protocol.DeviceInfo) bool) {
		wanted := true
		keep := func(d protocol.DeviceInfo) {
			if wanted && l.matches(d.State, d.ID, d.Name, d.Platform, d.Kind, d.OSVersion, d.Host, d.Tenant, d.Lease, d.Reason) {
				wanted = yield(d)
			}
		}
		for _, host := range hosts {
			host.eachDevice(keep)
		}
		for _, sort := range sortsOnDemand(hosts) {
			keep(*sort)
		}
	}
	return c.reply(pageOf(l, matching, func(d protocol.DeviceInfo) string {
		if d.State == protocol.DeviceOnDemand {
			return sortKey("2", d.Platform, d.Name, d.OSVersion, strconv.Itoa(d.APILevel), d.ID)
		}
		return sortKey("1", d.Host, d.ID, d.Lease)
	}))
}

func deviceInfo(d *leasing.Device, host, state string) protocol.DeviceInfo {
	return protocol.DeviceInfo{
		ID: d.ID, Name: d.Name, Platform: d.Platform, Kind: d.Kind, OSVersion: d.OSVersion, APILevel: d.APILevel,
		State: state, Host: host, Hosts: 1,
	}
}

// eachDevice visits all but the sorts that the host can create.
func (h hostView) eachDevice(visit func(protocol.DeviceInfo)) {
	for _, lease := range h.leases {
		info := deviceInfo(&lease.Offer, h.Name, protocol.DeviceLeased)
		info.ID, info.Lease, info.Tenant = cmp.Or(lease.DeviceID, info.ID), lease.Handle, lease.Tenant
		if lease.State != leasing.Active {
			info.Reason = string(lease.State)
		}
		visit(info)
	}
	state, _ := h.Status()
	for _, device := range h.single {
		if h.occupied(device) {
			continue
		}
		info := deviceInfo(device, h.Name, protocol.DeviceUnavailable)
		switch problem := h.DeviceProblem(device); {
		case problem != "":
			info.Reason = problem
		case state != leasing.HostReady:
			info.Reason = "its host is " + string(state)
		case device.Virtual() && h.room() == 0:
			info.Reason = "its host runs as many simulators and emulators as it may"
		default:
			info.State = protocol.DeviceFree
		}
		visit(info)
	}
}

// sortsOnDemand returns each sort of device that a ready host can create, once.
func sortsOnDemand(hosts []hostView) map[string]*protocol.DeviceInfo {
	type fleet struct {
		hostView
		size int
	}
	fleets := map[unique.Handle[string]]fleet{}
	for _, host := range hosts {
		if state, _ := host.Status(); state == leasing.HostReady {
			fleets[host.sortsKey] = fleet{host, fleets[host.sortsKey].size + 1}
		}
	}
	sorts := map[string]*protocol.DeviceInfo{}
	for _, alike := range fleets {
		for _, device := range alike.sorts {
			key := sortOf(device)
			if sorts[key] == nil {
				sorts[key] = new(deviceInfo(device, alike.Name, protocol.DeviceOnDemand))
				sorts[key].Hosts = 0
			}
			if sorts[key].Hosts += alike.size; sorts[key].Hosts > 1 {
				sorts[key].Host = ""
			}
		}
	}
	return sorts
}
