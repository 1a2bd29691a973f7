package cli

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/dustin/go-humanize"

	"github.com/device-relay/device-relay/deploy"
	"github.com/device-relay/device-relay/hostagent"
	"github.com/device-relay/device-relay/hostagent/builds"
	"github.com/device-relay/device-relay/protocol"
)

func (a *app) hostagentCommand() *command {
	run := &command{
		name: "run", summary: "Run the host agent in the foreground.",
		details: "It dials the relay and opens no port to the network. The join token is needed only the first time.\n" +
			"On SIGTERM or Ctrl-C it waits for its leases, up to --drain-timeout; a second signal ends them at once.",
		examples: []string{
			"device-relay hostagent run --relay https://relay.example.com --join-token TOKEN",
			"device-relay hostagent run --relay https://relay.example.com --share emulator-5554 --label site=berlin",
		},
		setup: func(flags *flag.FlagSet) runFunc {
			readConfig := a.hostFlags(flags)
			logFile := flags.String("rotate-log", "", "the `file` that stderr is appended to, to be kept short; install sets it on macOS")
			return func(ctx context.Context, _ []string) error {
				config, err := readConfig()
				if err != nil {
					return err
				}
				if *logFile != "" {
					rotating, stop := context.WithCancel(ctx)
					var rotation sync.WaitGroup
					rotation.Go(func() { deploy.RotateLog(rotating, config.Logger, *logFile) })
					defer rotation.Wait()
					defer stop()
				}
				return runHostAgent(ctx, config)
			}
		},
	}
	return &command{
		name: "hostagent", summary: "Offer this machine's devices to a relay.",
		subcommands: append([]*command{run}, a.serviceCommands()...),
	}
}

// runHostAgent drains on the first signal and hurries on the second. A third has
// its usual effect, and the next run cleans up.
func runHostAgent(ctx context.Context, config hostagent.Config) error {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	ctx, drain := context.WithCancel(ctx)
	hurried, hurry := context.WithCancel(context.Background())
	defer hurry()
	go func() {
		defer signal.Stop(signals)
		for _, step := range []func(){drain, hurry} {
			select {
			case <-signals:
			case <-hurried.Done():
			}
			step()
		}
	}()
	config.Hurry, config.Transferring = hurried.Done(), useOneThread().widen
	return hostagent.Run(ctx, config)
}

// hostFlags declares the host agent's flags. The result reads and checks them.
func (a *app) hostFlags(flags *flag.FlagSet) func() (hostagent.Config, error) {
	c := hostagent.Config{Version: version(), Labels: map[string]string{}}
	hostname, _ := os.Hostname()
	hostname, _, _ = strings.Cut(hostname, ".")
	flags.StringVar(&c.RelayURL, "relay", "", "the relay's http(s) `URL`")
	joinToken := secretFlag(flags, "join-token", "a `token` from 'tokens create --role host', for the first start")
	flags.StringVar(&c.Name, "name", hostname, "the host's `name` in the pool, fixed when it joins")
	flags.StringVar(&c.StateDir, "state-dir", defaultDir("host"), "the `directory` for the credential, cached builds and daemons' logs")
	flags.StringVar(&c.AgentDevice, "agent-device", "", "the `path` of agent-device's executable, if not the one on PATH")
	flags.StringVar(&c.CAFile, "ca-file", "", "a PEM `file` with the authority of the relay's certificate")
	flags.BoolVar(&c.AllowInsecure, "allow-insecure", false, "allow plain http to a relay on another machine")
	flags.Var(listFlag{&c.Share, ","}, "share", "offer these existing `devices` instead of creating any: all, or serials and UDIDs")
	flags.Var(labelsFlag(c.Labels), "label", "a `KEY=VALUE` by which callers and tenants choose hosts; repeatable")
	flags.BoolVar(&c.MixedTenants, "mixed-tenants", false, "serve several tenants at once, even beside an iOS simulator or a Metro bridge")
	flags.Var(listFlag{&c.DaemonEnv, "\n"}, "daemon-env", "a `KEY=VALUE` to add to the daemons' environment; repeatable")
	flags.StringVar(&c.DaemonCommand, "daemon-command", "", "a shell `command` to start in place of agent-device's daemon")
	flags.StringVar(&c.ResetCommand, "reset-command", "", "a shell `command` to run after each lease, before its device is offered again")
	flags.DurationVar(&c.DrainTimeout, "drain-timeout", hostagent.DefaultDrainTimeout, "how long to wait for leases to end when stopping")
	cacheSize := flags.String("build-cache-size", humanize.IBytes(builds.DefaultSize), "the most disk `space` for cached builds")
	logger := a.loggerFlags(flags)
	return func() (_ hostagent.Config, err error) {
		c.Logger = logger()
		size, err := humanize.ParseBytes(*cacheSize)
		switch {
		case c.RelayURL == "":
			return c, usageErrorf("--relay is missing: give the relay's URL, such as https://relay.example.com")
		case err != nil || size == 0 || size > math.MaxInt64/2:
			return c, usageErrorf("--build-cache-size must be a size, such as 10GiB")
		case c.DrainTimeout < 0:
			return c, usageErrorf("--drain-timeout cannot be negative")
		case len(c.Labels) > protocol.MaxHostLabels:
			return c, usageErrorf("a host may have %d labels, and --label gives %d", protocol.MaxHostLabels, len(c.Labels))
		}
		c.BuildCacheSize = int64(size)
		var errs [3]error
		c.JoinToken, errs[0] = joinToken()
		c.StateDir, errs[1] = filepath.Abs(c.StateDir)
		c.Capacity, errs[2] = hostKnobs(c.DaemonEnv)
		return c, errors.Join(errs[:]...)
	}
}

// hostKnobs reads agent-device's own variables, wherever its users may set them.
func hostKnobs(daemonEnv []string) (capacity int, err error) {
	for _, pair := range slices.Concat(os.Environ(), daemonEnv) {
		name, value, _ := strings.Cut(pair, "=")
		if value = strings.TrimSpace(value); value == "" {
			continue
		}
		switch name {
		case "AGENT_DEVICE_LEASE_TTL_MS", "AGENT_DEVICE_LEASE_MIN_TTL_MS", "AGENT_DEVICE_LEASE_MAX_TTL_MS", "AGENT_DEVICE_HTTP_AUTH_HOOK":
			return 0, fmt.Errorf("%s has no effect on a host, since the relay admits callers and times their leases: unset it here and set it on the relay", name)
		case "AGENT_DEVICE_MAX_SIMULATOR_LEASES":
			if capacity, err = strconv.Atoi(value); err != nil || capacity < 0 {
				return 0, fmt.Errorf("%s must be a whole number of leases, not %q", name, value)
			}
		}
	}
	return capacity, nil
}

// listFlag collects values, repeated or joined by its separator.
type listFlag struct {
	values    *[]string
	separator string
}

func (l listFlag) Get() any { return *l.values }

func (l listFlag) String() string {
	if l.values == nil {
		return ""
	}
	return strings.Join(*l.values, l.separator)
}

func (l listFlag) Set(text string) error {
	before := len(*l.values)
	for value := range strings.SplitSeq(text, l.separator) {
		if value = strings.TrimSpace(value); value != "" {
			*l.values = append(*l.values, value)
		}
	}
	if len(*l.values) == before {
		return errors.New("the value is empty")
	}
	return nil
}
