package harness

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/device-relay/device-relay/test/standin"
)

// HostConfig says how to run a host agent. The zero value shares all of its Mac's devices.
type HostConfig struct {
	// Flags are added to "hostagent run".
	Flags []string
	// Env is added to the agent's environment.
	Env []string
	// URL is where it dials instead of the relay's own URL: a bad link or a proxy.
	URL string
	// JoinToken defaults to the relay's usual one.
	JoinToken string
	// Create leaves out "--share all", so that the agent creates its own devices.
	Create bool
	// NoWait returns without waiting for the host to be ready.
	NoWait bool
	// Wrap is a command that is given the agent's command line to run.
	Wrap []string
}

// Host is a running "device-relay hostagent run" and its Mac. It has the methods
// of [Process], and a Command that [Host.Restart] uses.
type Host struct {
	service
	*Mac
	StateDir string

	relay *Relay
}

// StartHost starts a host agent on mac, under the Mac's name, and waits until
// the relay lists it as ready.
func (r *Relay) StartHost(t T, mac *Mac, config HostConfig) *Host {
	t.Helper()
	h := &Host{Mac: mac, StateDir: filepath.Join(mac.Dir, "agent"), relay: r}
	if config.JoinToken == "" {
		config.JoinToken = r.RoleToken(t, "host")
	}
	args := []string{
		Binary(t), "hostagent", "run", "--relay", cmp.Or(config.URL, r.URL), "--join-token", config.JoinToken,
		"--name", mac.Name, "--state-dir", h.StateDir, "--agent-device", mac.AgentDevice(),
	}
	if !config.Create {
		args = append(args, "--share", "all")
	}
	for _, variable := range mac.DaemonEnv() {
		args = append(args, "--daemon-env", variable)
	}
	h.Command = Command{
		Name: "host agent " + mac.Name,
		Args: slices.Concat(config.Wrap, args, config.Flags),
		Env:  slices.Concat(mac.Env(), config.Env),

		drains: true,
	}
	h.begin(t)
	if !config.NoWait {
		h.WaitReady(t)
	}
	return h
}

// WaitReady waits until the relay lists the host as ready.
func (h *Host) WaitReady(t T) {
	t.Helper()
	h.await(t, "become ready", func() bool { return h.relay.hostIs(t, h.Name, "ready") })
}

// Restart stops the agent, if it is running, and starts it again on the same
// state. It does not wait for it to connect.
func (h *Host) Restart(t T) { t.Helper(); h.rerun(t) }

// Pool is a relay and its hosts.
type Pool struct {
	*Relay
	Hosts []*Host
}

// StartPool starts a default relay, and a default host agent on each of macs.
func StartPool(t T, macs ...MacConfig) *Pool {
	t.Helper()
	return StartRelay(t, RelayConfig{}).StartHosts(t, HostConfig{}, macs...)
}

// StartHosts makes Macs and starts a host agent on each, all at once.
func (r *Relay) StartHosts(t T, config HostConfig, macs ...MacConfig) *Pool {
	t.Helper()
	pool := &Pool{Relay: r}
	wait := !config.NoWait
	config.NoWait = true
	for i, mac := range macs {
		mac.Name = cmp.Or(mac.Name, fmt.Sprint("mac", i+1))
		pool.Hosts = append(pool.Hosts, r.StartHost(t, NewMac(t, mac), config))
	}
	for _, host := range pool.Hosts {
		if wait {
			host.WaitReady(t)
		}
	}
	return pool
}

// DeviceOf returns the device that is leased to a run.
func (p *Pool) DeviceOf(t T, run string) standin.Device {
	t.Helper()
	leases := p.Leases(t)
	for _, lease := range leases {
		for _, host := range p.Hosts {
			for _, device := range slices.Concat(host.Devices(standin.Android), host.Devices(standin.IOS)) {
				if lease.Run == run && lease.Host == host.Name && lease.Device == device.ID() {
					return device
				}
			}
		}
	}
	t.Fatalf("run %s has no device among %+v", run, leases)
	return standin.Device{}
}
