package broker

import (
	"fmt"
	"slices"
	"strings"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

// Lengths of what a host writes. Longer prose is cut; a longer name is refused.
const (
	maxNameLength  = 200
	maxProseLength = 600
)

// badReportError is a message that no working host agent sends.
type badReportError struct{ problem string }

func (e *badReportError) Error() string { return "the relay refused its report: " + e.problem }

func badReport(format string, args ...any) error {
	return &badReportError{problem: fmt.Sprintf(format, args...)}
}

// checkReport bounds a host's message before any of it is stored.
func checkReport(message protocol.HostMessage, first bool) (*leasing.Inventory, []leasing.LeaseReport, error) {
	if len(message.Leases) > protocol.MaxHostLeases {
		return nil, nil, badReport("it has more than %d leases", protocol.MaxHostLeases)
	}
	leases := make([]leasing.LeaseReport, len(message.Leases))
	for i, l := range message.Leases {
		if l.DeviceID != "" && !isDeviceID(l.DeviceID) {
			return nil, nil, badReport("a lease's device id is not printable ASCII of at most %d bytes", maxNameLength)
		}
		leases[i] = leasing.LeaseReport{
			Handle: l.Handle, Phase: leasing.Phase(l.Phase), DeviceID: l.DeviceID,
			Failure: protocol.Shorten(l.Failure, maxProseLength), CleaningFailure: protocol.Shorten(l.CleaningFailure, maxProseLength),
		}
	}
	if message.Inventory == nil {
		if first {
			return nil, nil, badReport("its first message has no inventory")
		}
		return nil, leases, nil
	}
	inventory, err := checkInventory(message.Inventory)
	return inventory, leases, err
}

func checkInventory(from *protocol.Inventory) (*leasing.Inventory, error) {
	if len(from.Devices) > protocol.MaxHostDevices || len(from.Labels) > protocol.MaxHostLabels {
		return nil, badReport("it has more than %d devices or %d labels", protocol.MaxHostDevices, protocol.MaxHostLabels)
	}
	inventory := &leasing.Inventory{
		OS: from.OS, Arch: from.Arch, Version: from.Version, AgentDeviceVersion: from.AgentDeviceVersion,
		Labels: from.Labels, MixedTenants: from.MixedTenants, Capacity: max(from.Capacity, 0),
		Stopping: from.Stopping, Problem: protocol.Shorten(from.Problem, maxProseLength), Devices: make([]leasing.Device, len(from.Devices)),
	}
	names := []string{from.OS, from.Arch, from.Version, from.AgentDeviceVersion}
	for key, value := range from.Labels {
		names = append(names, key, value)
	}
	seen := make(map[string]bool, len(from.Devices))
	for i, d := range from.Devices {
		// One with no platform is a device that its owner named and the host cannot find.
		missing := d.Platform == "" && d.Problem != ""
		if (!missing && !isDeviceID(d.ID)) || seen[d.ID] {
			return nil, badReport("a device id is repeated, or is not printable ASCII of at most %d bytes", maxNameLength)
		}
		if !missing && d.Platform != protocol.PlatformIOS && d.Platform != protocol.PlatformAndroid {
			return nil, badReport("the device %s is neither an iOS nor an Android one", d.ID)
		}
		seen[d.ID], d.Problem = true, protocol.Shorten(d.Problem, maxProseLength)
		names = append(names, d.ID, d.Name, d.Target, d.Kind, d.Model, d.OSVersion, d.ImageTag)
		inventory.Devices[i] = leasing.Device(d)
	}
	if slices.ContainsFunc(names, func(name string) bool { return len(name) > maxNameLength }) {
		return nil, badReport("a name, version or label is longer than %d bytes", maxNameLength)
	}
	return inventory, nil
}

// isDeviceID holds an id to what fits in the client's device key.
func isDeviceID(id string) bool {
	return id != "" && len(id) <= maxNameLength && !strings.ContainsFunc(id, func(r rune) bool { return r < ' ' || r > '~' })
}
