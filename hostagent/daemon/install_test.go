package daemon

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/harness"
)

func TestFindSaysWhatIsWrongAndHowToFixIt(t *testing.T) {
	current, old, node := harness.AgentDevice(t, harness.Current), harness.AgentDevice(t, harness.V0_19), harness.Node(t)
	bin, empty, oldNode := t.TempDir(), t.TempDir(), t.TempDir()
	harness.Check(t, os.Symlink(current, filepath.Join(bin, "agent-device")))
	harness.Check(t, os.WriteFile(filepath.Join(oldNode, "node"), []byte("#!/bin/sh\necho v20.11.0\n"), 0o700))

	t.Setenv("PATH", bin+":"+filepath.Dir(node))
	if install, err := Find(t.Context(), ""); err != nil || install.Version != MinVersion || install.Node != node {
		t.Errorf("found %+v, %v", install, err)
	}
	for _, c := range []struct{ path, executable, want string }{
		{empty, "", "agent-device was not found"},
		{empty, "/bin/sh", "not part of an agent-device package"},
		{empty, old, "0.19.3 is too old"},
		{empty, current, "Node was not found"},
		{oldNode, current, "Node 20.11.0"},
	} {
		t.Setenv("PATH", c.path)
		_, err := Find(t.Context(), c.executable)
		if e := protocol.AsError(err); !strings.Contains(e.Message, c.want) || !strings.Contains(strings.ToLower(e.Hint), "install") {
			t.Errorf("got %+v, want %q", e, c.want)
		}
	}
}

func TestDaemonsInheritOnlyWhatTheToolsNeed(t *testing.T) {
	for _, name := range []string{"HOME", "ANDROID_AVD_HOME", "PATH", "AWS_SECRET_ACCESS_KEY", "AD_VAR_X", "DEVICE_RELAY_JOIN_TOKEN", "NODE_OPTIONS"} {
		t.Setenv(name, "own")
	}
	env, err := Environment([]string{"PATH=given", "MORE=a=b"})
	harness.Check(t, err)
	own := slices.DeleteFunc(slices.Clone(env), func(pair string) bool { return !strings.HasSuffix(pair, "=own") })
	slices.Sort(own)
	if !slices.Equal(own, []string{"ANDROID_AVD_HOME=own", "HOME=own"}) || !slices.Contains(env, "PATH=given") || !slices.Contains(env, "MORE=a=b") {
		t.Errorf("the environment is %q", env)
	}
	for _, bad := range []string{"hunter2", "=hunter2", "AGENT_DEVICE_DAEMON_POLICY=hunter2"} {
		if _, err := Environment([]string{bad}); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s gave %v", bad, err)
		}
	}
}
