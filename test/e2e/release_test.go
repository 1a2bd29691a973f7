package e2e

import (
	"crypto/sha256"
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
)

// shellIn runs a script in dir, however long a cold build cache makes it take.
func shellIn(t *testing.T, dir, script string, env ...string) string {
	t.Helper()
	command := exec.CommandContext(t.Context(), "/bin/sh", "-ec", script)
	command.Dir, command.Env = dir, append(os.Environ(), env...)
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, output)
	}
	return string(output)
}

// The three builds share one clone and their settings, so that it is compiled once.
func TestEveryWayOfBuildingRunsAJob(t *testing.T) {
	t.Parallel()
	harness.Need(t, "git")
	dir := harness.TempDir(t)
	clone := filepath.Join(dir, "clone")
	// The clone is of the files as they are now, without those that git ignores.
	shellIn(t, "../..", `git init -q --bare "$DIR/origin"
		git --git-dir "$DIR/origin" --work-tree . add --all
		git --git-dir "$DIR/origin" --work-tree . -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -qm test
		git clone -q "$DIR/origin" "$DIR/clone"`, "DIR="+dir)

	dockerfile, err := os.ReadFile(filepath.Join(clone, "Dockerfile"))
	harness.Check(t, err)
	dockerBuild := regexp.MustCompile(`(?m)^RUN (.* go build (?:.*\\\n)*.*)`).FindSubmatch(dockerfile)
	if dockerBuild == nil {
		t.Fatal("the Dockerfile has no build command")
	}
	archive := fmt.Sprintf("device-relay_v1.2.3_%s_%s.tar.gz", runtime.GOOS, runtime.GOARCH)
	shellIn(t, clone, `export CGO_ENABLED=0
		GOBIN="$DIR/installed" go install ./cli/device-relay
		go run ./deploy/release -version v1.2.3 -trimpath=false -targets "$TARGETOS/$TARGETARCH" -out "$DIR/dist"
		tar -xzf "$DIR/dist/$ARCHIVE" -C "$DIR/dist"
		unset CGO_ENABLED
		`+string(dockerBuild[1])+`
		mv out "$DIR/image"`,
		"DIR="+dir, "ARCHIVE="+archive, "TARGETOS="+runtime.GOOS, "TARGETARCH="+runtime.GOARCH, "VERSION=v1.2.3")
	harness.Check(t, os.RemoveAll(clone))

	packed, err := os.ReadFile(filepath.Join(dir, "dist", archive))
	harness.Check(t, err)
	if sums, _ := os.ReadFile(filepath.Join(dir, "dist", "SHA256SUMS")); string(sums) != fmt.Sprintf("%x  %s\n", sha256.Sum256(packed), archive) {
		t.Errorf("SHA256SUMS has %q", sums)
	}
	for _, build := range []string{"dist", "image"} {
		info, err := buildinfo.ReadFile(filepath.Join(dir, build, "device-relay"))
		harness.Check(t, err)
		version := shellIn(t, dir, build+"/device-relay version")
		if !strings.Contains(version, " v1.2.3 ") || !slices.Contains(info.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "0"}) {
			t.Errorf("%s is %q, built with %v", build, version, info.Settings)
		}
	}

	for _, build := range []string{"dist", "installed"} {
		wrap := []string{"/bin/sh", "-c", `shift; cd /; exec "$0" "$@"`, filepath.Join(dir, build, "device-relay")}
		relay := harness.StartRelay(t, harness.RelayConfig{Wrap: wrap})
		pool := relay.StartHosts(t, harness.HostConfig{Wrap: wrap}, harness.MacConfig{Android: 1})
		runFirstJob(t, pool.NewJob(t, harness.JobConfig{}), pool.Hosts[0].Mac)
		if page := pool.Client(t, "acme").Do(t, "GET", "/", "").OK(t); !strings.Contains(string(page.Body), "<html") {
			t.Errorf("%s serves no dashboard: %v", build, page)
		}
		health := fmt.Sprintf("image/device-relay probe --listen %s", relay.Addr)
		shellIn(t, dir, health)
		pool.Hosts[0].Stop(t)
		relay.Stop(t)
		shellIn(t, dir, "if "+health+"; then exit 1; fi")
	}
}
