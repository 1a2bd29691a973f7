// Package daemon runs agent-device's daemons and talks to them. It is the only
// holder of their tokens.
package daemon

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/Masterminds/semver/v3"
	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/protocol"
)

const (
	// MinVersion is the first agent-device whose daemon can be confined to one device.
	MinVersion = "0.21.36"
	// minNodeVersion is what that release asks for.
	minNodeVersion = "22.12.0"

	installHint = "Run 'npm install -g agent-device@latest', or give --agent-device the path of bin/agent-device.mjs in an installed package."
	nodeHint    = "Install Node " + minNodeVersion + " or later and put it on the host agent's PATH."
)

// Install is an agent-device package and the Node that runs it.
type Install struct {
	Node, NodeVersion string
	// Package is the npm package's directory.
	Package, Version string
}

func (i Install) entry() string {
	return filepath.Join(i.Package, "dist", "src", "internal", "daemon.js")
}

// Find locates the package behind the CLI's executable, by default the one on
// PATH, and checks that its daemon can serve tenants.
func Find(ctx context.Context, executable string) (Install, error) {
	path, err := exec.LookPath(cmp.Or(executable, "agent-device"))
	if err != nil {
		return Install{}, unfit(installHint, "agent-device was not found: %v", err)
	}
	install, ok := packageOf(path)
	if !ok {
		return Install{}, unfit(installHint, "%s is not part of an agent-device package", path)
	}
	if err := checkVersion(install.Version); err != nil {
		return Install{}, err
	}
	if _, err := os.Stat(install.entry()); err != nil {
		return Install{}, unfit(installHint, "agent-device %s has no daemon where it is expected: %v", install.Version, err)
	}
	install.Node, install.NodeVersion, err = FindNode(ctx)
	return install, err
}

func packageOf(executable string) (Install, bool) {
	path, _ := filepath.Abs(executable)
	path, _ = filepath.EvalSymlinks(path)
	for dir := filepath.Dir(path); dir != path; path, dir = dir, filepath.Dir(dir) {
		manifest, _ := os.ReadFile(filepath.Join(dir, "package.json"))
		if gjson.GetBytes(manifest, "name").Str == "agent-device" {
			return Install{Package: dir, Version: gjson.GetBytes(manifest, "version").Str}, true
		}
	}
	return Install{}, false
}

// FindNode returns the Node on PATH, which is also the one that the CLI runs on.
func FindNode(ctx context.Context) (path, version string, err error) {
	if path, err = exec.LookPath("node"); err != nil {
		return "", "", unfit(nodeHint, "Node was not found: %v", err)
	}
	out, err := exec.CommandContext(ctx, path, "--version").Output()
	if err != nil {
		return "", "", unfit(nodeHint, "%s does not run: %v", path, err)
	}
	version = strings.TrimPrefix(strings.TrimSpace(string(out)), "v")
	if !atLeast(version, minNodeVersion) {
		return "", "", unfit(nodeHint, "Node %s at %s is too old for agent-device", version, path)
	}
	return path, version, nil
}

func checkVersion(version string) error {
	if !atLeast(version, MinVersion) {
		return unfit(installHint, "agent-device %s is too old: a host needs %s or later to confine a lease to its device", version, MinVersion)
	}
	return nil
}

func atLeast(version, least string) bool {
	parsed, err := semver.NewVersion(version)
	return err == nil && !parsed.LessThan(semver.MustParse(least))
}

func unfit(hint, format string, args ...any) error {
	return &protocol.Error{Code: protocol.CodeCommandFailed, Message: fmt.Sprintf(format, args...), Hint: hint}
}
