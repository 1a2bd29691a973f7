package gateway

import (
	"context"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

// deviceRow is one line of the command "devices".
type deviceRow struct {
	Platform  string `json:"platform"`
	ID        string `json:"id"`
	Name      string `json:"name"`
	Kind      string `json:"kind"`
	Target    string `json:"target"`
	Model     string `json:"model,omitzero"`
	OSVersion string `json:"osVersion,omitzero"`
	Booted    bool   `json:"booted"`
}

// listDevices shows what the caller can reach: the pool, until its lease is used.
func (x *exchange) listDevices(ctx context.Context) error {
	matcher, err := x.selector.Matcher()
	if err != nil {
		return err
	}
	var devices []leasing.Device
	if x.lease != nil && x.lease.State == leasing.Active {
		if _, err := x.config.Broker.Heartbeat(ctx, x.lease, 0); err != nil {
			return err
		}
		if matcher.MatchesLease(x.lease) {
			devices = append(devices, deviceOf(x.lease, true))
		}
	}
	if x.lease == nil || !x.lease.Used {
		devices = x.appendPool(devices, matcher)
	}
	var list struct {
		Devices []deviceRow `json:"devices"`
	}
	for _, d := range devices {
		list.Devices = append(list.Devices, deviceRow{
			Platform: d.Platform, ID: d.ID, Name: d.Name, Kind: d.Kind, Target: d.Target, Model: d.Model, OSVersion: d.OSVersion, Booted: d.Booted,
		})
	}
	return x.answer(list)
}

func deviceOf(lease *leasing.Lease, free bool) leasing.Device {
	device := lease.Offer
	device.ID, device.OnDemand, device.Booted = lease.DeviceID, false, free
	return device
}

func (x *exchange) appendPool(devices []leasing.Device, matcher *leasing.Matcher) []leasing.Device {
	listed := map[string]bool{}
	for _, d := range devices {
		listed[d.ID] = true
	}
	add := func(d leasing.Device) {
		if !listed[d.ID] && matcher.Matches(&d) {
			listed[d.ID], devices = true, append(devices, d)
		}
	}
	for _, d := range x.config.Broker.Devices(x.caller.Tenant) {
		add(d)
	}
	// The CLI looks for a device that was created for it without naming the lease.
	for _, lease := range x.config.Broker.LeasesOf(x.caller.Tenant) {
		if lease.State == leasing.Active && lease.Run == x.run && x.caller.Reaches(lease.Tenant, lease.TokenID) {
			add(deviceOf(lease, false))
		}
	}
	preferOneSort(devices)
	return devices
}

// preferOneSort helps the clients that pick for themselves, which take the one
// booted device and give up on a tie. Of the sorts of device that hosts create,
// it shows one for each platform as booted, and only if no real device is: a free
// sort if there is any, and else one to queue for.
func preferOneSort(devices []leasing.Device) {
	var settled []string
	for _, d := range devices {
		if d.Booted && !d.OnDemand && d.Virtual() && !slices.Contains(settled, d.Platform) {
			settled = append(settled, d.Platform)
		}
	}
	for i := range devices {
		if d := &devices[i]; d.OnDemand {
			if d.Booted = !slices.Contains(settled, d.Platform); d.Booted {
				settled = append(settled, d.Platform)
			}
		}
	}
}

// answerWithoutLease answers as a daemon would that has no session.
func (x *exchange) answerWithoutLease() error {
	switch x.command.Name {
	case protocol.CommandSessionList:
		return x.answer(jsontext.Value(`{"sessions":[]}`))
	case protocol.CommandArtifacts:
		return x.answer(jsontext.Value(`{"source":"daemon","status":"ready","artifacts":[],"message":"No daemon artifacts available."}`))
	}
	// No rule was broken, so this is not for the history.
	x.answerError(&protocol.Error{
		Code: protocol.CodeSessionNotFound, Reason: "NO_LEASE", Message: "No active session",
		Hint: "The session holds no device. Run agent-device open <app> to take one.",
	})
	return nil
}
