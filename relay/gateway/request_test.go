package gateway

import (
	"bytes"
	stdjson "encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

const testHandle = "0123456789abcdef"

// cliPress is a call as the 0.21 CLI sends it under "connect proxy".
var cliPress = `{"jsonrpc":"2.0","id":"415a7c9d2e1f0b3a","method":"agent_device.command","params":{"session":"job","command":"press",` +
	`"positionals":["120","340"],"flags":{"stateDir":"/home/agent/.agent-device","daemonBaseUrl":"https://pool.example/agent-device",` +
	`"tenant":"proxy","sessionIsolation":"tenant","runId":"proxy-1a1e","leaseId":"813f813f813f813f813f813f813f813f","platform":"android",` +
	`"serial":"emulator-5554","verbose":false},"token":"` + strings.Repeat("secret", 50) + `","meta":{"requestId":"415a7c9d2e1f0b3a",` +
	`"cwd":"/work","sessionExplicit":true,"debug":false,"lockPolicy":"reject","tenantId":"proxy","runId":"proxy-1a1e",` +
	`"leaseId":"813f813f813f813f813f813f813f813f","leaseBackend":"android-instance","leaseProvider":"proxy",` +
	`"deviceKey":"android:mobile:emulator-5554","clientId":"1a1e","sessionIsolation":"tenant","requestProgress":"command"}}}`

func envelopeOf(method, params string) string {
	return `{"jsonrpc":"2.0","id":1,"method":"` + method + `","params":` + params + `}`
}

func commandOf(members string) string { return envelopeOf("agent_device.command", "{"+members+"}") }

func batchOf(step string) string {
	return commandOf(`"command":"batch","flags":{"batchSteps":[{"command":"back"},` + step + `]}`)
}

// readAll returns the request, or the error of either kind.
func readAll(body string) (*request, *protocol.Error) {
	r := new(request)
	if err := r.read([]byte(body)); err != nil {
		return r, protocol.AsError(err)
	}
	return r, r.refused
}

// asJavaScript reads JSON as JSON.parse does: keys are exact, and the last duplicate wins.
func asJavaScript(t testing.TB, text []byte) map[string]any {
	t.Helper()
	decoder := stdjson.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	var parsed map[string]any
	if err := decoder.Decode(&parsed); err != nil || !stdjson.Valid(text) {
		t.Fatalf("not JSON (%v): %s", err, text)
	}
	return parsed
}

func at(v any, path ...string) any {
	for _, name := range path {
		object, _ := v.(map[string]any)
		v = object[name]
	}
	return v
}

func TestRebuild(t *testing.T) {
	const scope = `"sessionIsolation":"tenant","tenantId":"t` + testHandle + `","runId":"r` + testHandle + `","leaseId":"` + testHandle + testHandle + `"`
	for name, c := range map[string]struct{ body, want string }{
		"the CLI's call": {cliPress, `"session":"job","command":"press","positionals":["120","340"],"flags":{"verbose":false,"platform":"android"},
			"meta":{` + scope + `,"requestId":"415a7c9d2e1f0b3a","sessionExplicit":true,"debug":false,"lockPolicy":"reject","requestProgress":"command"}`},
		"unknown flags pass, unknown params and meta do not": {
			commandOf(`"command":"fill","internal":{"x":1},"Meta":{"tenantId":"b"},"meta":{"TENANTID":"b","developerDir":"/x","sessionIsolation":"none"},
				"flags":{"future":[1,{"a":null}],"daemonAuthToken":"x","awsRegion":"x","providerApp":"x","metroBearerToken":"x","saveScript":false},
				"input":{"target":{"ref":"e1"},"udid":"A"},"runtime":{"platform":"android","metroPort":8081},"positionals":["é\ud83d <\"&"]`),
			`"session":"default","command":"fill","positionals":["é\ud83d <\"&"],"flags":{"future":[1,{"a":null}],"platform":"android"},
				"input":{"target":{"ref":"e1"}},"runtime":{"platform":"android","metroPort":8081},"meta":{` + scope + `,"requestId":"call"}`,
		},
		"steps": {
			batchOf(`{"command":" Press ","flags":{"serial":"emulator-5554","tenant":"acme","count":2},"input":{}}`),
			`"session":"default","command":"batch","meta":{` + scope + `,"requestId":"call"},
				"flags":{"platform":"android","batchSteps":[{"command":"back","flags":{}},{"command":"press","input":{},"flags":{"count":2}}]}`,
		},
		"a test is given no platform to filter by": {
			commandOf(`"command":"test"`), `"session":"default","command":"test","flags":{},"meta":{` + scope + `,"requestId":"call"}`,
		},
		"install_from_source": {
			`{"params":{"platform":"android","source":{ "kind":"url","url":"https://x/a.apk" },"retainPaths":true,"retentionMs":1e11,"requestId":"r"},
				"method":"agent-device.install_from_source","id":1,"jsonrpc":"2.0"}`,
			`"session":"default","command":"install_source","flags":{"platform":"android"},"meta":{` + scope + `,"requestId":"r",
				"installSource":{"kind":"url","url":"https://x/a.apk"},"retainMaterializedPaths":true,"materializedPathRetentionMs":86400000}`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, err := readAll(c.body)
			if err != nil {
				t.Fatal(err)
			}
			got := asJavaScript(t, r.rebuild(nil, testHandle, "android", "call", ""))
			if diff := cmp.Diff(any(asJavaScript(t, []byte("{"+c.want+"}"))), got["params"]); diff != "" {
				t.Error(diff)
			}
		})
	}
}

// refusedBodies maps a reason to requests that the reader refuses with it.
var refusedBodies = map[string][]string{
	reasonBadJSON: {
		``, `{`, `{"jsonrpc":"2.0",}`, commandOf(`"command":"back"`) + `{}`,
		commandOf(`"command":"back","meta":{},"meta":{}`), commandOf(`"command":"back","flags":{"a":{"x":1,"\u0078":2}}`),
		commandOf(`"command":"back","flags":{"a":` + strings.Repeat("[", maxDepth) + strings.Repeat("]", maxDepth) + `}`),
		commandOf(strings.Repeat(`"flags":{"batchSteps":[{`, 5000)),
	},
	reasonBadEnvelope:   {`[` + commandOf(`"command":"back"`) + `]`, `null`, `{"method":"agent_device.command"}`, `{"jsonrpc":"2.0","id":{},"method":"agent_device.command"}`},
	reasonUnknownMethod: {envelopeOf("command", `{}`), envelopeOf("agent_device.lease.steal", `{}`)},
	reasonBadParams: {
		envelopeOf("agent_device.command", `[]`), commandOf(``), commandOf(`"command":"back","positionals":[1]`),
		commandOf(`"command":"back","flags":[]`), commandOf(`"command":"back","flags":{"serial":["x"]}`), commandOf(`"command":"back","meta":{"tenantId":7}`),
		commandOf(`"command":"back","session":"` + strings.Repeat("s", maxLabel+1) + `"`), commandOf(`"command":"install_source"`),
		envelopeOf("agent_device.lease.allocate", `{"ttlMs":"60"}`), envelopeOf("agent_device.lease.allocate", `{"waitMs":-1}`),
		envelopeOf("agent_device.lease.allocate", `{"hostLabels":{"a":"1,b=2"}}`), batchOf(`{"command":"back","meta":{}}`), batchOf(`7`),
	},
	reasonDenied: {
		commandOf(`"command":"doctor"`), commandOf(`"command":" back"`), commandOf(`"command":"d\u006fctor"`), batchOf(`{"command":" Doctor "}`),
		batchOf(`{"command":"lease_release"}`), batchOf(`{"command":"batch","flags":{"batchSteps":[{"command":"audio"}]}}`),
		commandOf(`"command":"test","flags":{"shardAll":2}`), batchOf(`{"command":"close","input":{"shutdown":true}}`),
		commandOf(`"command":"open","flags":{"surface":"desktop"}`), commandOf(`"command":"open","positionals":["app"," Fi\tle:///x"]`),
		commandOf(`"command":"open","runtime":{"launchUrl":"file:/x"}`),
	},
	reasonHostInput: {
		commandOf(`"command":"open","flags":{"launchConsole":"/x"}`), batchOf(`{"command":"open","input":{"saveScript":true}}`),
		commandOf(`"command":"install","positionals":["/x.apk"]`), envelopeOf("agent_device.install_from_source", `{"source":{"kind":"path","path":"/x"}}`),
	},
	"LEASE_SCOPE_MISMATCH": {
		commandOf(`"command":"back","meta":{"runId":"a"},"flags":{"runId":"b"}`), commandOf(`"command":"back","leaseId":"a","meta":{"leaseId":"b"}`),
		commandOf(`"command":"back","tenant":"a","tenantId":"b","meta":{"tenantId":"c"}`),
	},
	"LEASE_DEVICE_MISMATCH": {commandOf(`"command":"batch","flags":{"serial":"a","batchSteps":[{"command":"back","flags":{"serial":"b"}}]}`)},
}

func TestReadRefuses(t *testing.T) {
	for reason, bodies := range refusedBodies {
		for _, body := range bodies {
			if _, err := readAll(body); err == nil || err.Reason != reason || err.Hint == "" {
				t.Errorf("%.200s: got %+v, want %s with a hint", body, err, reason)
			}
		}
	}
}

func TestReadAllocate(t *testing.T) {
	want := leasing.Selector{Platform: "ios", Target: "tv", Name: "Apple TV", OS: ">=17", Physical: true, HostLabels: "a=1,b=2"}
	for _, body := range []string{
		envelopeOf("agent-device.lease.allocate", `{"tenant":" acme ","runId":"r","ttlMs":6e4,"waitMs":0,"platform":"apple","target":"tv",
			"device":"Apple TV","osVersion":">=17","physical":true,"hostLabels":{"b":"2","a":"1"}}`),
		commandOf(`"command":"lease_allocate","hostLabels":"a=1,b=2","meta":{"tenantId":"acme","runId":"r","leaseTtlMs":60000},
			"flags":{"waitMs":0,"platform":"ios","target":"tv","device":"Apple TV","osVersion":">=17","physical":true}`),
	} {
		r, err := readAll(body)
		if err != nil || r.command.Name != protocol.CommandAllocate || r.selector != want || r.tenants != [2]string{"acme"} ||
			r.run != "r" || r.ttl != time.Minute || r.waitOr(time.Hour) != 0 {
			t.Errorf("%s: read as %+v, %v", body, r, err)
		}
	}
}

// FuzzRead holds the reader against JavaScript's reading of the same bytes, and
// of the bytes that it writes for the daemon.
func FuzzRead(f *testing.F) {
	f.Add(cliPress)
	f.Add(batchOf(`{"command":"press","input":{"serial":"a","tenant":"b"},"flags":{"batchSteps":[{"command":"back"}]},"runtime":{"metroPort":1}}`))
	f.Add(commandOf(`"command":"install_source","m\u0065ta":{"tenantId":null,"leaseId":"AB","installSource":{"kind":"url"}},"flags":{"tenant":"acme","runId":"r"}`))
	for _, bodies := range refusedBodies {
		for _, body := range bodies {
			f.Add(body[:min(len(body), 400)])
		}
	}
	reused := new(request)
	f.Fuzz(func(t *testing.T, body string) { checkReading(t, reused, body) })
}

// randomJSON makes objects of the names that matter, with escapes and duplicates,
// which a fuzzer that works on bytes is slow to find.
type randomJSON struct {
	*rand.Rand
	// shapes has, for each name, the values to choose from. "{}" and "[]" are filled at random.
	shapes [][]string
}

func (g randomJSON) object(depth int) string {
	var all []string
	for range g.IntN(max(1, 6-depth)) {
		shape := g.shapes[g.IntN(len(g.shapes))]
		names := strings.Fields(shape[0])
		name, v := names[g.IntN(len(names))], shape[1+g.IntN(len(shape)-1)]
		if i := g.IntN(4 * len(name)); i < len(name) {
			name = fmt.Sprintf(`%s\u%04x%s`, name[:i], name[i], name[i+1:])
		}
		switch v {
		case "{}":
			v = "{" + g.object(depth+1) + "}"
		case "[]":
			v = "[{" + g.object(depth+1) + "}]"
		case "[step]":
			v = `[{"command":" Back","flags":{` + g.object(depth+1) + `},"input":{` + g.object(depth+1) + "}}]"
		}
		all = append(all, `"`+name+`" : `+v)
	}
	return strings.Join(all, ",")
}

func TestReadAgreesWithJavaScript(t *testing.T) {
	const tries = 20_000
	g := randomJSON{rand.New(rand.NewPCG(1, 2)), [][]string{
		{"meta flags", "{}"}, {"input runtime Meta internal clientArtifactPaths", "{}", "null"}, {"batchSteps", "[step]", "[step]", "[]"},
		{"tenant tenantId TENANTID runId leaseId", `"a"`, `" a "`, `"B"`, `""`, "null"},
		{"sessionIsolation provider serial udid device deviceKey token daemonAuthToken uploadedArtifactId cwd", `"none"`, "null"},
		{"shardAll saveScript command retainPaths debug", "false", "null", `"doctor"`},
	}}
	reused, admitted := new(request), 0
	for range tries {
		if checkReading(t, reused, commandOf(strings.TrimSuffix(`"command":"batch",`+g.object(0), ","))) {
			admitted++
		}
	}
	if admitted < tries/4 || admitted == tries {
		t.Errorf("%d of %d were admitted, which tests too little", admitted, tries)
	}
}

// checkReading reports whether the body is admitted, and fails if it is then misread.
func checkReading(t *testing.T, r *request, body string) bool {
	*r = r.emptied()
	if r.read([]byte(body)) != nil || r.refused != nil {
		return false
	}
	sent := asJavaScript(t, []byte(body))
	if method, _ := sent["method"].(string); strings.HasSuffix(method, ".command") && at(sent, "params", "command") != r.command.Name {
		t.Fatalf("read the command as %q", r.command.Name)
	}
	for _, place := range []any{at(sent, "params"), at(sent, "params", "meta"), at(sent, "params", "flags")} {
		for key, read := range map[string][]string{"tenant": r.tenants[:], "tenantId": r.tenants[:], "runId": {r.run}, "leaseId": {r.leaseID}} {
			stated, _ := at(place, key).(string)
			if stated = strings.TrimSpace(stated); protocol.ValidName(stated) && !strings.EqualFold(stated, read[0]) && stated != read[len(read)-1] {
				t.Fatalf("%s is %q, but was read as %q", key, stated, read)
			}
		}
	}
	params := asJavaScript(t, r.rebuild(nil, testHandle, "ios", "call", ""))["params"]
	scope := protocol.DaemonScopeOf(testHandle)
	got := fmt.Sprintln(at(params, "command"), at(params, "meta", "tenantId"), at(params, "meta", "runId"), at(params, "meta", "leaseId"), at(params, "meta", "sessionIsolation"))
	if want := fmt.Sprintln(r.command.Name, scope.Tenant, scope.Run, scope.LeaseID, "tenant"); got != want {
		t.Fatalf("the daemon reads %q, want %q", got, want)
	}
	forbidKeys(t, at(params, "meta"), "uploadedArtifactId clientArtifactPaths deviceKey clientId leaseProvider leaseBackend cwd")
	checkRebuiltStep(t, params)
	return true
}

func checkRebuiltStep(t *testing.T, step any) {
	name, _ := at(step, "command").(string)
	if _, allowed := protocol.LookupCommand(name); !allowed {
		t.Fatalf("the command %q reaches the daemon", name)
	}
	forbidKeys(t, step, "token internal")
	for _, place := range []string{"flags", "input", "runtime"} {
		forbidKeys(t, at(step, place), "tenant runId leaseId sessionIsolation provider serial udid device daemonAuthToken shardAll saveScript")
		steps, _ := at(step, place, "batchSteps").([]any)
		for _, nested := range steps {
			checkRebuiltStep(t, nested)
		}
	}
}

func forbidKeys(t *testing.T, v any, keys string) {
	object, _ := v.(map[string]any)
	for key := range strings.FieldsSeq(keys) {
		if _, found := object[key]; found {
			t.Fatalf("%s reaches the daemon in %v", key, v)
		}
	}
}

// BenchmarkRead compares the reader with decoding into maps and encoding again.
func BenchmarkRead(b *testing.B) {
	body := []byte(cliPress)
	b.Run("reader", func(b *testing.B) {
		b.ReportAllocs()
		r, rebuilt := new(request), []byte(nil)
		for b.Loop() {
			if *r = r.emptied(); r.read(body) != nil || r.refused != nil {
				b.Fatal("refused")
			}
			rebuilt = r.rebuild(rebuilt[:0], testHandle, "android", "call", "")
		}
	})
	b.Run("maps", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			var decoded map[string]any
			if err := stdjson.Unmarshal(body, &decoded); err != nil {
				b.Fatal(err)
			}
			if _, err := stdjson.Marshal(decoded); err != nil {
				b.Fatal(err)
			}
		}
	})
}
