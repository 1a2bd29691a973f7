package harness_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
)

func shell(script string) harness.Command {
	return harness.Command{Args: []string{"sh", "-c", script}, Env: []string{"PATH=/usr/bin:/bin"}}
}

func TestLogsThatFailATest(t *testing.T) {
	for log, want := range map[string]string{
		"all is well":                              "",
		"WARNING: DATA RACE":                       "raced or crashed",
		"http: panic serving 127.0.0.1:1: oops":    "raced or crashed",
		"token=eyJhbGciOiJub25l.eyJzdWIiOiJ4In0.x": "logged a token",
	} {
		err := harness.Run(io.Discard, func(t harness.T) { harness.Exec(t, shell("echo '"+log+"' >&2")) })
		if (err == nil) != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("the log %q gave %v, want %q", log, err, want)
		}
	}
}

func TestAFailureShowsLogsAndLeavesNothingBehind(t *testing.T) {
	var log strings.Builder
	var frozen *harness.Process
	var dir string
	err := harness.Run(&log, func(t harness.T) {
		dir = harness.TempDir(t)
		frozen = harness.Start(t, shell("echo last words; exec sleep 600"))
		frozen.WaitFor(t, "words")
		frozen.Signal(syscall.SIGSTOP)
		t.Fatalf("first")
		t.Errorf("second")
	})
	if fmt.Sprint(err) != "first" || !strings.Contains(log.String(), "last words") {
		t.Errorf("got %v and the log %q", err, &log)
	}
	if _, err := os.Stat(dir); err == nil || !frozen.Exited() {
		t.Error("a directory or a process is left")
	}
}

func TestLockFileWorksWithAnyRegistry(t *testing.T) {
	lock, err := os.ReadFile("npm/package-lock.json")
	harness.Check(t, err)
	if strings.Contains(string(lock), `"resolved"`) {
		t.Error("the lock file names a registry; make it again with npm install --omit-lockfile-registry-resolved")
	}
}

func TestEachReleaseIsTheOneThatItClaims(t *testing.T) {
	for _, version := range []harness.Version{harness.Current, harness.V0_19, harness.V0_11, harness.V0_7} {
		job := harness.NewJob(t, harness.JobConfig{Version: version})
		if got := strings.TrimSpace(job.Run(t, "--version")); got != string(version) {
			t.Errorf("%s says that it is %s", version, got)
		}
	}
}

func TestBalancerTakesTurnsAndPassesOverTheDead(t *testing.T) {
	addrs := []string{harness.FreeAddr(t)}
	for _, name := range []string{"a", "b"} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, name) }))
		defer server.Close()
		addrs = append(addrs, server.Listener.Addr().String())
	}
	client := harness.Client{URL: harness.StartBalancer(t, addrs...)}
	var served string
	for range 3 {
		served += string(client.Do(t, http.MethodGet, "/", "").OK(t).Body)
	}
	if served != "aba" {
		t.Errorf("served by %q", served)
	}
}
