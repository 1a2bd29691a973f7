package harness

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"github.com/gofrs/flock"
)

// Version is a release of agent-device. The zero value means [Current].
type Version string

// The releases that are installed.
const (
	Current Version = "0.21.36"
	V0_19   Version = "0.19.3"
	V0_11   Version = "0.11.16"
	V0_7    Version = "0.7.22"
)

//go:embed npm/package.json npm/package-lock.json
var npmProject embed.FS

// Each is made once in a process, and kept in the cache between processes.
var (
	installed = sync.OnceValues(installPackages)
	product   = sync.OnceValues(func() (string, error) { return build("cli/device-relay", Race()) })
	standins  = sync.OnceValues(func() (string, error) { return build("test/standin/standin", false) })
)

func get(t T, once func() (string, error)) string {
	t.Helper()
	path, err := once()
	Check(t, err)
	return path
}

// Binary returns the path of device-relay, built with the race detector if this
// program was.
func Binary(t T) string { t.Helper(); return get(t, product) }

// NodeModules returns the directory of the installed npm packages. Metro is there.
func NodeModules(t T) string { t.Helper(); return filepath.Join(get(t, installed), "node_modules") }

// Node returns the path of Node 24.
func Node(t T) string { t.Helper(); return filepath.Join(NodeModules(t), "node", "bin", "node") }

// AgentDevice returns the path of a release's executable. It needs [Node] on PATH.
func AgentDevice(t T, version Version) string {
	t.Helper()
	name := "agent-device"
	if version != "" && version != Current {
		name += "-" + string(version)
	}
	return filepath.Join(NodeModules(t), name, "bin", "agent-device.mjs")
}

// Race reports whether this program was built with the race detector.
func Race() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// Env is a clean environment with Node 24 and the system's programs on its PATH.
// Nothing of the user's reaches it: an Android SDK or a daemon URL would change
// what is tested.
func Env(t T, home string) []string {
	t.Helper()
	return append(nodeEnv(t), "HOME="+home, "TMPDIR="+home,
		"AGENT_DEVICE_NO_UPDATE_NOTIFIER=1", "GORACE=atexit_sleep_ms=0")
}

func nodeEnv(t T, firstOnPath ...string) []string {
	t.Helper()
	path := append(firstOnPath, filepath.Dir(Node(t)), "/usr/bin", "/bin", "/usr/sbin", "/sbin")
	return []string{
		"PATH=" + strings.Join(path, ":"),
		"NODE_COMPILE_CACHE=" + filepath.Join(get(t, installed), "compiled"),
	}
}

// inCache fills a directory of the cache, while no other process does.
func inCache(kind string, key []byte, fill func(dir string) error) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "device-relay", fmt.Sprintf("%s-%.6x", kind, sha256.Sum256(key)))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	lock := flock.New(filepath.Join(dir, "lock"))
	if err := lock.Lock(); err != nil {
		return "", err
	}
	defer lock.Close()
	return dir, fill(dir)
}

func installPackages() (string, error) {
	lockFile, err := npmProject.ReadFile("npm/package-lock.json")
	if err != nil {
		return "", err
	}
	dir, err := inCache("npm", lockFile, func(dir string) error {
		project, complete := filepath.Join(dir, "npm"), filepath.Join(dir, "complete")
		if _, err := os.Stat(complete); err == nil {
			return nil
		}
		fmt.Fprintln(os.Stderr, "Installing Node, agent-device and Metro with npm, once, into", dir)
		if err := os.RemoveAll(project); err != nil {
			return err
		}
		if err := os.CopyFS(dir, npmProject); err != nil {
			return err
		}
		if _, err := output(project, "npm", "ci", "--no-audit", "--no-fund"); err != nil {
			return fmt.Errorf("npm must be on PATH and reach its registry: %w", err)
		}
		if _, err := output(project, "node_modules/node/bin/node", "--version"); err != nil {
			return fmt.Errorf("npm must let the package node run its install script: %w", err)
		}
		return os.WriteFile(complete, nil, 0o644)
	})
	return filepath.Join(dir, "npm"), err
}

// build keeps one binary for each checkout, which go leaves alone while it is current.
func build(pkg string, race bool) (string, error) {
	root, err := output("", "go", "list", "-m", "-f", "{{.Dir}}")
	if err != nil {
		return "", err
	}
	if err := dependOnSources(root); err != nil {
		return "", err
	}
	dir, err := inCache("bin", fmt.Append(nil, root, pkg, race), func(dir string) error {
		_, err := output(root, "go", "build", "-buildvcs=false", fmt.Sprint("-race=", race), "-o", dir, "./"+pkg)
		return err
	})
	return filepath.Join(dir, filepath.Base(pkg)), err
}

// dependOnSources lists the module's directories. "go test" notes what a test
// reads, and would otherwise replay a cached pass after the product has changed.
func dependOnSources(root string) error {
	return filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && path != root && strings.HasPrefix(entry.Name(), ".") {
			return filepath.SkipDir
		}
		if !entry.IsDir() {
			_, _ = os.Stat(path) // only the look matters
		}
		return nil
	})
}

func output(dir, program string, args ...string) (string, error) {
	command := exec.Command(program, args...)
	command.Dir = dir
	var stderr strings.Builder
	command.Stderr = &stderr
	stdout, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w\n%s", program, strings.Join(args, " "), err, &stderr)
	}
	return strings.TrimSpace(string(stdout)), nil
}
