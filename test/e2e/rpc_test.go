package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/test/harness"
)

func TestLeaseCalls(t *testing.T) {
	t.Parallel()
	type P = harness.Params
	relay := harness.StartRelay(t, harness.RelayConfig{})
	pool := relay.StartHosts(t, harness.HostConfig{Flags: []string{"--label", "site=lab"}}, harness.MacConfig{Android: 2, IOS: 1})
	client, android := pool.Client(t, "acme"), pool.Hosts[0].Android

	t.Run("a repeat, in every spelling, is the same lease", func(t *testing.T) {
		lease := client.Allocate(t, P{"runId": "curl"})
		defer lease.Release(t)
		for _, body := range []string{
			strings.Replace(harness.Envelope("lease.allocate", P{"runId": "curl"}), "agent_device.", "agent-device.", 1),
			harness.Envelope("command", P{"command": "lease_allocate", "meta": P{"tenantId": "proxy", "runId": "curl"}}),
			harness.Envelope("lease.allocate", P{"runId": "curl", "session": "s", "leaseId": strings.ToUpper(lease.ID)}),
		} {
			if reply := client.Do(t, http.MethodPost, "/agent-device/rpc", body); client.LeaseIn(t, reply).ID != lease.ID || !reply.Get("reused").Bool() {
				t.Errorf("%s: %v", body, reply)
			}
		}
		twin := client.Allocate(t, P{"runId": "curl", "session": "s"})
		if released := twin.Command(t, "lease_release").OK(t); twin.ID == lease.ID || !released.Get("released").Bool() || twin.Release(t).OK(t).Get("released").Bool() {
			t.Errorf("a sandbox with the same run got %+v, and its release says %v", twin, released)
		}

		// The lease reserved the simulator, and moves when its first command asks.
		commandWith(t, lease, []string{"open", settingsApp}, P{"serial": android[1].ID()}, P{"lockPlatform": "android"}).OK(t)
		beat := commandWith(t, lease, []string{"lease_heartbeat"}, nil, P{"deviceKey": lease.DeviceKey, "leaseTtlMs": 20_000}).OK(t)
		if !strings.HasPrefix(lease.DeviceKey, "ios:") || beat.Get("lease.deviceKey").Str != "android:mobile:"+android[1].ID() ||
			android[1].Foreground() != settingsApp || beat.Get("lease.expiresAt").Int()-beat.Get("lease.heartbeatAt").Int() != 20_000 {
			t.Errorf("the lease began on %s and is now %v", lease.DeviceKey, beat)
		}
		if listed := lease.Command(t, "devices").OK(t); listed.Get("devices.#.id").Raw != `["`+android[1].ID()+`"]` {
			t.Errorf("a used lease lists %v", listed)
		}
	})

	t.Run("a device key is strict unless it is the run's own", func(t *testing.T) {
		key := "android:mobile:" + android[1].ID()
		holder := client.Allocate(t, P{"deviceKey": key})
		defer holder.Release(t)
		busy := client.Call(t, "lease.allocate", client.Allocation(P{"deviceKey": key, "waitMs": 0})).Refused(t, "DEVICE_IN_USE", "DEVICE_LEASE_BUSY")
		granted := client.Call(t, "lease.allocate", P{"runId": "curl", "session": "s", "deviceKey": key, "hostLabels": P{"site": "lab"}, "osVersion": ">=26"})
		again := client.LeaseIn(t, granted)
		defer again.Release(t)
		if !busy.Retriable || again.DeviceKey != "android:mobile:"+android[0].ID() || granted.Get("lease.device.osVersion").Int() < 26 {
			t.Errorf("got %+v and %v", busy, granted)
		}
		listed := client.Call(t, "command", P{"command": "devices", "meta": P{"tenantId": "acme", "runId": "new", "leaseProvider": "proxy"}, "flags": P{"platform": "android"}})
		if listed.OK(t).Get("devices.#.booted").Raw != "[false,false]" {
			t.Errorf("the busy devices are listed as %v", listed)
		}
		source := P{"platform": "android", "source": P{"kind": "github-actions-artifact"}}
		if failure := client.Call(t, "install_from_source", source).Refused(t, "INVALID_ARGS", "LEASE_SCOPE_REQUIRED"); !strings.Contains(failure.Hint, "leaseId") {
			t.Errorf("with two leases, the hint is %q", failure.Hint)
		}
	})

	t.Run("mistakes", func(t *testing.T) {
		allocate := func(params P) string { return harness.Envelope("lease.allocate", client.Allocation(params)) }
		for body, want := range map[string]string{
			allocate(P{"ttlMs": 0}):                              "400 -32000 INVALID_TTL",
			allocate(P{"runId": "a b"}):                          "400 -32602 INVALID_PARAMS",
			allocate(P{"leaseId": "mine"}):                       "400 -32602 INVALID_PARAMS",
			allocate(P{"backend": "macos-app"}):                  "400 -32602 INVALID_PARAMS",
			allocate(P{"osVersion": "newest"}):                   "400 -32000 INVALID_SELECTOR",
			allocate(P{"hostLabels": "site=moon"}):               "404 -32000 NO_MATCHING_DEVICE",
			allocate(P{"provider": "elsewhere"}):                 "500 -32000 provider-not-registered",
			allocate(P{"note": strings.Repeat("x", 1<<20)}):      "413 -32000 BODY_TOO_LARGE",
			allocate(P{"token": "nonsense"}):                     "401 -32000 TOKEN_INVALID",
			harness.Envelope("lease.heartbeat", P{}):             "400 -32000 LEASE_SCOPE_REQUIRED",
			harness.Envelope("lease.renew", P{}):                 "404 -32601 UNKNOWN_METHOD",
			`{"params":{"a":` + strings.Repeat("[", 100_000):     "400 -32700 INVALID_JSON",
			harness.Envelope("lease.heartbeat", P{"leaseId": 1}): "400 -32602 INVALID_PARAMS",
		} {
			reply := client.Do(t, http.MethodPost, "/rpc", body)
			id := gjson.GetBytes(reply.Body, "error.data.diagnosticId").Str
			if reply.Error == nil || fmt.Sprint(reply.Status, reply.RPCCode, " "+reply.Error.Details.Reason) != want ||
				reply.Error.Hint == "" || id == "" || id != reply.Header.Get("X-Request-Id") {
				t.Errorf("%.200s: want %s with a hint and the request's id, got %v", body, want, reply)
			}
		}
	})
}

// silentCall sends a request whose answer is held up, and returns the rest of its
// response once a keep-alive has come.
func silentCall(ctx context.Context, client harness.Client, method string, params harness.Params) (rest func() string, err error) {
	response, err := client.Open(ctx, http.MethodPost, "/rpc", strings.NewReader(harness.Envelope(method, params)))
	if err != nil {
		return nil, err
	}
	body := bufio.NewReader(response.Body)
	if line, err := body.ReadString('\n'); line != "\n" {
		return nil, fmt.Errorf("the response begins with %q: %w", line, err)
	}
	return func() string {
		defer response.Body.Close()
		text, _ := io.ReadAll(body)
		return response.Header.Get("Content-Type") + " " + strings.TrimSpace(string(text))
	}, nil
}

func TestSilentCallsAreKeptAlive(t *testing.T) {
	t.Parallel()
	type P = harness.Params
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	client, device := pool.Client(t, "acme"), pool.Hosts[0].Android[0]
	lease := client.Allocate(t, nil)
	lease.Command(t, "open", settingsApp).OK(t)
	device.Hold()

	// The CLI waits in the queue, and reads its answer from behind the keep-alives.
	waiter := pool.NewJob(t, harness.JobConfig{}).Start(t, "open", settingsApp, "--wait", "120000")
	harness.Eventually(t, "the CLI to queue", func() bool { return len(harness.AdminJSON[[]any](t, pool.Relay, "queue", "list")) == 1 })
	leaving, leave := context.WithCancel(t.Context())
	defer leave()
	calls := []struct {
		ctx    context.Context // a table
		method string
		params P
		begins string
		rest   func() string
	}{
		{t.Context(), "command", lease.Params("press", "10", "10"), `application/json {"jsonrpc":"2.0","id":"1","result"`, nil},
		{t.Context(), "command", commandParams(lease, []string{"press", "10", "10"}, nil, P{"requestProgress": "command"}), `application/x-ndjson {"type":"response"`, nil},
		{leaving, "lease.allocate", client.Allocation(nil), "", nil},
	}
	alive := make(chan error)
	for i := range calls {
		go func() {
			var err error
			calls[i].rest, err = silentCall(calls[i].ctx, client, calls[i].method, calls[i].params)
			alive <- err
		}()
	}
	for range calls {
		harness.Check(t, <-alive)
	}
	leave()
	device.Resume()
	for _, call := range calls {
		if rest := call.rest(); !strings.HasPrefix(rest, call.begins) {
			t.Errorf("want %s, got %s", call.begins, rest)
		}
	}
	lease.Release(t).OK(t)
	waiter.Succeed(t)
	if queue := harness.AdminJSON[[]any](t, pool.Relay, "queue", "list"); len(queue) != 0 {
		t.Errorf("a caller who left still waits: %v", queue)
	}
}

func TestProgressComesAsItHappensAndAHangUpCancels(t *testing.T) {
	t.Parallel()
	type P = harness.Params
	lease := harness.StartPool(t, harness.MacConfig{Android: 1}).Client(t, "acme").Allocate(t, nil)
	flags := P{"replayScriptSources": []P{scriptBundle("/work/flow.ad", "open "+settingsApp+"\nwait 600000\n")}, "replayShellEnv": P{}}
	params := commandParams(lease, []string{"test", "/work/flow.ad"}, flags, P{"requestProgress": "replay-test"})
	ctx, hangUp := context.WithTimeout(t.Context(), harness.Patience)
	defer hangUp()
	response, err := lease.Client.Open(ctx, http.MethodPost, "/rpc", strings.NewReader(harness.Envelope("command", params)))
	harness.Check(t, err)
	defer response.Body.Close()
	// The script is far from its end when it reports the step that waits.
	for body, line := bufio.NewReader(response.Body), ""; gjson.Get(line, "event.stepCommand").Str != "wait"; {
		line, err = body.ReadString('\n')
		harness.Check(t, err)
	}
	hangUp()
	harness.Eventually(t, "the cancelled test to close its session", func() bool {
		return lease.Command(t, "session_list").OK(t).Get("sessions.#").Int() == 0
	})
	lease.Command(t, "open", settingsApp).OK(t)
}

func TestATenantAtItsLimitHoldsUpNobody(t *testing.T) {
	t.Parallel()
	const limit = 512
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	acme, beta := pool.Client(t, "acme"), pool.Client(t, "beta")
	lease := acme.Allocate(t, nil)
	flood, stop := context.WithCancel(t.Context())
	defer stop()
	// Each of these waits for a device, under the same implicit lease.
	answers := make(chan harness.Reply, limit+1)
	for range limit + 1 {
		go func() {
			reply, _ := acme.TryCall(flood, "command", harness.Params{"command": "back", "waitMs": 600_000})
			answers <- reply
		}()
	}
	if first := <-answers; !first.Refused(t, "COMMAND_FAILED", "TOO_MANY_REQUESTS").Retriable || first.Status != http.StatusTooManyRequests {
		t.Errorf("got %v", first)
	}
	lease.Heartbeat(t).OK(t)
	beta.Call(t, "command", harness.Params{"command": "devices"}).OK(t)
	stop()
	harness.Eventually(t, "the tenant to be served again", func() bool { return lease.Command(t, "devices").Error == nil })
}

func TestStrangersLargeBodiesAreBoundedAndHoldUpNoTenant(t *testing.T) {
	t.Parallel()
	client := harness.StartRelay(t, harness.RelayConfig{}).Client(t, "acme")
	large := harness.Params{"command": "devices", "note": strings.Repeat("x", 1_000_000)}
	body := harness.Envelope("command", large)
	// Nine of these are more than one address may have in flight. Each lacks its last byte.
	statuses := make(chan string, 9)
	var senders []net.Conn
	for range cap(statuses) {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", strings.TrimPrefix(client.URL, "http://"))
		harness.Check(t, err)
		senders = append(senders, conn)
		go fmt.Fprintf(conn, "POST /rpc HTTP/1.1\r\nHost: relay\r\nContent-Length: %d\r\n\r\n%s", len(body)+1, body)
		go func() {
			status, _ := bufio.NewReader(conn).ReadString('\n')
			statuses <- status
		}()
	}
	if status := <-statuses; !strings.Contains(status, "429") {
		t.Errorf("the first answer is %q", status)
	}
	client.Call(t, "command", large).OK(t)
	for _, conn := range senders {
		harness.Check(t, conn.Close())
	}
	large["token"], client.Token = client.Token, ""
	harness.Eventually(t, "a large body with its token inside to be taken again", func() bool {
		reply, err := client.TryCall(t.Context(), "command", large)
		return err == nil && reply.Error == nil
	})
}
