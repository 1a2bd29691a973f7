package e2e

import (
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
)

func TestAuthHookCoversCommandsUploadsAndDownloads(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	module, deny := filepath.Join(dir, "hook.mjs"), filepath.Join(dir, "deny")
	harness.Check(t, os.WriteFile(module, fmt.Appendf(nil, `
		import fs from "node:fs";
		export function check({headers, daemonRequest: {command}}) {
			if (headers["x-crash"]) throw new Error("broken");
			if (fs.readFileSync(%q, "utf8") === command) return {ok: false, message: "No " + command + " today"};
			return {ok: true, tenantId: headers["x-team"] ?? "hooked"};
		}`, deny), 0o600))
	forbid := func(command string) { harness.Check(t, os.WriteFile(deny, []byte(command), 0o600)) }
	forbid("")
	relay := harness.StartRelay(t, harness.RelayConfig{Env: []string{"AGENT_DEVICE_HTTP_AUTH_HOOK=" + module, "AGENT_DEVICE_HTTP_AUTH_EXPORT=check"}})
	pool := relay.StartHosts(t, harness.HostConfig{}, harness.MacConfig{Android: 2})
	shared := pool.NewToken(t, "--any-tenant")

	// The job calls itself acme, and the hook overrules that.
	job := pool.NewJob(t, harness.JobConfig{Token: shared})
	job.Connect(t, harness.Profile{Platform: "android"})
	app := harness.APK(t, "com.example.hooked", 10_000)
	job.Run(t, "install", app.ID, app.Path)
	job.Run(t, "open", app.ID)
	job.Run(t, "screenshot", "shot.png")
	device := pool.DeviceOf(t, job.RunID)
	if leases := pool.Leases(t); leases[0].Tenant != "hooked" || device.Build(app.ID) != app.Sum || !bytes.Equal(job.Read(t, "shot.png"), device.Screenshot()) {
		t.Errorf("the leases are %+v, or the build or the screenshot is wrong", leases)
	}

	for command, args := range map[string][]string{
		"press":             {"press", "10", "10"},
		"upload":            {"install", app.ID, app.Path},
		"download_artifact": {"screenshot", "refused.png"},
	} {
		forbid(command)
		if result := job.Try(t, append(args, "--json")...); result.Code == 0 || !strings.Contains(result.Output(), "No "+command+" today") {
			t.Errorf("with %s forbidden, got %v", command, result)
		}
	}
	if device.Taps() != 0 {
		t.Error("a refused command reached the device")
	}

	client := clientWith(t, relay, shared)
	lease := client.Allocate(t, nil)
	lease.Client.Header = http.Header{"X-Team": {"other"}}
	lease.Heartbeat(t).Refused(t, "UNAUTHORIZED", "")
	client.Header = http.Header{"X-Crash": {"1"}}
	listDevicesAs(t, client).Refused(t, "UNAUTHORIZED", "AUTH_HOOK_FAILED")
	listDevicesAs(t, relay.Client(t, harness.DefaultTenant)).Refused(t, "UNAUTHORIZED", "TENANT_MISMATCH")
	listDevicesAs(t, relay.Client(t, "hooked")).OK(t)
}
