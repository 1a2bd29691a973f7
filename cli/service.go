package cli

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/deploy"
	"github.com/device-relay/device-relay/hostagent"
	"github.com/device-relay/device-relay/hostagent/daemon"
)

const (
	// cleaningTime is what a stopping host agent gets after its drain.
	cleaningTime = 2 * time.Minute
	// serviceFile, in the state directory, tells doctor how the service was installed.
	serviceFile = "service.json"
)

func (a *app) serviceCommands() []*command {
	install := &command{
		name: "install", summary: "Join a relay, and keep the host agent running through reboots.",
		details: "It writes a LaunchAgent on macOS and a systemd user unit on Linux, with these flags and this shell's PATH,\n" +
			"SDK and proxy variables. The join token is not kept. Run it again to change a flag or after an upgrade.",
		examples: []string{"device-relay hostagent install --relay https://relay.example.com --join-token TOKEN"},
		setup: func(flags *flag.FlagSet) runFunc {
			readConfig := a.hostFlags(flags)
			return func(ctx context.Context, _ []string) error {
				config, err := readConfig()
				if err != nil {
					return err
				}
				return a.install(ctx, flags, config)
			}
		},
	}
	uninstall := &command{
		name: "uninstall", summary: "Stop the installed host agent, and remove its service.",
		details: "Its leases get --drain-timeout to end, and their devices are cleaned.",
		setup: func(flags *flag.FlagSet) runFunc {
			a.hostFlags(flags) // so that install's command line works here too
			return func(ctx context.Context, _ []string) error {
				return a.uninstall(ctx, flags.Lookup("state-dir").Value.String())
			}
		},
	}
	return []*command{install, uninstall, a.doctorCommand()}
}

func serviceManager() (deploy.Manager, error) {
	home, err := os.UserHomeDir()
	return deploy.NewManager(runtime.GOOS, home, os.Getuid()), err
}

func (a *app) install(ctx context.Context, flags *flag.FlagSet, config hostagent.Config) error {
	manager, err := serviceManager()
	if err != nil {
		return err
	}
	// What can be refused is refused before the host joins.
	service, err := describeService(ctx, flags, config)
	if err != nil {
		return err
	}
	if err := manager.Check(service); err != nil {
		return err
	}
	enrolment, err := hostagent.Join(ctx, config)
	if err != nil {
		return err
	}
	fmt.Fprintf(a.stdout, "Joined %s as %s.\n", enrolment.Relay, printable(enrolment.Name))
	saved, err := json.Marshal(service)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(config.StateDir, serviceFile), saved, 0o600); err != nil {
		return err
	}
	if err := manager.Install(ctx, service); err != nil {
		return err
	}
	fmt.Fprintf(a.stdout, "Installed and started %s.\nIt runs %s, so leave that file in place.\n\n", manager.File, service.Command[0])
	fmt.Fprintf(a.stdout, "  Check this host:  device-relay hostagent doctor\n  Read its log:     %s\n", manager.Logs())
	if runtime.GOOS == "darwin" {
		fmt.Fprintln(a.stdout, "\nTo have it back after a reboot, turn on automatic login in System Settings > Users & Groups.")
	}
	return nil
}

// describeService is "hostagent run" as it would start from this shell. A service
// reads no shell profile and starts in another directory.
func describeService(ctx context.Context, flags *flag.FlagSet, config hostagent.Config) (deploy.Service, error) {
	service := deploy.Service{
		Env: map[string]string{}, Dir: config.StateDir,
		StopSeconds: int((config.DrainTimeout + cleaningTime).Seconds()),
	}
	program, programErr := os.Executable()
	arguments, flagsErr := serviceArguments(flags, config)
	_, extraErr := daemon.Environment(config.DaemonEnv)
	inherited, _ := daemon.Environment(nil) // only additions can be wrong
	if err := errors.Join(programErr, flagsErr, extraErr); err != nil {
		return service, err
	}
	service.Command = append([]string{program, "hostagent", "run"}, arguments...)
	for _, pair := range inherited {
		name, value, _ := strings.Cut(pair, "=")
		service.Env[name] = value
	}
	for _, name := range []string{"AGENT_DEVICE_MAX_SIMULATOR_LEASES", "SSL_CERT_FILE", "SSL_CERT_DIR"} {
		if value := os.Getenv(name); value != "" {
			service.Env[name] = value
		}
	}
	if config.DaemonCommand != "" {
		return service, nil
	}
	found, err := daemon.Find(ctx, config.AgentDevice)
	if err != nil {
		return service, err
	}
	// Some version managers put Node on PATH through a link that ends with the shell.
	if dir, err := filepath.EvalSymlinks(filepath.Dir(found.Node)); err == nil && dir != filepath.Dir(found.Node) {
		service.Env["PATH"] += string(filepath.ListSeparator) + dir
	}
	return service, nil
}

// serviceArguments are the flags that were given in any way, without the join token.
func serviceArguments(flags *flag.FlagSet, config hostagent.Config) (arguments []string, err error) {
	arguments = []string{"--state-dir=" + config.StateDir}
	flags.Visit(func(f *flag.Flag) {
		values := []string{f.Value.String()}
		switch value := values[0]; f.Name {
		case "config", "join-token", "join-token-file", "state-dir":
			return
		case "daemon-env":
			values = config.DaemonEnv
		case "ca-file", "agent-device":
			if value != "" && (f.Name == "ca-file" || strings.Contains(value, "/")) {
				values[0], _ = filepath.Abs(value) // it has worked for the state directory
			}
		case "reset-command", "daemon-command":
			if strings.HasPrefix(value, "./") || strings.HasPrefix(value, "../") {
				err = usageErrorf("a service starts in another directory, so give --%s an absolute path", f.Name)
			}
		}
		for _, value := range values {
			arguments = append(arguments, "--"+f.Name+"="+value)
		}
	})
	return arguments, err
}

func (a *app) uninstall(ctx context.Context, stateDir string) error {
	manager, err := serviceManager()
	if err != nil {
		return err
	}
	if !manager.Installed() {
		fmt.Fprintf(a.stdout, "No host agent is installed for this user: there is no %s.\n", manager.File)
		return nil
	}
	fmt.Fprintln(a.stdout, "Stopping the host agent, which first lets its leases end.")
	if err := manager.Uninstall(ctx); err != nil {
		return err
	}
	if err := os.Remove(filepath.Join(stateDir, serviceFile)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	fmt.Fprintf(a.stdout, "Removed %s.\nThe host keeps its place in the pool, offline, and can be installed again without a token.\n"+
		"To retire it, run 'device-relay hosts remove NAME' on the relay and delete %s.\n", manager.File, stateDir)
	return nil
}
