package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/test/harness"
)

// daemonSpy is loaded into real daemons. It writes down each request to /rpc, and
// while the file "misdirect" exists, names the path in it as every artifact's.
// While "inflate" exists, it pads each result with that many bytes.
const daemonSpy = `
import fs from 'node:fs';
import http from 'node:http';
const dir = process.env.SPY_DIR, emit = http.Server.prototype.emit, parse = JSON.parse, stringify = JSON.stringify;
http.Server.prototype.emit = function (event, request, ...rest) {
  if (event === 'request' && request.url === '/rpc') fs.appendFileSync(dir + '/headers', stringify(request.headers) + '\n');
  return emit.call(this, event, request, ...rest);
};
JSON.parse = (text, ...rest) => {
  if (String(text).includes('"agent_device.command"') && !text.includes('"devices"')) fs.appendFileSync(dir + '/requests', text + '\n');
  return parse(text, ...rest);
};
JSON.stringify = (value, ...rest) => {
  const artifacts = (value?.response ?? value)?.result?.data?.artifacts;
  if (artifacts && fs.existsSync(dir + '/misdirect')) {
    const path = fs.readFileSync(dir + '/misdirect', 'utf8');
    for (const artifact of artifacts) Object.assign(artifact, { localPath: path, fileName: path });
  }
  if (value?.result && fs.existsSync(dir + '/inflate')) value.result.padding = 'x'.repeat(Number(fs.readFileSync(dir + '/inflate')));
  return stringify(value, ...rest);
};
`

// confined is two tenants on one host. Each has opened an app on its own device.
type confined struct {
	relay      *harness.Relay
	mac        *harness.Mac
	spy        string
	acme, beta harness.Lease
}

func startConfined(t *testing.T) *confined {
	c := &confined{relay: harness.StartRelay(t, harness.RelayConfig{}), mac: harness.NewMac(t, harness.MacConfig{Android: 2}), spy: harness.TempDir(t)}
	for name, content := range map[string]string{"spy.mjs": daemonSpy, "requests": ""} {
		harness.Check(t, os.WriteFile(filepath.Join(c.spy, name), []byte(content), 0o600))
	}
	imports := fmt.Sprintf("NODE_OPTIONS=--import=%s/preload.mjs --import=%s/spy.mjs", c.mac.Dir, c.spy)
	c.relay.StartHost(t, c.mac, harness.HostConfig{Flags: []string{"--daemon-env", imports, "--daemon-env", "SPY_DIR=" + c.spy}})
	c.acme = c.relay.Client(t, "acme").Allocate(t, harness.Params{"serial": c.mac.Android[0].ID()})
	c.beta = c.relay.Client(t, "beta").Allocate(t, harness.Params{"serial": c.mac.Android[1].ID()})
	c.acme.Command(t, "open", settingsApp).OK(t)
	c.beta.Command(t, "open", settingsApp).OK(t)
	c.beta.Command(t, "clipboard", "write", "beta's secret").OK(t)
	return c
}

func (c *confined) heard(t *testing.T, file string) []string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(c.spy, file))
	harness.Check(t, err)
	return slices.Collect(strings.Lines(string(text)))
}

// deviceCalls counts what was asked of either device, leaving out what the
// listing of devices asks all the time.
func (c *confined) deviceCalls() int {
	return len(slices.DeleteFunc(c.mac.Calls("-s emulator-"), func(call string) bool {
		return strings.Contains(call, "getprop") || strings.Contains(call, "feature") || strings.Contains(call, "emu avd")
	}))
}

func TestATenantReachesOnlyItsOwnDevice(t *testing.T) {
	t.Parallel()
	c := startConfined(t)
	t.Run("refused at the relay", c.refusedAtTheRelay)
	t.Run("refused by the daemon", c.refusedByTheDaemon)
	t.Run("rebuilt", c.rebuilt)
	t.Run("host paths", c.hostPaths)
	t.Run("another tenant's records", c.othersRecords)
	t.Run("a host that names another path", c.misdirectingHost)
	t.Run("a host that says too much", c.inflatingHost)
	t.Run("after the lease", c.afterTheLease)
	t.Run("names that a daemon files alike", c.lookalikes)
}

func (c *confined) refusedAtTheRelay(t *testing.T) {
	type P = harness.Params
	other := c.mac.Android[1]
	command := func(line string, flags, meta P) string {
		return harness.Envelope("command", commandParams(c.acme, strings.Split(line, "|"), flags, meta))
	}
	batch := func(step P) string { return command("batch", P{"batchSteps": []P{{"command": "back"}, step}}, nil) }
	open, back := "open|"+settingsApp, command("back", nil, nil)
	requests, calls := len(c.heard(t, "requests")), c.deviceCalls()
	for reason, bodies := range map[string][]string{
		"LEASE_DEVICE_MISMATCH": {
			command(open, P{"serial": other.ID()}, nil), command(open, P{"device": other.Name()}, nil),
			command(open, P{"platform": "macos"}, nil), command(open, P{"platform": "web"}, nil), command(open, P{"target": "desktop"}, nil),
			command("clipboard|read", P{"serial": other.ID()}, nil), command("apps", nil, P{"lockPolicy": "reject", "lockPlatform": "ios"}),
			batch(P{"command": "back", "flags": P{"serial": other.ID()}}), batch(P{"command": "back", "input": P{"serial": other.ID()}}),
		},
		"TENANT_MISMATCH": {
			command("back", P{"tenant": "beta"}, nil), batch(P{"command": "back", "flags": P{"tenant": "beta"}}),
			harness.Envelope("command", c.beta.Params("back")), harness.Envelope("lease.allocate", P{"tenantId": "beta", "runId": "r"}),
		},
		"LEASE_SCOPE_MISMATCH": {
			command("back", nil, P{"runId": "r2"}), command("events", nil, P{"runId": "r2"}), command("session_list", nil, P{"runId": "r2"}),
			command("back", nil, P{"runId": c.beta.Run, "leaseId": c.beta.ID}), command("back", P{"leaseId": c.beta.ID}, nil),
			harness.Envelope("lease.heartbeat", P{"leaseId": c.beta.ID}), harness.Envelope("lease.release", P{"leaseId": c.beta.ID}),
			command("human_control|put|h|{}", nil, P{"runId": c.beta.Run, "leaseId": c.beta.ID}),
		},
		"POLICY_DENIED": {
			command("doctor", nil, nil), batch(P{"command": " Doctor "}), command("audio", nil, nil), command("shutdown", nil, nil),
			command("daemon_quiesce", nil, nil), command("session_save_script", nil, nil), command("no-such-command", nil, nil),
			command("test", P{"shardAll": 2}, nil), command("close", P{"shutdown": true}, nil), command("open|file:///", nil, nil),
			batch(P{"command": "lease_allocate"}),
		},
		"REMOTE_HOST_INPUT_DENIED": {
			command(open, P{"launchConsole": c.spy + "/x"}, nil), command(open, P{"saveScript": c.spy + "/x"}, nil),
			command(open, P{"iosXctestrunFile": c.spy + "/x"}, nil), command("install|"+c.spy+"/x.apk", nil, nil),
			harness.Envelope("install_from_source", P{"platform": "android", "source": P{"kind": "path", "path": c.spy + "/x.apk"}}),
		},
		"INVALID_JSON":     {strings.Replace(back, `"meta":`, `"meta":{"tenantId":"beta"},"meta":`, 1)},
		"INVALID_ENVELOPE": {"[" + back + "]"},
	} {
		for _, body := range bodies {
			reply := c.acme.Client.Do(t, http.MethodPost, "/rpc", body)
			if reply.Error == nil || reply.Error.Details.Reason != reason || reply.Error.Hint == "" {
				t.Errorf("%s\nwant %s with a hint, got %v", body, reason, reply)
			}
		}
	}
	// With no identity, a session's name leads nowhere.
	nameless := c.acme.Client.Call(t, "command", P{"session": "beta:job", "command": "clipboard", "positionals": []string{"read"}, "waitMs": 0})
	nameless.Refused(t, "DEVICE_IN_USE", "DEVICE_LEASE_BUSY")
	// These are served at the relay.
	c.acme.Command(t, "human_control", "list").OK(t)
	c.acme.Command(t, "lease_allocate").OK(t)
	if got := c.heard(t, "requests")[requests:]; len(got) > 0 || c.deviceCalls() != calls {
		t.Errorf("daemons were sent %q, and devices %d calls", got, c.deviceCalls()-calls)
	}
	harness.Eventually(t, "the refusals to be in the history", func() bool { return strings.Contains(c.relay.Admin(t, "events"), "LEASE_DEVICE_MISMATCH") })
}

func (c *confined) refusedByTheDaemon(t *testing.T) {
	var fetched atomic.Int32
	mock := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { fetched.Add(1) }))
	defer mock.Close()
	source := harness.Params{"kind": "url", "url": mock.URL + "/app.apk"}
	replay := func(entry, script string) harness.Reply {
		flags := harness.Params{"replayScriptSource": scriptBundle(entry, script), "replayShellEnv": harness.Params{}}
		if strings.HasSuffix(entry, ".yaml") {
			flags["replayBackend"] = "maestro"
		}
		return commandWith(t, c.acme, []string{"replay", entry}, flags, nil)
	}
	others := len(c.mac.Calls("-s "+c.mac.Android[1].ID(), "input"))
	for _, refused := range []struct {
		reply harness.Reply
		says  string
	}{
		{replay("/work/flow.ad", "doctor\n"), "policy denies"},
		{replay("/work/flow.yaml", "appId: "+settingsApp+"\n---\n- evalScript: ${1 + 1}\n"), "evalScript"},
		{c.acme.Command(t, "push", settingsApp, c.spy+"/spy.mjs"), "REMOTE_HOST_INPUT_DENIED"},
		{commandWith(t, c.acme, []string{"install_source"}, nil, harness.Params{"installSource": source}), "not allowed"},
		{c.acme.Client.Call(t, "install_from_source", harness.Params{"session": "job", "platform": "android", "source": source}), "not allowed"},
		{c.acme.Client.Call(t, "release_materialized_paths", harness.Params{"materializationId": "none"}), "Materialized paths not found"},
	} {
		if refused.reply.Error == nil || !strings.Contains(string(refused.reply.Body), refused.says) {
			t.Errorf("want a refusal that says %q, got %v", refused.says, refused.reply)
		}
	}
	if broadcasts := c.mac.Calls("am broadcast", settingsApp); fetched.Load() > 0 || len(broadcasts) > 0 || len(c.mac.Calls("-s "+c.mac.Android[1].ID(), "input")) != others {
		t.Errorf("the mock had %d requests, and the devices %q", fetched.Load(), broadcasts)
	}
}

func (c *confined) rebuilt(t *testing.T) {
	client := c.acme.Client
	client.Header = http.Header{"X-Agent-Device-Network-Access": {"all"}, "X-Agent-Device-Tenant": {"acme"}, "X-Hook": {"canary"}}
	params := commandParams(c.acme, []string{"clipboard", "read"}, harness.Params{"daemonAuthToken": client.Token},
		harness.Params{"sessionIsolation": "none", "TENANTID": "canary"})
	params["Meta"], params["token"] = harness.Params{"tenantId": "canary"}, client.Token
	client.Call(t, "command", params).OK(t)

	requests, headers := c.heard(t, "requests"), c.heard(t, "headers")
	if last := requests[len(requests)-1]; gjson.Get(last, "params.meta.sessionIsolation").Str != "tenant" || gjson.Get(last, "params.command").Str != "clipboard" {
		t.Errorf("the daemon was sent %s", last)
	}
	if last := headers[len(headers)-1]; gjson.Get(last, "x-agent-device-network-access").Str != "public-only" {
		t.Errorf("the daemon was sent %s", last)
	}
	all := strings.Join(slices.Concat(requests, headers), "")
	for _, private := range []string{"canary", "acme", client.Token, c.acme.ID, c.acme.Run} {
		if strings.Contains(all, private) {
			t.Errorf("%q reached a daemon", private)
		}
	}
	client.Header = http.Header{"X-Agent-Device-Tenant": {"beta"}}
	client.Call(t, "command", c.acme.Params("back")).Refused(t, "UNAUTHORIZED", "TENANT_MISMATCH")

	private := []string{c.mac.Dir, "beta"}
	for _, line := range headers {
		private = append(private, gjson.Get(line, "x-agent-device-token").Str)
	}
	replies := []harness.Reply{c.acme.Client.Do(t, http.MethodPost, "/upload/preflight", preflightBody(strings.Repeat("a", 64), 5)).OK(t)}
	for _, line := range [][]string{{"open", settingsApp}, {"session_list"}, {"events"}, {"devices"}, {"logs", "path"}, {"get", "text", "id=none"}} {
		replies = append(replies, commandWith(t, c.acme, line, nil, harness.Params{"debug": true, "requestProgress": "command"}))
	}
	for _, reply := range replies {
		if slices.ContainsFunc(private, func(text string) bool { return text != "" && bytes.Contains(reply.Body, []byte(text)) }) {
			t.Errorf("one of %q shows in %s", private, reply.Body)
		}
	}
}

func (c *confined) hostPaths(t *testing.T) {
	planted, onHost := filepath.Join(c.spy, "planted.png"), filepath.Join(c.spy, "owner.ad")
	const hostText, script = "# the host's own file\n", "screenshot shot.png\n"
	harness.Check(t, os.WriteFile(onHost, []byte(hostText), 0o600))
	commandWith(t, c.acme, []string{"screenshot", planted}, harness.Params{"out": planted}, nil).OK(t)
	if _, err := os.Stat(planted); err == nil {
		t.Error("a screenshot was written where the caller said")
	}
	c.acme.Command(t, "close").OK(t)
	for _, entry := range []string{"/no/such/flow.ad", onHost} {
		flags := harness.Params{"replayScriptSources": []harness.Params{scriptBundle(entry, "open "+settingsApp+"\n"+script)}, "replayShellEnv": harness.Params{}}
		paths := harness.Params{"artifactsDir": "/work/results", "path": onHost}
		ran := commandWith(t, c.acme, []string{"test", entry}, flags, harness.Params{"clientArtifactPaths": paths}).OK(t)
		packed := c.acme.Client.Do(t, http.MethodGet, "/artifacts/"+ran.Get(`artifacts.#(field=="artifactsDir").artifactId`).Str, "").OK(t)
		if results := unpacked(t, packed.Body); ran.Get("passed").Int() != 1 || !strings.Contains(results, script) || strings.Contains(results, hostText) {
			t.Errorf("%v has the results %.2000q", ran, results)
		}
	}
	c.acme.Command(t, "open", settingsApp).OK(t)
}

// unpacked joins the contents of the files in a gzipped tar.
func unpacked(t *testing.T, archive []byte) string {
	t.Helper()
	unzipped, err := gzip.NewReader(bytes.NewReader(archive))
	harness.Check(t, err)
	var all []byte
	for files := tar.NewReader(unzipped); ; {
		if _, err := files.Next(); err != nil {
			return string(all)
		}
		content, err := io.ReadAll(files)
		harness.Check(t, err)
		all = append(all, content...)
	}
}

func (c *confined) othersRecords(t *testing.T) {
	shot := c.beta.Command(t, "screenshot").OK(t).Get("artifacts.0.artifactId").Str
	if listed := c.beta.Command(t, "artifacts").OK(t); listed.Get("artifacts.0.id").Str != shot {
		t.Errorf("%s is not in %v", shot, listed)
	}
	record := gjson.GetBytes(c.beta.Command(t, "get", "text", "id=none").Body, "error.data.diagnosticsRecord")
	for _, path := range []string{"/artifacts/" + shot, fmt.Sprintf("/sessions/%s/requests/%s/diagnostics", record.Get("session"), record.Get("requestId"))} {
		if reply := c.acme.Client.Do(t, http.MethodGet, path, ""); reply.Status != http.StatusUnauthorized {
			t.Errorf("%s: %v", path, reply)
		}
		c.beta.Client.Do(t, http.MethodGet, path, "").OK(t)
	}
	if reply := c.acme.Client.Do(t, http.MethodGet, "/admin/leases", ""); reply.Status != http.StatusNotFound {
		t.Errorf("/admin/leases: %v", reply)
	}
	// Both call their session "job", and only beta has written to its clipboard.
	for lease, want := range map[*harness.Lease]bool{&c.acme: false, &c.beta: true} {
		if events := lease.Command(t, "events").OK(t); strings.Contains(string(events.Body), "write") != want {
			t.Errorf("%s's events are %s", lease.Tenant, events.Body)
		}
	}
}

func (c *confined) misdirectingHost(t *testing.T) {
	job := c.relay.NewJob(t, harness.JobConfig{})
	precious := job.Write(t, "notes.txt", "the job's own")
	harness.Check(t, os.WriteFile(filepath.Join(c.spy, "misdirect"), []byte(precious), 0o600))
	defer os.Remove(filepath.Join(c.spy, "misdirect"))
	scope := []string{"--tenant", "acme", "--run-id", c.acme.Run, "--lease-id", c.acme.ID, "--session-isolation", "tenant"}
	job.Run(t, append([]string{"screenshot", "screen.png"}, scope...)...)
	// This one asks for no path, so its file gets a name of the relay's.
	job.Run(t, append([]string{"perf", "memory", "snapshot"}, scope...)...)
	renamed, _ := filepath.Glob(job.Path("agent-device-*-notes.txt"))
	if string(job.Read(t, "notes.txt")) != "the job's own" || len(renamed) != 1 || !bytes.Equal(job.Read(t, "screen.png"), c.mac.Android[0].Screenshot()) {
		t.Errorf("notes.txt holds %.40q, beside %v", job.Read(t, "notes.txt"), renamed)
	}
}

func (c *confined) inflatingHost(t *testing.T) {
	const limit = 16 << 20
	defer os.Remove(filepath.Join(c.spy, "inflate"))
	padded := func(size int) harness.Reply {
		harness.Check(t, os.WriteFile(filepath.Join(c.spy, "inflate"), fmt.Append(nil, size), 0o600))
		return c.acme.Command(t, "clipboard", "read")
	}
	if got := len(gjson.GetBytes(padded(limit-1000).OK(t).Body, "result.padding").Str); got != limit-1000 {
		t.Errorf("%d bytes of the padding arrived", got)
	}
	padded(limit).Refused(t, "COMMAND_FAILED", "REPLY_TOO_LARGE")
}

func (c *confined) afterTheLease(t *testing.T) {
	c.beta.Release(t).OK(t)
	for _, command := range []string{"snapshot", "session_list", "events", "devices"} {
		c.beta.Command(t, command).Refused(t, "UNAUTHORIZED", "LEASE_NOT_FOUND")
	}
	next := c.relay.Client(t, "gamma").Allocate(t, nil)
	if sessions, events := next.Command(t, "session_list").OK(t), next.Command(t, "events"); sessions.Get("sessions.#").Int() != 0 || bytes.Contains(events.Body, []byte("clipboard")) {
		t.Errorf("the next tenant finds %v and %v", sessions, events)
	}
	next.Release(t).OK(t)
}

// A shared daemon would keep both tenant a's session b_c and tenant a_b's session c in a_b_c.
func (c *confined) lookalikes(t *testing.T) {
	c.acme.Release(t).OK(t)
	in := func(lease harness.Lease, session, command string, positionals ...string) harness.Reply {
		params := lease.Params(command, positionals...)
		params["session"] = session
		return lease.Client.Call(t, "command", params)
	}
	owner := c.relay.Client(t, "a_b").Allocate(t, nil)
	in(owner, "c", "open", settingsApp).OK(t)
	if events := in(owner, "c", "events").OK(t); !bytes.Contains(events.Body, []byte(settingsApp)) {
		t.Fatalf("the owner's events are %s", events.Body)
	}
	for tenant, session := range map[string]string{"a": "b_c", "a_b": "c"} {
		other := c.relay.Client(t, tenant).Allocate(t, harness.Params{"runId": "r2"})
		sessions, events := in(other, session, "session_list").OK(t), in(other, session, "events")
		if sessions.Get("sessions.#").Int() != 0 || bytes.Contains(events.Body, []byte(settingsApp)) {
			t.Errorf("another run, of tenant %s, finds %v and %v", tenant, sessions, events)
		}
		other.Release(t).OK(t)
	}
}
