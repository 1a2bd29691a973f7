package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/hostagent"
	"github.com/device-relay/device-relay/test/harness"
)

func TestMacsThatLookAlike(t *testing.T) {
	t.Parallel()
	pool := harness.StartPool(t, harness.MacConfig{Android: 1})
	original := pool.Hosts[0]

	t.Run("two with one credential are reported, and do not take turns", func(t *testing.T) {
		credential, err := os.ReadFile(filepath.Join(original.StateDir, hostagent.CredentialFile))
		harness.Check(t, err)
		state, clone := harness.TempDir(t), harness.NewMac(t, harness.MacConfig{Name: "clone", Android: 1})
		harness.Check(t, os.WriteFile(filepath.Join(state, hostagent.CredentialFile), credential, 0o600))
		agent := pool.StartHost(t, clone, harness.HostConfig{Flags: []string{"--state-dir", state}, NoWait: true})
		original.WaitFor(t, "another machine")
		pool.WaitHost(t, original.Name, "ready")
		screen := pool.Client(t, "acme").Allocate(t, nil).Command(t, "snapshot").OK(t)
		connects := strings.Count(agent.Logs(), "connected to the relay")
		if connects != 1 || !strings.Contains(string(screen.Data), clone.Android[0].Label()) {
			t.Errorf("want the newer machine to stay; it connected %d times, and the screen is %v", connects, screen)
		}
	})

	t.Run("two with one hostname both enrol", func(t *testing.T) {
		pool.StartHost(t, harness.NewMac(t, harness.MacConfig{Name: original.Name, Android: 1}), harness.HostConfig{NoWait: true})
		harness.Eventually(t, "a ready host with a name of its own", func() bool {
			hosts := harness.AdminJSON[[]harness.ListedHost](t, pool.Relay, "hosts", "list")
			return len(hosts) == 2 && hosts[0].Name != hosts[1].Name && hosts[1].State == "ready"
		})
	})
}
