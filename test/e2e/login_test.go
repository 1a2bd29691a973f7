package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/test/harness"
)

func TestCIJobsLogInWithTheirOwnIdentity(t *testing.T) {
	t.Parallel()
	issuer, addr := harness.StartIssuer(t), harness.FreeAddr(t)
	rules := issuer.Rules(t, `"claims": {"repository_id": "42"}, "tenant": "acme"`)
	relay := harness.StartRelay(t, harness.RelayConfig{Listen: addr, Flags: []string{"--oidc-rules", rules, "--public-url", "http://" + addr}})
	pool := relay.StartHosts(t, harness.HostConfig{}, harness.MacConfig{Android: 1})
	identity := func(repository string) string {
		return issuer.Sign(t, harness.Claims{"aud": relay.URL, "repository_id": repository})
	}
	dir := t.TempDir()
	login := func(env []string, flags ...string) harness.Result {
		args := append([]string{harness.Binary(t), "login", "--relay", relay.URL + "/"}, flags...)
		return harness.Exec(t, harness.Command{Args: args, Env: append(harness.Env(t, dir), env...)})
	}
	fails := func(result harness.Result, code int, want string) {
		t.Helper()
		if result.Code != code || result.Stdout != "" || !strings.Contains(result.Stderr, want) {
			t.Errorf("got %v, want exit code %d and %q", result, code, want)
		}
	}

	// GitHub Actions: the runner hands out the identity, and later steps read GITHUB_ENV.
	ours := identity("42")
	runner := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if query := r.URL.Query(); r.Header.Get("Authorization") != "Bearer runner" || query.Get("api-version") != "2.0" || query.Get("audience") != relay.URL {
			w.WriteHeader(http.StatusForbidden)
		} else {
			fmt.Fprintf(w, `{"count": 1, "value": %q}`, ours)
		}
	}))
	defer runner.Close()
	envFile := filepath.Join(dir, "env")
	harness.Check(t, os.WriteFile(envFile, nil, 0o600))
	actions := []string{"ACTIONS_ID_TOKEN_REQUEST_URL=" + runner.URL + "?api-version=2.0", "ACTIONS_ID_TOKEN_REQUEST_TOKEN=runner", "GITHUB_ENV=" + envFile}
	token, masked := strings.CutPrefix(strings.TrimSpace(login(actions, "--github-env").Stdout), "::add-mask::")
	exported, err := os.ReadFile(envFile)
	if err != nil || !masked || !strings.Contains(string(exported), token) {
		t.Fatalf("masked: %v, GITHUB_ENV: %q, %v", masked, exported, err)
	}
	job := pool.NewJob(t, harness.JobConfig{Token: "replaced", Env: strings.Fields(string(exported))})
	job.Run(t, "open", "com.android.settings", "--platform", "android")
	job.Run(t, "close")

	// Another issuer's token in a file, under a key that the relay has yet to see.
	issuer.Rotate(t)
	tokenFile := filepath.Join(dir, "token")
	harness.Check(t, os.WriteFile(tokenFile, []byte(identity("42")+"\r\n"), 0o600))
	lease := clientWith(t, relay, strings.TrimSpace(login(nil, "--id-token-file", tokenFile).Stdout)).Allocate(t, nil)

	// The plain request, while the issuer is away. That job cannot touch the other's lease.
	issuer.Down.Store(true)
	reply := clientWith(t, relay, identity("42")).Do(t, http.MethodPost, "/api/login", "")
	stolen := lease
	stolen.Client.Token = gjson.GetBytes(reply.Body, "token").Str
	listDevicesAs(t, stolen.Client).OK(t)
	stolen.Command(t, "open", "com.android.settings").Refused(t, "UNAUTHORIZED", "")
	stolen.Heartbeat(t).Refused(t, "UNAUTHORIZED", "")
	stolen.Release(t)
	lease.Heartbeat(t).OK(t)

	fails(login([]string{"DEVICE_RELAY_ID_TOKEN=" + identity("43")}), 3, `repository_id="43"`)
	issuer.Rotate(t)
	fails(login([]string{"DEVICE_RELAY_ID_TOKEN=" + identity("42")}), 4, "cannot fetch the keys")
	fails(login(nil), 2, "id-token: write")
	fails(login(actions, "--audience", "other"), 1, "id-token: write")
	fails(relay.TryAdmin(t, "serve", "--listen", "127.0.0.1:0", "--data-dir", t.TempDir(), "--oidc-rules", issuer.Rules(t, `"audience": "pool", "tenant": "acme"`)),
		1, "no claim condition")
}
