package e2e

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/go-json-experiment/json"
	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

// metroServer is Metro with the one route that React Native's CLI adds and agent-device looks for.
const metroServer = `
const Metro = require('metro'), path = require('path');
const modules = process.env.NODE_PATH;
Metro.loadConfig({cwd: __dirname}, {
  projectRoot: __dirname, maxWorkers: 1, cacheStores: [], fileMapCacheDirectory: process.env.HOME,
  watchFolders: [__dirname, path.join(modules, 'metro-runtime')],
  resolver: {useWatchman: false, nodeModulesPaths: [modules]},
  reporter: {update() {}},
  server: {port: 0, enhanceMiddleware: next => (request, response, done) =>
    request.url === '/status' ? response.end('packager-status:running') : next(request, response, done)},
}).then(config => Metro.runServer(config, {host: '127.0.0.1', onReady: server => console.log('port', server.address().port)}));
`

func TestAnAppLoadsItsCodeFromTheSandbox(t *testing.T) {
	t.Parallel()
	relay := harness.StartRelay(t, harness.RelayConfig{})
	host, link := linkedHost(t, relay, harness.MacConfig{Android: 1})
	device, job := host.Android[0], relay.NewJob(t, harness.JobConfig{})
	const app = "com.example.native"
	device.Install(app, "debug build")

	project := job.Path("app")
	harness.Check(t, os.Mkdir(project, 0o755))
	job.Write(t, "app/package.json", `{"name":"app"}`)
	job.Write(t, "app/index.js", `console.log("the first edition");`)
	metro := harness.Start(t, harness.Command{
		Name: "metro", Args: []string{harness.Node(t), job.Write(t, "app/serve.js", metroServer)}, Dir: project,
		Env: append(harness.Env(t, job.Dir), "NODE_PATH="+harness.NodeModules(t)),
	})
	metroPort, _ := strconv.Atoi(metro.WaitFor(t, `port (\d+)\n`))
	var profile harness.Profile
	harness.Check(t, json.Unmarshal([]byte(relay.Admin(t, "profile", "--metro", "--tenant", "acme", "--platform", "android", "--out", "-")), &profile))
	maps.Copy(profile.More, harness.Params{"metroProjectRoot": project, "metroPreparePort": metroPort, "metroNoInstallDeps": true})
	job.Connect(t, profile)
	// The CLI detaches its companion, which leaves when this directory does.
	t.Cleanup(func() { _ = os.RemoveAll(filepath.Join(project, ".agent-device")) })
	job.Run(t, "open", app, "--relaunch")

	fromDevice, port := hintedBridge(t, device, app)
	const query = "?platform=android&dev=true&minify=false"
	bundle := string(fromDevice.Do(t, "GET", "/index.bundle"+query, "").OK(t).Body)
	if !strings.Contains(bundle, "the first edition") || !strings.Contains(bundle, "sourceMappingURL="+fromDevice.URL+"/index.map") {
		t.Errorf("the bundle ends in %s", bundle[max(len(bundle)-500, 0):])
	}
	if sources := gjson.GetBytes(fromDevice.Do(t, "GET", "/index.map"+query, "").OK(t).Body, "sources").Raw; !strings.Contains(sources, "index.js") {
		t.Errorf("the source map names %s", sources)
	}

	hot := dialSocket(t, fromDevice.URL+"/hot")
	harness.Check(t, hot.Write(t.Context(), websocket.MessageText, fmt.Appendf(nil, `{"type":"register-entrypoints","entryPoints":[%q]}`, fromDevice.URL+"/index.bundle"+query)))
	awaitMessage(t, hot, "bundle-registered")
	job.Write(t, "app/index.js", `console.log("the second edition");`)
	awaitMessage(t, hot, "the second edition")

	link.Cut()
	harness.Eventually(t, "the bridge to be back after a tunnel cut", func() bool {
		reply, err := fromDevice.Send(t.Context(), "GET", "/index.bundle"+query, nil)
		return err == nil && bytes.Contains(reply.Body, []byte("the second edition"))
	})

	job.Run(t, "disconnect")
	relay.WaitIdle(t)
	if conn, err := net.Dial("tcp", "127.0.0.1:"+port); err == nil || device.Reversed("tcp:"+port) != "" {
		t.Errorf("the port outlived its lease: %v", conn)
	}

	// The next job opens its bridge before it installs.
	build := harness.APK(t, "com.example.installed", 1000)
	job.Connect(t, profile)
	job.Run(t, "devices")
	job.Run(t, "metro", "prepare")
	job.Run(t, "install", build.ID, build.Path)
	job.Run(t, "open", build.ID, "--relaunch")
	fromDevice, _ = hintedBridge(t, device, build.ID)
	if status := fromDevice.Do(t, "GET", "/status", ""); string(status.Body) != "packager-status:running" {
		t.Errorf("the next job's app gets %v", status)
	}
}

// hintedBridge returns a client of the address that an Android app has been told to load from.
func hintedBridge(t *testing.T, device standin.Device, app string) (fromDevice harness.Client, port string) {
	t.Helper()
	prefs := device.AppFile(app, "shared_prefs/"+app+"_preferences.xml")
	hint := regexp.MustCompile(`"debug_http_host">(localhost:(\d+))<`).FindStringSubmatch(prefs)
	if hint == nil || device.Reversed("tcp:"+hint[2]) != "tcp:"+hint[2] {
		t.Fatalf("the app's hints name no port that is reversed: %s", prefs)
	}
	return harness.Client{URL: "http://" + hint[1]}, hint[2]
}

func dialSocket(t *testing.T, address string) *websocket.Conn {
	t.Helper()
	socket, _, err := websocket.Dial(t.Context(), address, nil)
	harness.Check(t, err)
	socket.SetReadLimit(-1)
	t.Cleanup(func() { _ = socket.CloseNow() })
	return socket
}

func awaitMessage(t *testing.T, socket *websocket.Conn, words string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
	defer cancel()
	for {
		_, text, err := socket.Read(ctx)
		if err != nil {
			t.Fatalf("waiting for %q: %v", words, err)
		}
		if bytes.Contains(text, []byte(words)) {
			return
		}
	}
}

// startDevServer serves a bundle and echoes everything else, to try sizes that would take Metro minutes.
func startDevServer(t *testing.T, bundle []byte) *httptest.Server {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/index.bundle":
			_, _ = w.Write(bundle)
		case "/socket":
			socket, err := websocket.Accept(w, r, nil)
			if err != nil {
				return
			}
			socket.SetReadLimit(-1)
			for kind, data, err := socket.Read(r.Context()); err == nil; kind, data, err = socket.Read(r.Context()) {
				if string(data) == "bye" {
					_ = socket.Close(4001, "as asked")
				}
				_ = socket.Write(r.Context(), kind, data)
			}
		default:
			body, _ := io.ReadAll(r.Body)
			w.Header().Set("X-Seen", r.Method+" "+r.RequestURI+" "+r.Header.Get("X-Note"))
			w.WriteHeader(http.StatusAccepted)
			_, _ = w.Write(body)
		}
	}))
	t.Cleanup(server.Close)
	return server
}

func TestTheMetroBridge(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 2})
	acme, beta := pool.Client(t, "acme"), pool.Client(t, "beta")
	neighbour, lease := beta.Allocate(t, nil), acme.Allocate(t, harness.Params{"platform": "android"})
	pool.StartHost(t, harness.NewMac(t, harness.MacConfig{Name: "mac2", Android: 2}), harness.HostConfig{})
	bundle := make([]byte, 50*megabyte)
	_, _ = rand.NewChaCha8([32]byte{}).Read(bundle)
	server := startDevServer(t, bundle)

	companionClient := acme
	companionClient.Token = pool.NewToken(t, "--tenant", "acme", "--note", "companion")
	companion := harness.StartCompanion(t, companionClient, lease, server.URL)
	fromDevice := harness.AwaitBridge(t, acme, lease)

	t.Run("the lease has left the other tenant's host", func(t *testing.T) {
		harness.Eventually(t, "its old device to be clean", func() bool { return len(pool.Leases(t)) == 2 })
		for _, listed := range pool.Leases(t) {
			if (listed.Run == lease.Run) != (listed.Host == "mac2") {
				t.Errorf("%+v", listed)
			}
		}
	})
	t.Run("a bundle of 50 MB passes in little memory", func(t *testing.T) {
		before := peakMemory(t, pool.PID())
		if got := fromDevice.Do(t, "GET", "/index.bundle", "").OK(t); !bytes.Equal(got.Body, bundle) {
			t.Errorf("got %d other bytes", len(got.Body))
		}
		if grown := peakMemory(t, pool.PID()) - before; grown > 40*megabyte && !harness.Race() {
			t.Errorf("the relay grew by %d MB", grown/megabyte)
		}
		// One that the device abandons leaves the bridge usable.
		response, err := withHeaders(fromDevice, "accept-encoding", "identity").Open(t.Context(), "GET", "/index.bundle", nil)
		harness.Check(t, err)
		harness.Check(t, response.Body.Close())
	})
	t.Run("requests", func(t *testing.T) {
		got := withHeaders(fromDevice, "x-note", "hello").Do(t, "POST", "/symbolicate?a=b%20c", "a stack")
		if got.Status != http.StatusAccepted || string(got.Body) != "a stack" || got.Header.Get("X-Seen") != "POST /symbolicate?a=b%20c hello" {
			t.Errorf("got %v with %v", got, got.Header)
		}
		if got := fromDevice.Do(t, "POST", "/symbolicate", strings.Repeat("x", 4*megabyte+1)); got.Status != http.StatusRequestEntityTooLarge {
			t.Errorf("a body over the limit got status %d", got.Status)
		}
		// Were it passed on, the companion would take this for the test's own server.
		if got := fromDevice.Do(t, "GET", strings.TrimPrefix(server.URL, "http:")+"/", ""); got.Status != http.StatusBadRequest {
			t.Errorf("a path that names a server got %v", got)
		}
	})
	t.Run("websockets", func(t *testing.T) {
		socket := dialSocket(t, fromDevice.URL+"/socket")
		for kind, sent := range map[websocket.MessageType][]byte{websocket.MessageBinary: bundle[:megabyte], websocket.MessageText: {}} {
			harness.Check(t, socket.Write(t.Context(), kind, sent))
			if gotKind, got, err := socket.Read(t.Context()); gotKind != kind || !bytes.Equal(got, sent) {
				t.Errorf("%d bytes of %v came back as %d of %v, %v", len(sent), kind, len(got), gotKind, err)
			}
		}
		harness.Check(t, socket.Write(t.Context(), websocket.MessageText, []byte("bye")))
		if _, _, err := socket.Read(t.Context()); websocket.CloseStatus(err) != 4001 {
			t.Errorf("Metro's close arrived as %v", err)
		}
	})
	t.Run("another lease's token gets nothing", func(t *testing.T) {
		asBeta, otherRun := lease, lease
		asBeta.Tenant, otherRun.Run = "beta", neighbour.Run
		for _, route := range []string{"/api/metro/bridge", "/api/metro/companion/register"} {
			wantRefusal(t, beta.Do(t, "POST", route, harness.MetroScope(lease)), http.StatusUnauthorized, "")
			wantRefusal(t, beta.Do(t, "POST", route, harness.MetroScope(asBeta)), http.StatusUnauthorized, "")
			wantRefusal(t, acme.Do(t, "POST", route, harness.MetroScope(otherRun)), http.StatusUnauthorized, "")
			wantRefusal(t, acme.Do(t, "POST", route, `{"leaseId":"`+lease.ID+`"}`), http.StatusBadRequest, "runId")
		}
		address := gjson.GetBytes(acme.Do(t, "POST", "/api/metro/companion/register", harness.MetroScope(lease)).OK(t).Body, "data.ws_url").Str
		if strings.Contains(address, lease.ID) || strings.Contains(address, acme.Token) {
			t.Errorf("the address holds a secret: %s", address)
		}
		path := strings.TrimPrefix(address, "ws://"+pool.Addr)
		wantRefusal(t, harness.Client{URL: pool.URL}.Do(t, "GET", path[:len(path)-4], ""), http.StatusUnauthorized, "not valid")
	})
	t.Run("the device is told what is missing", func(t *testing.T) {
		wantText := func(words string) func() bool {
			return func() bool {
				ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
				defer cancel()
				got, err := fromDevice.Send(ctx, "GET", "/index.bundle", nil)
				return err == nil && got.Status == http.StatusBadGateway && strings.Contains(string(got.Body), words)
			}
		}
		server.Close()
		harness.Eventually(t, "word that Metro has stopped", wantText("Metro did not answer"))
		wantRefusal(t, acme.Do(t, "POST", "/api/metro/bridge", harness.MetroScope(lease)), http.StatusServiceUnavailable, "Metro companion is not connected")

		companion.Signal(syscall.SIGSTOP)
		harness.Eventually(t, "word that the sandbox is silent", wantText("stopped answering"))
		companion.Signal(syscall.SIGCONT)

		pool.Admin(t, "tokens", "revoke", gjson.Get(pool.Admin(t, "tokens", "list", "--json"), `#(note=="companion").id`).Str)
		harness.Eventually(t, "word that the companion has gone", wantText("Metro is not connected"))
		companion.Wait(t)
	})
}
