package daemon

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/protocol"
)

// listTimeout keeps one hung listing from being the host's last.
const listTimeout = 2 * time.Minute

// ownParams are those of the requests that the host agent makes itself.
type ownParams struct {
	Command       string `json:"command,omitzero"`
	TenantID      string `json:"tenantId,omitzero"`
	RunID         string `json:"runId,omitzero"`
	LeaseID       string `json:"leaseId,omitzero"`
	RetainOnClose bool   `json:"retainOnClose,omitzero"`
}

// call returns the data of a method's result.
func (d *Daemon) call(ctx context.Context, method string, params ownParams) (gjson.Result, error) {
	body, err := json.Marshal(struct {
		JSONRPC string    `json:"jsonrpc"`
		Method  string    `json:"method"`
		Params  ownParams `json:"params"`
	}{"2.0", method, params})
	if err != nil {
		return gjson.Result{}, err
	}
	reply, err := d.Post(ctx, body)
	if err != nil {
		return gjson.Result{}, err
	}
	defer reply.Close()
	text, err := io.ReadAll(reply)
	if err != nil {
		return gjson.Result{}, err
	}
	envelope := gjson.ParseBytes(text)
	if !envelope.Get("result.ok").Bool() {
		return gjson.Result{}, errors.New(cmp.Or(envelope.Get("error.message").Str, "the daemon's answer holds no result"))
	}
	return envelope.Get("result.data"), nil
}

func (d *Daemon) allocate(ctx context.Context, scope protocol.DaemonScope) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	_, err := d.call(ctx, "agent_device.lease.allocate",
		ownParams{TenantID: scope.Tenant, RunID: scope.Run, LeaseID: scope.LeaseID, RetainOnClose: true})
	if err == nil {
		d.scope = scope
	}
	return err
}

func (d *Daemon) release(ctx context.Context) error {
	_, err := d.call(ctx, "agent_device.lease.release",
		ownParams{TenantID: d.scope.Tenant, RunID: d.scope.Run, LeaseID: d.scope.LeaseID})
	return err
}

// Devices lists the iOS and Android devices that the daemon sees. The host's own
// desktop is never among them.
func (d *Daemon) Devices(ctx context.Context) ([]protocol.Device, error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	data, err := d.call(ctx, "agent_device.command", ownParams{Command: protocol.CommandDevices})
	var devices []protocol.Device
	for _, row := range data.Get("devices").Array() {
		device := protocol.Device{
			ID: row.Get("id").Str, Name: row.Get("name").Str,
			Platform: row.Get("platform").Str, Target: row.Get("target").Str, Kind: row.Get("kind").Str,
			Model: row.Get("model").Str, OSVersion: row.Get("osVersion").Str, Booted: row.Get("booted").Bool(),
		}
		if (device.Platform == protocol.PlatformIOS || device.Platform == protocol.PlatformAndroid) && device.Target != "desktop" {
			devices = append(devices, device)
		}
	}
	return devices, err
}
