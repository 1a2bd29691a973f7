package e2e

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
)

const (
	megabyte    = 1 << 20
	leaseHeader = "x-agent-device-lease-id"
)

// rawUpload takes the steps of an upload one at a time, each through any client.
type rawUpload struct {
	harness.Build
	data []byte
	// id is set by preflight.
	id string
}

func newRawUpload(t *testing.T, app string, size int64) *rawUpload {
	t.Helper()
	build := harness.APK(t, app, size)
	data, err := os.ReadFile(build.Path)
	harness.Check(t, err)
	return &rawUpload{Build: build, data: data}
}

func preflightBody(sum string, size int64) string {
	return fmt.Sprintf(`{"uploadAttemptId":"1","sha256":%q,"fileName":"demo.apk","sizeBytes":%d,"artifactType":"file"}`, sum, size)
}

func (u *rawUpload) preflight(t *testing.T, c harness.Client) (cacheHit bool) {
	t.Helper()
	reply := c.Do(t, "POST", "/upload/preflight", preflightBody(u.Sum, int64(len(u.data)))).OK(t)
	u.id = gjson.GetBytes(reply.Body, "uploadId").Str
	return gjson.GetBytes(reply.Body, "cacheHit").Bool()
}

// put sends the bytes from first up to end.
func (u *rawUpload) put(t *testing.T, c harness.Client, first, end int) harness.Reply {
	t.Helper()
	if first > 0 {
		c = withHeaders(c, "content-range", fmt.Sprintf("bytes %d-%d/%d", first, end-1, len(u.data)))
	}
	return c.Do(t, "PUT", "/upload/direct/"+u.id, string(u.data[first:end]))
}

func (u *rawUpload) finalize(t *testing.T, c harness.Client) harness.Reply {
	t.Helper()
	return c.Do(t, "POST", "/upload/finalize", fmt.Sprintf(`{"uploadId":%q}`, u.id))
}

func (u *rawUpload) send(t *testing.T, c harness.Client) {
	t.Helper()
	u.preflight(t, c)
	u.put(t, c, 0, len(u.data)).OK(t)
	u.finalize(t, c).OK(t)
}

func (u *rawUpload) install(t *testing.T, c harness.Client, lease harness.Lease) harness.Reply {
	t.Helper()
	params := lease.Params("install", u.ID, "/sandbox/demo.apk")
	params["meta"].(harness.Params)["uploadedArtifactId"] = u.id
	return c.Call(t, "command", params)
}

// withHeaders copies a client and adds pairs of names and values.
func withHeaders(c harness.Client, pairs ...string) harness.Client {
	header := http.Header{}
	for name, values := range c.Header {
		header[name] = values
	}
	for i := 0; i < len(pairs); i += 2 {
		header.Set(pairs[i], pairs[i+1])
	}
	c.Header = header
	return c
}

func wantOffset(t *testing.T, reply harness.Reply, offset int) {
	t.Helper()
	if reply.Status != http.StatusPermanentRedirect || reply.Header.Get("x-upload-offset") != strconv.Itoa(offset) {
		t.Fatalf("want 308 at offset %d, got %v with %v", offset, reply, reply.Header)
	}
}

// wantRefusal checks an error of any route but /rpc.
func wantRefusal(t *testing.T, reply harness.Reply, status int, words string) {
	t.Helper()
	body := gjson.ParseBytes(reply.Body)
	if reply.Status != status || !strings.Contains(body.Get("error").Str, words) || body.Get("hint").Str == "" {
		t.Errorf("want %d with %q and a hint, got %.300v", status, words, reply)
	}
}

func wantInstalled(t *testing.T, got string, build harness.Build) {
	t.Helper()
	if got != build.Sum {
		t.Errorf("the device has %q of %s, want %s", got, build.ID, build.Sum)
	}
}

// linkedHost starts a host that dials through a link, which can count and cut its traffic.
func linkedHost(t *testing.T, relay *harness.Relay, mac harness.MacConfig) (*harness.Host, *badlink.Link) {
	t.Helper()
	link := harness.StartLink(t, relay.Addr)
	return relay.StartHost(t, harness.NewMac(t, mac), harness.HostConfig{URL: link.URL()}), link
}

// peakMemory is the most that a process has had resident, in bytes.
func peakMemory(t *testing.T, pid int) int64 {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		t.Skipf("memory is measured through /proc: %v", err)
	}
	kilobytes, err := strconv.ParseInt(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]), 10, 64)
	harness.Check(t, err)
	return kilobytes << 10
}

// hasFileOfSize reports whether some file under dir has exactly this size.
func hasFileOfSize(dir string, size int64) (found bool) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil {
			info, err := entry.Info()
			found = found || err == nil && info.Size() == size
		}
		return nil
	})
	return found
}

func TestTheCLIUploadsABuildOnce(t *testing.T) {
	t.Parallel()
	relay := harness.StartRelay(t, harness.RelayConfig{Flags: []string{"--upload-space", "64MiB"}})
	host, hostLink := linkedHost(t, relay, harness.MacConfig{Android: 1})
	sandboxLink := harness.StartLink(t, relay.Addr)
	job := relay.NewJob(t, harness.JobConfig{URL: sandboxLink.URL() + "/agent-device"})
	job.Connect(t, harness.Profile{Platform: "android"})
	const size = 8 * megabyte
	install := func(t *testing.T, build harness.Build) (fromSandbox, toHost int64) {
		t.Helper()
		fromSandbox, toHost = sandboxLink.Bytes(badlink.Up), hostLink.Bytes(badlink.Down)
		job.Run(t, "install", build.ID, build.Path)
		wantInstalled(t, host.Android[0].Build(build.ID), build)
		return sandboxLink.Bytes(badlink.Up) - fromSandbox, hostLink.Bytes(badlink.Down) - toHost
	}

	t.Run("no byte crosses twice", func(t *testing.T) {
		build := harness.APK(t, "com.example.once", size)
		if fromSandbox, toHost := install(t, build); max(fromSandbox, toHost) > size+size/50 || min(fromSandbox, toHost) < size {
			t.Errorf("the first install sent %d bytes to the relay and %d to the host", fromSandbox, toHost)
		}
		host.Android[0].Install(build.ID, "stale")
		if fromSandbox, toHost := install(t, build); max(fromSandbox, toHost) > 64<<10 {
			t.Errorf("the second install sent %d bytes to the relay and %d to the host", fromSandbox, toHost)
		}
	})
	t.Run("a broken upload resumes", func(t *testing.T) {
		// The cap bounds what the client sends from 0 again before it hears the offset.
		sandboxLink.SetShape(badlink.Shape{BitsPerSecond: 80e6})
		defer sandboxLink.SetShape(badlink.Shape{})
		sandboxLink.CutAfter(badlink.Up, 20*megabyte)
		if fromSandbox, _ := install(t, harness.APK(t, "com.example.broken", 24*megabyte)); fromSandbox > 40*megabyte {
			t.Errorf("the sandbox sent %d bytes", fromSandbox)
		}
	})
	t.Run("a push resumes through a tunnel cut", func(t *testing.T) {
		dials := hostLink.Accepted()
		hostLink.CutAfter(badlink.Down, size*3/4)
		if _, toHost := install(t, harness.APK(t, "com.example.cut", size)); toHost >= size*7/4 || hostLink.Accepted() == dials {
			t.Errorf("the host got %d bytes, and dialled %d more times", toHost, hostLink.Accepted()-dials)
		}
	})
	t.Run("a refusal reaches the user before the build is sent", func(t *testing.T) {
		path := job.Write(t, "huge.apk", "")
		harness.Check(t, os.Truncate(path, 200*megabyte))
		before := sandboxLink.Bytes(badlink.Up)
		if failure := job.Fail(t, "install", "com.example.huge", path); !strings.Contains(failure.Message, "32 MiB") || !strings.Contains(failure.Message, "--upload-space") {
			t.Errorf("got %+v", failure)
		}
		if sent := sandboxLink.Bytes(badlink.Up) - before; sent > 100*megabyte {
			t.Errorf("the sandbox sent %d bytes", sent)
		}
	})
}

func TestEveryClientUploadsAnAppBundle(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{IOS: 1})
	lease := pool.Client(t, "acme").Allocate(t, harness.Params{"platform": "ios"})
	for _, version := range []harness.Version{harness.V0_7, harness.V0_11, harness.V0_19, harness.Current} {
		build := harness.AppBundle(t, "com.example.bundle", 300<<10)
		pool.NewJob(t, harness.JobConfig{Version: version}).Run(t, "install", build.ID, build.Path, "--platform", "ios",
			"--tenant", lease.Tenant, "--run-id", lease.Run, "--lease-id", lease.ID, "--session-isolation", "tenant")
		wantInstalled(t, pool.Hosts[0].IOS[0].Build(build.ID), build)
	}
}

func TestUploadRoutes(t *testing.T) {
	t.Parallel()
	relay := harness.StartRelay(t, harness.RelayConfig{})
	host, link := linkedHost(t, relay, harness.MacConfig{Android: 2})
	acme, beta := relay.Client(t, "acme"), relay.Client(t, "beta")
	lease := acme.Allocate(t, harness.Params{"platform": "android", "serial": "emulator-5554"})
	device := host.Android[0]
	whole := withHeaders(acme, "x-artifact-type", "file", "x-artifact-filename", "demo.apk")

	t.Run("the host gets a build while it still arrives", func(t *testing.T) {
		u := newRawUpload(t, "com.example.early", 2*megabyte)
		u.preflight(t, acme)
		before := link.Bytes(badlink.Down)
		wantOffset(t, u.put(t, withHeaders(acme, leaseHeader, lease.ID), 0, megabyte), megabyte)
		harness.Eventually(t, "the first half to reach the host", func() bool { return link.Bytes(badlink.Down)-before >= megabyte })
		wantRefusal(t, u.finalize(t, acme), http.StatusNotFound, "unfinished")
		u.install(t, acme, lease).Refused(t, "COMMAND_FAILED", "RESOURCE_EXPIRED")

		// The host has kept a start that turns out to belong to a wrong upload.
		wrong := newRawUpload(t, "com.example.wrong", 2*megabyte)
		wrong.preflight(t, acme)
		wrong.data[100]++
		before = link.Bytes(badlink.Down)
		wantOffset(t, wrong.put(t, withHeaders(acme, leaseHeader, lease.ID), 0, megabyte), megabyte)
		harness.Eventually(t, "the wrong half to reach the host", func() bool { return link.Bytes(badlink.Down)-before >= megabyte })
		wantRefusal(t, wrong.put(t, acme, megabyte, len(wrong.data)), http.StatusBadRequest, "SHA-256")
		wrong.data[100]--
		wrong.send(t, acme)
		wrong.install(t, acme, lease).OK(t)
		wantInstalled(t, device.Build(wrong.ID), wrong.Build)
	})

	t.Run("a second tenant gets nothing", func(t *testing.T) {
		u := newRawUpload(t, "com.example.private", 1000)
		u.send(t, acme)
		if !u.preflight(t, acme) || u.preflight(t, beta) {
			t.Error("want a cache hit for the uploader alone")
		}
		wantRefusal(t, u.finalize(t, beta), http.StatusNotFound, "another tenant")
		theirs := beta.Allocate(t, harness.Params{"platform": "android"})
		u.install(t, beta, theirs).Refused(t, "COMMAND_FAILED", "RESOURCE_EXPIRED")
		if got := host.Android[1].Build(u.ID); got != "" {
			t.Errorf("the second tenant installed %s", got)
		}
		wantRefusal(t, u.put(t, withHeaders(beta, leaseHeader, lease.ID), 0, len(u.data)), http.StatusUnauthorized, "")
		wantRefusal(t, u.put(t, withHeaders(beta, "x-agent-device-tenant", "acme"), 0, len(u.data)), http.StatusUnauthorized, "tenant")
		wantRefusal(t, u.put(t, harness.Client{URL: acme.URL}, 0, len(u.data)), http.StatusUnauthorized, "token")
	})

	t.Run("the ticket's address holds no secret", func(t *testing.T) {
		reply := withHeaders(acme, leaseHeader, lease.ID).Do(t, "POST", "/upload/preflight", preflightBody(strings.Repeat("A", 64), 5)).OK(t)
		address := gjson.GetBytes(reply.Body, "upload.url").Str
		if !strings.HasPrefix(address, relay.URL+"/") || strings.Contains(address, acme.Token) || strings.Contains(address, lease.ID) {
			t.Errorf("the ticket leads to %s", address)
		}
		behindTLS := withHeaders(acme, "x-forwarded-proto", "https").Do(t, "POST", "/upload/preflight", preflightBody(strings.Repeat("A", 64), 5)).OK(t)
		if strings.Contains(string(behindTLS.Body), "http://") {
			t.Errorf("a caller that used TLS is sent to %s", gjson.GetBytes(behindTLS.Body, "upload.url"))
		}
	})

	t.Run("a plain upload is found by the older preflight", func(t *testing.T) {
		u := newRawUpload(t, "com.example.plain", 1000)
		reply, err := whole.Send(t.Context(), "POST", "/upload", io.MultiReader(bytes.NewReader(u.data)))
		harness.Check(t, err)
		older := acme.Do(t, "POST", "/upload/preflight",
			fmt.Sprintf(`{"hash":%q,"hashAlgorithm":"sha256","fileName":"demo.apk","sizeBytes":%d,"artifactType":"file"}`, u.Sum, len(u.data)))
		if !gjson.GetBytes(older.Body, "cacheHit").Bool() || gjson.GetBytes(older.Body, "uploadId").Str != gjson.GetBytes(reply.Body, "uploadId").Str {
			t.Errorf("uploaded %v, then %v", reply, older)
		}
	})

	t.Run("a plain upload completes a broken direct one", func(t *testing.T) {
		u := newRawUpload(t, "com.example.fallback", 100<<10)
		u.preflight(t, acme)
		wantOffset(t, u.put(t, acme, 0, 5000), 5000)
		reply, err := withHeaders(whole, "x-artifact-hash", u.Sum, leaseHeader, lease.ID).Send(t.Context(), "POST", "/upload", io.MultiReader(bytes.NewReader(u.data)))
		harness.Check(t, err)
		if got := gjson.GetBytes(reply.OK(t).Body, "uploadId").Str; got != u.id {
			t.Errorf("got the id %s, want %s", got, u.id)
		}
		harness.Eventually(t, "the host to have it before any install", func() bool { return hasFileOfSize(host.StateDir, int64(len(u.data))) })
	})

	t.Run("bad input", func(t *testing.T) {
		sum := strings.Repeat("b", 64)
		for body, words := range map[string]string{
			`{"sha256":`:           "JSON",
			preflightBody("x", 5):  "SHA-256",
			preflightBody(sum, 0):  "empty",
			preflightBody(sum, -5): "empty",
			strings.Replace(preflightBody(sum, 5), "demo.apk", "..", 1):     "file name",
			strings.Replace(preflightBody(sum, 5), `"file"`, `"folder"`, 1): "artifact type",
		} {
			wantRefusal(t, acme.Do(t, "POST", "/upload/preflight", body), http.StatusBadRequest, words)
		}
		wantRefusal(t, acme.Do(t, "PUT", "/upload/direct/nonsense", "x"), http.StatusNotFound, "unknown")
		wantRefusal(t, acme.Do(t, "POST", "/upload", "x"), http.StatusBadRequest, "artifact type")
		wantRefusal(t, whole.Do(t, "POST", "/upload", ""), http.StatusBadRequest, "empty")
		claiming := withHeaders(whole, "x-artifact-hash", sum)
		wantRefusal(t, claiming.Do(t, "POST", "/upload", "x"), http.StatusBadRequest, "SHA-256")

		// After a refused preflight the CLI sends the build anyway, and with no length.
		wantRefusal(t, acme.Do(t, "POST", "/upload/preflight", preflightBody(sum, 3<<30)), http.StatusRequestEntityTooLarge, "2.0 GiB")
		reply, err := claiming.Send(t.Context(), "POST", "/upload", io.MultiReader(strings.NewReader("a start")))
		harness.Check(t, err)
		wantRefusal(t, reply, http.StatusRequestEntityTooLarge, "2.0 GiB")
	})

	t.Run("builds outlive a killed relay", func(t *testing.T) {
		done, half, damaged := newRawUpload(t, "com.example.done", 1000), newRawUpload(t, "com.example.half", 2000), newRawUpload(t, "com.example.damaged", 3000)
		// A token with no lease, so that the host gets nothing before the install.
		leaseless := acme
		leaseless.Token = relay.NewToken(t, "--tenant", "acme")
		done.send(t, leaseless)
		damaged.send(t, leaseless)
		half.preflight(t, acme)
		wantOffset(t, half.put(t, acme, 0, 500), 500)
		relay.Kill()
		files, _ := filepath.Glob(filepath.Join(relay.DataDir, "uploads", "*", "*"+damaged.Sum+"*"))
		harness.Check(t, os.WriteFile(files[0], make([]byte, len(damaged.data)), 0o600))
		relay.Restart(t)

		done.install(t, acme, lease).OK(t)
		wantInstalled(t, device.Build(done.ID), done.Build)
		wantOffset(t, half.put(t, acme, 0, len(half.data)), 500)
		half.put(t, acme, 500, len(half.data)).OK(t)
		half.finalize(t, acme).OK(t)
		damaged.install(t, acme, lease).Refused(t, "COMMAND_FAILED", "RESOURCE_EXPIRED")
		if damaged.preflight(t, acme) {
			t.Error("a damaged build is still a cache hit")
		}
	})
}

func TestAnUploadHoldsItsLeaseUntilItStalls(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	acme := pool.Client(t, "acme")
	u := newRawUpload(t, "com.example.slow", 1000)
	u.preflight(t, acme)
	lease := acme.Allocate(t, harness.Params{"ttlMs": 5000})
	body, feed := io.Pipe()
	defer feed.Close()
	go func() { _, _ = feed.Write(u.data[:500]) }()
	answered := make(chan harness.Reply, 1)
	go func() {
		reply, _ := withHeaders(acme, leaseHeader, lease.ID).Send(t.Context(), "PUT", "/upload/direct/"+u.id, body)
		answered <- reply
	}()
	time.Sleep(12 * time.Second)
	lease.Heartbeat(t).OK(t)
	wantRefusal(t, <-answered, http.StatusRequestTimeout, "sent nothing for 60 s")
	wantOffset(t, u.put(t, acme, 0, len(u.data)), 500)
	pool.WaitIdle(t)
}

type zeroes struct{}

func (zeroes) Read(p []byte) (int, error) { clear(p); return len(p), nil }

func TestAGigabyteUploadTakesLittleMemory(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	host, acme := pool.Hosts[0], pool.Client(t, "acme")
	leased := withHeaders(acme, leaseHeader, acme.Allocate(t, nil).ID)
	size, limit := int64(1<<30), map[int]int64{pool.PID(): 100e6, host.PID(): 100e6}
	if harness.Race() { // the detector multiplies both time and memory
		size = 400 * megabyte
		for pid := range limit {
			limit[pid] = peakMemory(t, pid) + 300e6
		}
	}
	sum := sha256.New()
	_, _ = io.CopyN(sum, zeroes{}, size)
	ticket := leased.Do(t, "POST", "/upload/preflight", preflightBody(hex.EncodeToString(sum.Sum(nil)), size)).OK(t)
	reply, err := leased.Send(t.Context(), "PUT", "/upload/direct/"+gjson.GetBytes(ticket.Body, "uploadId").Str, io.LimitReader(zeroes{}, size))
	harness.Check(t, err)
	reply.OK(t)
	harness.Eventually(t, "the host to have the build", func() bool { return hasFileOfSize(host.StateDir, size) })
	t.Logf("peak memory: relay %d MB, host agent %d MB", peakMemory(t, pool.PID())/1e6, peakMemory(t, host.PID())/1e6)
	for pid, most := range limit {
		if peak := peakMemory(t, pid); peak > most {
			t.Errorf("process %d had %d MB resident", pid, peak/1e6)
		}
	}
}

func TestFilesAndMetroCrossReplicas(t *testing.T) {
	t.Parallel()
	database := storetest.StartPostgres(t)
	var relays [4]*harness.Relay
	var at [4]harness.Client
	for i := range relays {
		relays[i] = harness.StartRelay(t, harness.RelayConfig{Name: fmt.Sprint("replica", i), DatabaseURL: database.URL})
		at[i] = relays[0].Client(t, "acme")
		at[i].URL = relays[i].URL
	}
	host, link := linkedHost(t, relays[0], harness.MacConfig{Android: 1})
	device := host.Android[0]
	lease := at[1].Allocate(t, harness.Params{"platform": "android"})
	leased := func(replica int) harness.Client { return withHeaders(at[replica], leaseHeader, lease.ID) }

	t.Run("each step reaches another replica", func(t *testing.T) {
		u := newRawUpload(t, "com.example.spread", 2*megabyte)
		before := link.Bytes(badlink.Down)
		u.preflight(t, leased(0))
		wantOffset(t, u.put(t, leased(1), 0, megabyte), megabyte)
		wantOffset(t, u.put(t, leased(2), 0, 1000), megabyte)
		u.put(t, leased(3), megabyte, len(u.data)).OK(t)
		u.finalize(t, leased(0)).OK(t)
		u.install(t, at[2], lease).OK(t)
		wantInstalled(t, device.Build(u.ID), u.Build)
		if toHost := link.Bytes(badlink.Down) - before; toHost > 2*megabyte+64<<10 || !u.preflight(t, at[3]) {
			t.Errorf("the host got %d bytes, or the build is no cache hit", toHost)
		}
	})
	t.Run("a download", func(t *testing.T) {
		lease.Command(t, "open", "com.android.settings").OK(t)
		if got := at[3].Do(t, "GET", screenshotPath(t, lease), "").OK(t); !bytes.Equal(got.Body, device.Screenshot()) {
			t.Errorf("got %d other bytes", len(got.Body))
		}
	})
	t.Run("a stopping replica hands its uploads over", func(t *testing.T) {
		done, half := newRawUpload(t, "com.example.handed", megabyte), newRawUpload(t, "com.example.half", 2000)
		done.send(t, at[3])
		half.preflight(t, at[3])
		wantOffset(t, half.put(t, at[3], 0, 500), 500)
		relays[3].Stop(t)
		done.install(t, at[1], lease).OK(t)
		wantInstalled(t, device.Build(done.ID), done.Build)
		half.put(t, at[2], 500, len(half.data)).OK(t)
		half.finalize(t, at[0]).OK(t)
	})
	t.Run("a dead replica's build is no cache hit, and its companion returns", func(t *testing.T) {
		balanced := at[0]
		balanced.URL = harness.StartBalancer(t, relays[1].Addr, relays[2].Addr)
		harness.StartCompanion(t, balanced, lease, startDevServer(t, []byte("the bundle")).URL)
		fromDevice := harness.AwaitBridge(t, at[0], lease)
		loads := func() bool {
			got, err := fromDevice.Send(t.Context(), "GET", "/index.bundle", nil)
			return err == nil && string(got.Body) == "the bundle"
		}
		harness.Eventually(t, "the bundle", loads)
		victim, survivor := 1, 2
		if !strings.Contains(relays[victim].Logs(), "companion connected") {
			victim, survivor = survivor, victim
		}
		u := newRawUpload(t, "com.example.lost", 1000)
		u.send(t, at[victim])

		relays[victim].Kill()
		if u.preflight(t, at[survivor]) {
			t.Fatal("got a cache hit")
		}
		u.send(t, at[survivor])
		u.install(t, at[0], lease).OK(t)
		wantInstalled(t, device.Build(u.ID), u.Build)
		harness.Eventually(t, "the companion to return through the other replica", loads)
	})
}
