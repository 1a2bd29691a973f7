package daemon

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// inherited names what Xcode, the Android SDK and agent-device need of the host
// agent's environment. Nothing else is passed on: scripts can read variables,
// and cloud providers would spend the credentials that they find there.
const inherited = `HOME PATH USER LOGNAME LANG LC_* TZ
	DEVELOPER_DIR SDKROOT TOOLCHAINS
	JAVA_HOME ANDROID_HOME ANDROID_SDK_* ANDROID_*_HOME ANDROID_ADB_SERVER_* ADB_SERVER_SOCKET ADB_VENDOR_KEYS
	AGENT_DEVICE_IOS_* AGENT_DEVICE_BUNDLETOOL_JAR AGENT_DEVICE_ANDROID_SNAPSHOT_HELPER_SESSION
	HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy NODE_EXTRA_CA_CERTS`

// foreverMs is the TTL of a daemon's own lease. The relay has the only clock.
const foreverMs = int64(10 * 365 * 24 * time.Hour / time.Millisecond)

// Environment is the environment that every daemon starts from: the inherited
// variables, with the KEY=VALUE pairs of extra added or put in their place.
func Environment(extra []string) ([]string, error) {
	own := privateEnvironment("")
	for _, pair := range extra {
		name, _, ok := strings.Cut(pair, "=")
		if !ok || name == "" {
			// The text is left out, since it may be a secret that lost its name.
			return nil, fmt.Errorf("each --daemon-env must be KEY=VALUE")
		}
		if hasVariable(own, name) {
			return nil, fmt.Errorf("--daemon-env cannot set %s: the host agent chooses it for each daemon", name)
		}
	}
	patterns := strings.Fields(inherited)
	env := slices.DeleteFunc(os.Environ(), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		return hasVariable(extra, name) || !slices.ContainsFunc(patterns, func(pattern string) bool {
			matched, _ := path.Match(pattern, name)
			return matched
		})
	})
	return append(env, extra...), nil
}

// privateEnvironment keeps a daemon's files inside dir.
func privateEnvironment(dir string) []string {
	forever := strconv.FormatInt(foreverMs, 10)
	return []string{
		"TMPDIR=" + filepath.Join(dir, tempDir),
		"AGENT_DEVICE_STATE_DIR=" + filepath.Join(dir, stateDir),
		"AGENT_DEVICE_DAEMON_POLICY=" + filepath.Join(dir, policyFile),
		// The owner's plugins stay unloaded, and a killed daemon's claim on its
		// device cannot block the next lease.
		"AGENT_DEVICE_HOME=" + filepath.Join(dir, "home"),
		"AGENT_DEVICE_CLAIMS_DIR=" + filepath.Join(dir, "claims"),
		"AGENT_DEVICE_DAEMON_SERVER_MODE=http",
		"AGENT_DEVICE_DAEMON_IDLE_TIMEOUT_MS=0",
		"AGENT_DEVICE_LEASE_TTL_MS=" + forever,
		"AGENT_DEVICE_LEASE_MAX_TTL_MS=" + forever,
		// An artifact lasts its 15 minutes even once read, so a broken download
		// can be fetched again without a second copy on disk.
		"AGENT_DEVICE_RETAIN_ARTIFACTS=1",
	}
}

func hasVariable(env []string, name string) bool {
	_, ok := variable(env, name)
	return ok
}

// variable finds the value that a child process would see.
func variable(env []string, name string) (string, bool) {
	for _, pair := range slices.Backward(env) {
		if value, ok := strings.CutPrefix(pair, name+"="); ok {
			return value, true
		}
	}
	return "", false
}
