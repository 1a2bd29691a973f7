// Command demo runs a whole pool on one machine, with no Mac and no device: a
// relay, two host agents with real agent-device daemons, and stand-in devices.
// It runs one job, and then stays up for yours.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/device-relay/device-relay/test/harness"
)

func main() {
	once := flag.Bool("once", false, "stop after the first job")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second Ctrl-C ends it at once
	err := harness.Run(os.Stderr, func(t harness.T) {
		demo(t, os.Stdout)
		if !*once {
			fmt.Println("\nThe pool is running. Ctrl-C stops it and removes its files.")
			<-ctx.Done()
		}
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func demo(t harness.T, out io.Writer) {
	fmt.Fprintln(out, "Building device-relay, and starting a relay and two hosts with stand-in devices...")
	pool := harness.StartPool(t, harness.MacConfig{Android: 2})
	mac := harness.NewMac(t, harness.MacConfig{Name: "mac2", Android: 1, IOS: 1})
	mac.InstallRuntime("18.0") // its simulator's; with no models, the host creates no others
	pool.StartHost(t, mac, harness.HostConfig{})
	admin := func(args ...string) { show(out, "device-relay", args, pool.Admin(t, args...)) }
	admin("hosts", "list")
	admin("devices", "list")

	fmt.Fprintln(out, "\nA sandbox with only the relay's URL and a token runs a job, with the published agent-device:")
	job, build := pool.NewJob(t, harness.JobConfig{}), harness.APK(t, "com.example.demo", 1<<20)
	harness.Check(t, os.Link(build.Path, job.Path("demo.apk")))
	run := func(args ...string) { show(out, "agent-device", args, job.Run(t, args...)) }
	run("install", build.ID, "demo.apk", "--platform", "android")
	run("open", build.ID)
	run("press", `label="Tap me"`)
	run("snapshot")
	run("screenshot", "screen.png")
	admin("leases", "list")
	run("close")

	fmt.Fprintf(out, `
Run your own. Paste this into another terminal:

  export PATH=%s:"$PATH"
  export AGENT_DEVICE_DAEMON_BASE_URL=%s
  export AGENT_DEVICE_DAEMON_AUTH_TOKEN=%s
  export DEVICE_RELAY_DATA_DIR=%s
  agent-device open com.android.settings --platform android
  agent-device snapshot
  device-relay leases list
  agent-device close

The dashboard is at %[2]s/ and takes this admin token:

  %[5]s
`, quote(programs(t)), pool.URL, pool.Token(t, harness.DefaultTenant), quote(pool.DataDir), pool.RoleToken(t, "admin"))
}

// programs returns a directory with what the pasted lines need.
func programs(t harness.T) string {
	dir := harness.TempDir(t)
	for name, target := range map[string]string{
		"node": harness.Node(t), "agent-device": harness.AgentDevice(t, harness.Current), "device-relay": harness.Binary(t),
	} {
		harness.Check(t, os.Symlink(target, filepath.Join(dir, name)))
	}
	return dir
}

func show(out io.Writer, program string, args []string, output string) {
	fmt.Fprint(out, "\n$ ", program)
	for _, arg := range args {
		fmt.Fprint(out, " ", quote(arg))
	}
	fmt.Fprintf(out, "\n%s\n", strings.TrimRight(output, "\n"))
}

// quote writes a word as one would type it into a shell.
func quote(word string) string {
	if !strings.ContainsAny(word, " \"'$&();<>\\`|*?") {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
