package admin

import (
	"fmt"
	"slices"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/metrics"
)

// hostView is a host with what it offers and what occupies it.
type hostView struct {
	*leasing.Host
	*offers
	leases []*leasing.Lease
}

func (s *Service) hostViews(leases []*leasing.Lease) []hostView {
	hosts := s.broker.Hosts()
	offered, occupying := s.catalog.of(hosts), leasesByHost(leases)
	views := make([]hostView, 0, len(hosts))
	for _, host := range hosts {
		if !host.Removed() {
			views = append(views, hostView{host, offered[host], occupying[host.ID]})
		}
	}
	return views
}

func (s *Service) hostView(host *leasing.Host) hostView {
	return hostView{host, offersOf(host), leasesByHost(s.broker.Leases())[host.ID]}
}

func leasesByHost(leases []*leasing.Lease) map[string][]*leasing.Lease {
	byHost := map[string][]*leasing.Lease{}
	for _, lease := range leases {
		if lease.OnHost() {
			byHost[lease.HostID] = append(byHost[lease.HostID], lease)
		}
	}
	return byHost
}

// occupied reports whether a lease has a device that exists already.
func (h hostView) occupied(device *leasing.Device) bool {
	return !device.OnDemand && slices.ContainsFunc(h.leases, func(l *leasing.Lease) bool { return l.Offer.ID == device.ID })
}

// room is how many more simulators and emulators the host may run.
func (h hostView) room() int {
	if h.Capacity == 0 {
		return protocol.MaxHostLeases
	}
	room := h.Capacity
	for _, lease := range h.leases {
		if lease.Offer.Virtual() {
			room--
		}
	}
	return max(room, 0)
}

func (h hostView) deviceCounts() protocol.DeviceCounts {
	counts := protocol.DeviceCounts{Leased: len(h.leases)}
	virtual := 0
	for _, device := range h.single {
		switch {
		case device.OnDemand || h.occupied(device):
		case h.DeviceProblem(device) != "":
			counts.Unavailable++
		case device.Virtual():
			virtual++
		default:
			counts.Free++
		}
	}
	if len(h.sorts) > 0 {
		virtual += max(h.Capacity, 1)
	}
	counts.Free += min(virtual, h.room())
	if state, _ := h.Status(); state != leasing.HostReady {
		counts.Free, counts.Unavailable = 0, counts.Unavailable+counts.Free
	}
	return counts
}

// status is the host's own, with a device's problem as the reason if it has no other.
func (h hostView) status() (leasing.HostState, string) {
	state, reason := h.Status()
	if reason != "" || state != leasing.HostReady {
		return state, reason
	}
	if len(h.Devices) == 0 {
		return state, "it offers no devices; run 'device-relay hostagent doctor' on it"
	}
	others := 0
	for _, device := range h.single {
		if problem := h.DeviceProblem(device); problem != "" && reason == "" {
			reason = device.ID + ": " + problem
		} else if problem != "" {
			others++
		}
	}
	if others > 0 {
		reason += fmt.Sprintf(" (and %d more)", others)
	}
	return state, reason
}

func (h hostView) info() protocol.HostInfo {
	state, reason := h.status()
	info := protocol.HostInfo{
		ID: h.ID, Name: h.Name, State: string(state), Reason: reason, Since: h.Since.UTC(),
		Drained: h.Drained, ReservedFor: h.ReservedFor, Devices: h.deviceCounts(),
		OS: h.OS, Arch: h.Arch, Version: h.Version, AgentDeviceVersion: h.AgentDeviceVersion,
		Labels: h.Labels, MixedTenants: h.MixedTenants, Replica: h.Replica,
	}
	if h.Online() {
		info.RTTMs = float64(h.RTT.Microseconds()) / 1000
	}
	return info
}

// hostStates lists the states, the worst first.
func hostStates() []string {
	return []string{string(leasing.HostOffline), string(leasing.HostUnhealthy), string(leasing.HostDraining), string(leasing.HostReady)}
}

func leaseStates() []string {
	return []string{string(leasing.Reserving), string(leasing.Active), string(leasing.Cleaning)}
}

func zeroCounts(states []string) map[string]int {
	counts := map[string]int{}
	for _, state := range states {
		counts[state] = 0
	}
	return counts
}

// attentionLimit keeps the status on one screen.
const attentionLimit = 6

func (s *Service) status() protocol.PoolStatus {
	status := protocol.PoolStatus{
		Now: s.broker.Now().UTC(), Version: s.config.Version, URL: s.config.URL,
		Replicas: len(s.broker.Replicas()), StoreUp: s.broker.Ready() == nil,
		Hosts: zeroCounts(hostStates()), Leases: zeroCounts(leaseStates()),
	}
	leases := s.broker.Leases()
	for _, lease := range leases {
		if lease.OnHost() {
			status.Leases[string(lease.State)]++
		} else {
			status.Waiting++
			status.LongestWaitMs = max(status.LongestWaitMs, status.Now.Sub(lease.QueuedAt).Milliseconds())
		}
	}
	var troubled []protocol.HostInfo
	for _, host := range s.hostViews(leases) {
		info := host.info()
		status.Hosts[info.State]++
		status.Devices.Free += info.Devices.Free
		status.Devices.Leased += info.Devices.Leased
		status.Devices.Unavailable += info.Devices.Unavailable
		if info.Reason != "" || info.State != string(leasing.HostReady) {
			troubled = append(troubled, info)
		}
	}
	worst := pageOf(listing{limit: attentionLimit}, slices.Values(troubled), func(h protocol.HostInfo) string {
		return sortKey(fmt.Sprint(slices.Index(hostStates(), h.State)), h.Name)
	})
	status.Troubled, status.Attention = worst.Total, worst.Items
	return status
}

func (s *Service) getStatus(c *call) error { return c.reply(s.status()) }

func (s *Service) gauges() metrics.Pool {
	status := s.status()
	return metrics.Pool{
		Hosts: status.Hosts, Leases: status.Leases,
		Devices: map[string]int{
			protocol.DeviceFree: status.Devices.Free, protocol.DeviceLeased: status.Devices.Leased,
			protocol.DeviceUnavailable: status.Devices.Unavailable,
		},
		Waiting: status.Waiting, LongestWait: time.Duration(status.LongestWaitMs) * time.Millisecond,
		Replicas: status.Replicas, StoreUp: status.StoreUp,
	}
}
