package e2e

import (
	"bytes"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

// driveDevice runs a short job with the CLI, and returns the device that it ran on.
func driveDevice(t *testing.T, mac *harness.Mac, job *harness.Job, scope ...string) standin.Device {
	t.Helper()
	run := func(args ...string) string { t.Helper(); return job.Run(t, append(args, scope...)...) }
	run("open", settingsApp, "--platform", "android")
	run("press", `label="Tap me"`)
	screen := run("snapshot")
	run("screenshot", "screen.png")
	device := deviceOnScreen(t, mac, screen)
	if !strings.Contains(screen, fmt.Sprint("Taps: ", device.Taps())) || device.Taps() == 0 || !bytes.Equal(job.Read(t, "screen.png"), device.Screenshot()) {
		t.Errorf("after %d taps the screenshot is not the device's, or the screen shows:\n%s", device.Taps(), screen)
	}
	run("close")
	return device
}

func deviceOnScreen(t *testing.T, mac *harness.Mac, screen string) standin.Device {
	t.Helper()
	devices := mac.Devices(standin.Android)
	i := slices.IndexFunc(devices, func(d standin.Device) bool { return strings.Contains(screen, d.Label()) })
	if i < 0 {
		t.Fatalf("no device shows:\n%s", screen)
	}
	return devices[i]
}

func TestEveryClientRunsAJob(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	mac := pool.Hosts[0].Mac
	for _, version := range []harness.Version{harness.V0_7, harness.V0_11, harness.V0_19, harness.Current} {
		t.Run(string(version)+" with only the two variables", func(t *testing.T) {
			driveDevice(t, mac, pool.NewJob(t, harness.JobConfig{Version: version, Session: harness.NoSession}))
			pool.WaitIdle(t)
		})
	}
	t.Run("0.11.16 with a lease from curl", func(t *testing.T) {
		lease := pool.Client(t, "acme").Allocate(t, nil)
		driveDevice(t, mac, pool.NewJob(t, harness.JobConfig{Version: harness.V0_11}),
			"--tenant", "acme", "--run-id", lease.Run, "--lease-id", lease.ID, "--session-isolation", "tenant")
		lease.Release(t).OK(t)
	})
	t.Run("0.19.3 with a profile", func(t *testing.T) {
		job := pool.NewJob(t, harness.JobConfig{Version: harness.V0_19})
		job.Connect(t, harness.Profile{Platform: "android"})
		driveDevice(t, mac, job)
		job.Run(t, "disconnect")
		pool.WaitIdle(t)
	})
	t.Run("the Node SDK", func(t *testing.T) {
		build := harness.APK(t, "com.example.demo", 1000)
		job := pool.NewJob(t, harness.JobConfig{Env: []string{"BUILD=" + build.Path}})
		screen := runNode(t, job, sdkJob, filepath.Join(harness.NodeModules(t), "agent-device/dist/src/index.js"))
		if !strings.Contains(screen, build.ID) || !bytes.Equal(job.Read(t, "screen.png"), deviceOnScreen(t, mac, screen).Screenshot()) {
			t.Errorf("the screenshot is not the device's, or the screen shows %s", screen)
		}
		pool.WaitIdle(t)
	})
	t.Run("MCP", func(t *testing.T) {
		deviceOnScreen(t, mac, runNode(t, pool.NewJob(t, harness.JobConfig{}), mcpJob, harness.AgentDevice(t, harness.Current)))
		pool.WaitIdle(t)
	})
}

func runNode(t *testing.T, job *harness.Job, script, argument string) string {
	t.Helper()
	args := []string{harness.Node(t), job.Write(t, "job.mjs", script), argument}
	return harness.Start(t, harness.Command{Name: "node", Args: args, Env: job.Env, Dir: job.Dir}).Succeed(t)
}

const sdkJob = `
const { createAgentDeviceClient } = await import(process.argv[2]);
const scope = { session: 'sdk', tenant: 'acme', runId: 'sdk-run', sessionIsolation: 'tenant' };
const { leaseId } = await createAgentDeviceClient(scope).leases.allocate({ ...scope, platform: 'android', ttlMs: 60000 });
const client = createAgentDeviceClient({ ...scope, leaseId });
const source = { kind: 'path', path: process.env.BUILD };
const { launchTarget, materializationId } = await client.apps.installFromSource({ source, platform: 'android', retainPaths: true });
await client.apps.open({ app: launchTarget });
if (!(await client.materializations.release({ materializationId })).released) throw new Error('the build is still kept');
console.log(JSON.stringify(await client.capture.snapshot({})));
await client.capture.screenshot({ path: 'screen.png' });
await client.leases.heartbeat({ leaseId });
await client.sessions.close();
if (!(await client.leases.release({ leaseId })).released) throw new Error('not released');
`

const mcpJob = `
import { spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
const server = spawn(process.execPath, [process.argv[2], 'mcp'], { stdio: ['pipe', 'pipe', 'inherit'] });
const lines = createInterface({ input: server.stdout })[Symbol.asyncIterator]();
async function call(method, params) {
  server.stdin.write(JSON.stringify({ jsonrpc: '2.0', id: 1, method, params }) + '\n');
  const line = (await lines.next()).value, reply = JSON.parse(line);
  if (reply.error || reply.result.isError) throw new Error(line);
  return line;
}
await call('initialize', { protocolVersion: '2025-06-18', capabilities: {}, clientInfo: { name: 'test', version: '1' } });
await call('tools/call', { name: 'open', arguments: { app: 'com.android.settings', platform: 'android' } });
console.log(await call('tools/call', { name: 'snapshot', arguments: {} }));
await call('tools/call', { name: 'close', arguments: {} });
server.stdin.end();
`

// A client before 0.21 picks its device from the listing, and gives up on a tie.
func TestAClientThatPicksForItselfGetsACreatedDevice(t *testing.T) {
	t.Parallel()
	relay, mac := harness.StartRelay(t, harness.RelayConfig{}), harness.NewMac(t, harness.MacConfig{Xcode: true})
	mac.InstallRuntime("17.5", "iPhone 15", "iPhone 15 Pro")
	mac.InstallRuntime("18.2", "iPhone 16", "iPhone 16 Pro", "iPad (A16)")
	relay.StartHost(t, mac, harness.HostConfig{Create: true, Env: []string{"AGENT_DEVICE_MAX_SIMULATOR_LEASES=2"}})
	sorts := relay.Client(t, "acme").Call(t, "command", harness.Params{"command": "devices"}).OK(t)
	if sorts.Get("devices.#").Int() < 5 || sorts.Get("devices.#(booted==true)#|#").Int() != 1 {
		t.Fatalf("want many sorts, one of them booted: %v", sorts)
	}
	build := harness.AppBundle(t, "com.example.demo", 1000)
	for version, open := range map[harness.Version][]string{
		harness.V0_19:   {"open", "com.apple.Preferences", "--platform", "ios"},
		harness.Current: {"open", "com.apple.Preferences", "--platform", "ios", "--device", "iPhone 15 Pro", "--os", "17"},
	} {
		t.Run(string(version), func(t *testing.T) {
			job := relay.NewJob(t, harness.JobConfig{Version: version})
			job.ConnectProxy(t)
			job.Run(t, open...)
			job.Run(t, "install", build.ID, build.Path)
			job.Run(t, open...)
			job.Run(t, "close")
			relay.WaitIdle(t)
		})
	}
}

func TestImplicitLeases(t *testing.T) {
	t.Parallel()
	relay := harness.StartRelay(t, harness.RelayConfig{Flags: []string{"--trusted-proxy", "127.0.0.1"}})
	mac := relay.StartHosts(t, harness.HostConfig{}, harness.MacConfig{Android: 2}).Hosts[0].Mac
	from := func(address string) func(line ...string) harness.Reply {
		client := relay.Client(t, "acme")
		client.Header = http.Header{"X-Forwarded-For": {address}}
		return func(line ...string) harness.Reply {
			return client.Call(t, "command", harness.Params{"command": line[0], "positionals": line[1:]})
		}
	}
	one, other := from("192.0.2.1"), from("192.0.2.2")
	if listed := one("devices").OK(t); listed.Get("devices.#").Int() != 2 || one("session_list").OK(t).Get("sessions").Raw != "[]" {
		t.Errorf("the pool is %v", listed)
	}
	one("close").Refused(t, "SESSION_NOT_FOUND", "")
	if leases := relay.Leases(t); len(leases) != 0 {
		t.Fatalf("looking took %v", leases)
	}

	one("open", settingsApp).OK(t)
	lost := relay.Leases(t)[0]
	other("open", settingsApp).OK(t)
	if a, b := deviceOnScreen(t, mac, string(one("snapshot").Data)), deviceOnScreen(t, mac, string(other("snapshot").Data)); a.ID() == b.ID() {
		t.Errorf("two sandboxes with one token share %s", a.ID())
	}
	if closed := other("close").OK(t); closed.Get("endedLeases.0.outcome").Str != "released" {
		t.Errorf("close says %v", closed)
	}

	relay.Admin(t, "leases", "release", lost.ID)
	notice, later := one("snapshot").Refused(t, "UNAUTHORIZED", "LEASE_ENDED"), one("snapshot").Refused(t, "UNAUTHORIZED", "LEASE_NOT_FOUND")
	if !strings.Contains(notice.Message, "admin") || !strings.Contains(later.Message, "admin") {
		t.Errorf("the cause is not in %q and %q", notice.Message, later.Message)
	}
	one("open", settingsApp).OK(t)

	shared := harness.Client{URL: relay.URL, Token: relay.NewToken(t, "--any-tenant")}
	shared.Call(t, "command", harness.Params{"command": "snapshot"}).Refused(t, "INVALID_ARGS", "LEASE_SCOPE_REQUIRED")
}
