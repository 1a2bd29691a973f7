package auth

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/test/harness"
)

func writeModule(t *testing.T, source string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "my hook #1.mjs")
	harness.Check(t, os.WriteFile(path, []byte(source), 0o600))
	return path
}

func useNode(t *testing.T) {
	t.Helper()
	t.Setenv("PATH", filepath.Dir(harness.Node(t))+":"+os.Getenv("PATH"))
}

// testVerdicts needs a hook that returns the JSON in the header x-verdict.
func testVerdicts(t *testing.T, a *Authority) {
	t.Helper()
	acme, _ := issue(t, a, Grant{Tenant: "acme"})
	anyTenant, _ := issue(t, a, Grant{AnyTenant: true})
	for _, c := range []struct{ verdict, forAcme, forAny string }{
		{`true`, "acme", ReasonHookRefused},
		{`{"ok":true}`, "acme", ReasonHookRefused},
		{`{"tenantId":" acme "}`, "acme", "acme"},
		{`{"ok":true,"tenantId":"other"}`, ReasonTenantMismatch, "other"},
		{`false`, ReasonHookRefused, ReasonHookRefused},
		{`{"ok":false,"tenantId":"acme"}`, ReasonHookRefused, ReasonHookRefused},
		{``, ReasonHookRefused, ReasonHookRefused},
		{`null`, ReasonHookRefused, ReasonHookRefused},
		{`{}`, ReasonHookRefused, ReasonHookRefused},
		{`"true"`, ReasonHookRefused, ReasonHookRefused},
		{`{"ok":"false"}`, ReasonHookFailed, ReasonHookFailed},
		{`{"tenantId":"a b"}`, ReasonHookFailed, ReasonHookFailed},
		{`{"tenantId":"proxy"}`, ReasonHookFailed, ReasonHookFailed},
		{`{"ok":true,"tenantId":7}`, ReasonHookFailed, ReasonHookFailed},
		{`{"ok":true`, ReasonHookFailed, ReasonHookFailed},
	} {
		for token, want := range map[string]string{acme: c.forAcme, anyTenant: c.forAny} {
			p, err := asCaller(a, token, "X-Verdict", c.verdict, headerTenant, "acme")
			if want == strings.ToUpper(want) {
				wantReason(t, err, want)
			} else if err != nil || p.Tenant != want || p.UploadOwner() != want || p.Reaches("third", p.TokenID) {
				t.Errorf("%s gives %+v, %v", c.verdict, p, err)
			}
		}
	}
	worded := refused(t, a, acme, ReasonHookRefused, "X-Verdict", `{"ok":false,"code":"INVALID_ARGS","message":"Not today","details":{"hint":"Come back"}}`)
	if worded.Message != "Not today" || worded.Hint != "Come back" || worded.Code != "INVALID_ARGS" || worded.HTTPStatus() != http.StatusUnauthorized {
		t.Errorf("the hook's own wording became %+v", worded)
	}
	refused(t, a, "wrong", ReasonTokenInvalid, "X-Verdict", `{"tenantId":"acme"}`)
}

func TestModuleHook(t *testing.T) {
	useNode(t)
	t.Setenv("DEVICE_RELAY_DATABASE_URL", "secret")
	module := writeModule(t, `
		export async function check({headers}) {
			process.stdout.write('{"id":1,"verdict":true}\n'); // throws if the relay has stopped reading
			if (process.env.DEVICE_RELAY_DATABASE_URL) throw new Error("the relay's secrets are here");
			switch (headers["x-do"]) {
			case "pid": return {tenantId: String(process.pid)};
			case "hang": await new Promise(() => {});
			case "spin": Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);
			case "exit": process.exit(3);
			}
			await new Promise((resolve) => setTimeout(resolve, Math.random() * 5));
			return headers["x-verdict"] ? JSON.parse(headers["x-verdict"]) : undefined;
		}`)
	run := func(name string, test func(t *testing.T, a *Authority, token string)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pid := 0
			t.Cleanup(func() { // runs after Run has returned
				if pid != 0 && syscall.Kill(pid, 0) == nil {
					t.Error("the child outlives Run")
				}
			})
			a := start(t, newStore(t), Config{Hook: module, HookExport: "check"})
			token, _ := issue(t, a, Grant{AnyTenant: true})
			test(t, a, token)
			harness.Eventually(t, "the hook to answer", func() bool {
				p, err := asCaller(a, token, "X-Do", "pid")
				pid = int(gjson.Parse(p.Tenant).Int())
				return err == nil
			})
		})
	}
	run("verdicts", func(t *testing.T, a *Authority, _ string) { testVerdicts(t, a) })
	run("one process answers each caller its own verdict, while another hangs", func(t *testing.T, a *Authority, token string) {
		pid := admitted(t, a, token, "X-Do", "pid").Tenant
		body := fmt.Appendf(nil, "{\n\"text\": \"\u2028%s\"}", strings.Repeat("é", 100_000))
		var callers sync.WaitGroup
		for i := range 20 {
			callers.Go(func() {
				p, err := a.Caller(request("POST /rpc", token, "X-Verdict", fmt.Sprintf(`{"tenantId":"t%d"}`, i)), &RPC{Body: body})
				if err != nil || p.Tenant != fmt.Sprint("t", i) {
					t.Errorf("caller %d got %+v, %v", i, p, err)
				}
			})
		}
		refused(t, a, token, ReasonHookFailed, "X-Verdict", `{"ok":false,"message":"`+strings.Repeat("x", maxVerdict)+`"}`)
		refused(t, a, token, ReasonHookFailed, "X-Do", "hang")
		callers.Wait()
		if later := admitted(t, a, token, "X-Do", "pid").Tenant; later != pid {
			t.Errorf("process %s became %s", pid, later)
		}
	})
	for _, fault := range []string{"spin", "exit"} {
		run(fault, func(t *testing.T, a *Authority, token string) { refused(t, a, token, ReasonHookFailed, "X-Do", fault) })
	}
}

func TestHookThatCannotLoadRefuses(t *testing.T) {
	useNode(t)
	missing := filepath.Join(t.TempDir(), "hook.js")
	a := start(t, newStore(t), Config{Hook: missing})
	token, _ := issue(t, a, Grant{Tenant: "acme"})
	refused(t, a, token, ReasonHookFailed)
	refused(t, start(t, a.store, Config{Hook: writeModule(t, `export const other = () => true`)}), token, ReasonHookFailed)

	harness.Check(t, os.WriteFile(missing, []byte(`module.exports = () => true`), 0o600))
	harness.Eventually(t, "the mended hook to load", func() bool { _, err := asCaller(a, token); return err == nil })

	t.Setenv("PATH", "")
	refused(t, start(t, a.store, Config{Hook: missing}), token, ReasonHookFailed)
}

func TestWebhook(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		input, _ := io.ReadAll(r.Body)
		headers := gjson.GetBytes(input, "headers")
		if status := headers.Get("x-status"); status.Exists() && r.URL.Path == "/" {
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(int(status.Int()))
		}
		fmt.Fprint(w, headers.Get("x-verdict").Str)
	}))
	a := start(t, newStore(t), Config{Hook: server.URL})
	testVerdicts(t, a)
	token, _ := issue(t, a, Grant{Tenant: "acme"})
	for status, reason := range map[string]string{"401": ReasonHookRefused, "403": ReasonHookRefused, "307": ReasonHookFailed, "500": ReasonHookFailed} {
		refused(t, a, token, reason, "X-Verdict", "true", "X-Status", status)
	}
	server.Close()
	refused(t, a, token, ReasonHookFailed, "X-Verdict", "true")

	if _, err := newHook(Config{Hook: "http://hook.test"}, nil); err == nil {
		t.Error("a webhook may be sent tokens over plain HTTP")
	}
}

// The same requests go to a real daemon and to us, and one module records what it is given.
func TestHookIsGivenWhatTheDaemonGivesIt(t *testing.T) {
	useNode(t)
	record := filepath.Join(t.TempDir(), "input.json")
	module := writeModule(t, fmt.Sprintf(`
		import fs from "node:fs";
		export default (input) => { fs.writeFileSync(%q, JSON.stringify(input)); return false; }`, record))
	daemon := harness.NewMac(t, harness.MacConfig{}).StartDaemon(t, "AGENT_DEVICE_HTTP_AUTH_HOOK="+module)
	a := start(t, newStore(t), Config{Hook: module})
	relay := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var rpc *RPC
		if body, _ := io.ReadAll(r.Body); r.URL.Path == "/rpc" {
			rpc = &RPC{Body: body}
		}
		_, _ = a.Caller(r, rpc)
	}))
	defer relay.Close()
	ours := harness.Client{URL: relay.URL}
	ours.Token, _ = issue(t, a, Grant{Tenant: "acme"})

	given := func(client harness.Client, target, body string) any {
		client.Header = http.Header{headerTenant: {"acme"}, "X-Twice": {"a", "b"}}
		method, path, _ := strings.Cut(target, " ")
		client.Do(t, method, path, body)
		text, err := os.ReadFile(record)
		harness.Check(t, err)
		harness.Check(t, os.Remove(record))
		text = regexp.MustCompile(`req:7:[^"]+`).ReplaceAll(text, []byte("RANDOM"))
		return gjson.Parse(strings.NewReplacer(client.Token, "TOKEN", strings.TrimPrefix(client.URL, "http://"), "HOST").Replace(string(text))).Value()
	}
	compare := func(target, body string) {
		if diff := cmp.Diff(given(daemon, target, body), given(ours, target, body)); diff != "" {
			t.Errorf("%s %s (-daemon +relay):\n%s", target, body, diff)
		}
	}
	for _, target := range []string{
		"POST /upload", "POST /upload/preflight", "PUT /upload/direct/id1", "POST /upload/finalize",
		"GET /artifacts", "GET /artifacts/id2", "GET /sessions/acme%3Ajob/requests/r1/diagnostics",
	} {
		compare(target, "")
	}
	for _, call := range [][2]string{
		{"command", `{"command":"devices"}`},
		{"command", `{"session":"s","command":"open","positionals":["app"],"flags":{"platform":"ios"},"runtime":{"platform":"ios"},"meta":{"tenantId":"acme","requestId":"r"}}`},
		{"lease.allocate", `{"session":"s","tenant":"acme","runId":"run","ttlMs":60000,"backend":"ios-simulator","provider":"proxy","platform":"ios","clientId":"c"}`},
		{"lease.heartbeat", `{"leaseId":"abc","tenantId":"acme"}`},
		{"lease.release", `{"leaseId":"abc"}`},
		{"install_from_source", `{"platform":"android","source":{"kind":"url","url":"https://builds.test/app.apk"},"retainPaths":true}`},
		{"release_materialized_paths", `{"materializationId":"m"}`},
	} {
		compare("POST /rpc", fmt.Sprintf(`{"jsonrpc":"2.0","id":7,"method":"agent_device.%s","params":%s}`, call[0], call[1]))
	}
}

// Whatever the body, the hook gets one line of JSON or is not called.
func FuzzHookInput(f *testing.F) {
	f.Add("{\"id\":1,\n\"method\":\"agent_device.command\",\"params\":{\"meta\":{\"a\":[1]},\"positionals\":[\"x\"]}}")
	f.Fuzz(func(t *testing.T, body string) {
		input, err := hookInput(request("POST /rpc", ""), &RPC{Body: []byte(body)}, "token")
		if err == nil && (!gjson.ValidBytes(input) || strings.Contains(string(input), "\n")) {
			t.Errorf("the input is %q", input)
		}
	})
}
