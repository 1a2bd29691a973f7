package harness

import (
	"fmt"
	"net/http"
	"path/filepath"

	"github.com/tidwall/gjson"
)

// MetroScope is the body with which the CLI names a lease on the Metro routes.
func MetroScope(lease Lease) string {
	return fmt.Sprintf(`{"tenantId":%q,"runId":%q,"leaseId":%q}`, lease.Tenant, lease.Run, lease.ID)
}

// StartCompanion runs agent-device's own companion, as its CLI would, beside the server at local.
func StartCompanion(t T, c Client, lease Lease, local string) *Process {
	t.Helper()
	cli, err := filepath.EvalSymlinks(AgentDevice(t, Current))
	Check(t, err)
	env := Env(t, TempDir(t))
	for name, value := range map[string]string{
		"SERVER_BASE_URL": c.URL, "BEARER_TOKEN": c.Token, "LOCAL_BASE_URL": local, "REGISTER_PATH": "/api/metro/companion/register",
		"SCOPE_TENANT_ID": lease.Tenant, "SCOPE_RUN_ID": lease.Run, "SCOPE_LEASE_ID": lease.ID,
	} {
		env = append(env, "AGENT_DEVICE_COMPANION_TUNNEL_"+name+"="+value)
	}
	script := filepath.Join(filepath.Dir(cli), "../dist/src/internal/companion-tunnel.js")
	return Start(t, Command{Name: "companion", Args: []string{Node(t), script, "--agent-device-run-metro-companion"}, Env: env})
}

// AwaitBridge asks as the CLI does, and returns a client on the device's side.
func AwaitBridge(t T, c Client, lease Lease) (fromDevice Client) {
	t.Helper()
	Eventually(t, "the companion to connect", func() bool {
		fromDevice.URL = gjson.GetBytes(c.Do(t, http.MethodPost, "/api/metro/bridge", MetroScope(lease)).Body, "data.base_url").Str
		return fromDevice.URL != ""
	})
	return fromDevice
}
