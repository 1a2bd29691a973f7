package harness

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/go-json-experiment/json"
)

// StartDaemon starts a daemon on the Mac with no host agent and no policy, and
// returns a client of it. env is added to its environment.
func (m *Mac) StartDaemon(t T, env ...string) Client {
	t.Helper()
	state := TempDir(t)
	daemon := Start(t, Command{
		Name: "daemon of " + m.Name,
		Args: []string{Node(t), filepath.Join(NodeModules(t), "agent-device", "dist", "src", "internal", "daemon.js")},
		Env: append(append(m.Env(), "AGENT_DEVICE_STATE_DIR="+state,
			"AGENT_DEVICE_DAEMON_SERVER_MODE=http", "AGENT_DEVICE_DAEMON_IDLE_TIMEOUT_MS=0"), env...),
		Dir: m.Home,
	})
	var info struct {
		Port  int    `json:"httpPort"`
		Token string `json:"token"`
	}
	daemon.await(t, "write daemon.json", func() bool {
		text, err := os.ReadFile(filepath.Join(state, "daemon.json"))
		return err == nil && json.Unmarshal(text, &info) == nil && info.Port != 0
	})
	return Client{URL: fmt.Sprint("http://127.0.0.1:", info.Port), Token: info.Token, Tenant: DefaultTenant, HTTP: newHTTPClient(t)}
}
