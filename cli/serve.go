package cli

import (
	"context"
	"flag"
	"fmt"
	"math"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay"
	"github.com/device-relay/device-relay/relay/memory"
)

func (a *app) serveCommand() *command {
	return &command{
		name: "serve", summary: "Run the relay.",
		details: "Leases follow agent-device's own variables: AGENT_DEVICE_LEASE_TTL_MS, AGENT_DEVICE_LEASE_MIN_TTL_MS,\n" +
			"AGENT_DEVICE_LEASE_MAX_TTL_MS and AGENT_DEVICE_MAX_SIMULATOR_LEASES.",
		examples: []string{
			"device-relay serve",
			"device-relay serve --listen :443 --acme-domain relay.example.com",
			"device-relay serve --database-url-file /run/secrets/database-url",
		},
		setup: func(flags *flag.FlagSet) runFunc {
			configure := a.serveFlags(flags)
			return func(ctx context.Context, _ []string) error {
				config, err := configure()
				if err != nil {
					return err
				}
				return a.serve(ctx, config)
			}
		},
	}
}

func (a *app) serveFlags(flags *flag.FlagSet) func() (relay.Config, error) {
	config := relay.Config{Version: version(), Limits: leasing.DefaultLimits()}
	limits := &config.Limits
	flags.StringVar(&config.Listen, "listen", relay.DefaultListen, "the `address` to listen on")
	flags.StringVar(&config.AdvertiseURL, "advertise-url", "", "the `URL` at which other replicas reach this one (default the listening address)")
	flags.DurationVar(&limits.HostGrace, "host-grace", limits.HostGrace, "how long a host may be away before its leases end")
	flags.DurationVar(&limits.StartTimeout, "start-timeout", limits.StartTimeout, "how long a host may take to start a device")
	flags.IntVar(&limits.MaxWaiters, "max-waiters", limits.MaxWaiters, "the greatest `number` of requests in the queue")
	flags.IntVar(&limits.MaxTenantWaiters, "max-tenant-waiters", limits.MaxTenantWaiters, "the greatest `number` of one tenant's requests in the queue")
	flags.DurationVar(&config.ShutdownGrace, "shutdown-grace", relay.DefaultShutdownGrace, "how long commands in flight may take after SIGTERM")
	flags.DurationVar(&config.UploadRetention, "upload-retention", relay.DefaultUploadRetention, "how long an unused build is kept")
	flags.DurationVar(&config.HistoryRetention, "history-retention", relay.DefaultHistoryRetention, "how long events are kept")
	uploadSpace := flags.String("upload-space", humanize.IBytes(relay.DefaultUploadSpace), "the `size` of the cache of builds")
	where, identity, logger := newStoreFlags(flags), identityFlags(flags), a.loggerFlags(flags)

	return func() (_ relay.Config, err error) {
		config.Logger, config.Store.DataDir = logger(), *where.dataDir
		if config.Store.DatabaseURL, err = where.databaseURL(); err != nil {
			return config, err
		}
		space, err := humanize.ParseBytes(*uploadSpace)
		if err != nil || space == 0 || space > math.MaxInt64 {
			return config, usageErrorf("--upload-space %q is not a size such as 50GiB", *uploadSpace)
		}
		config.UploadSpace = int64(space)
		if config.UploadRetention <= 0 || config.HistoryRetention <= 0 {
			return config, usageErrorf("--upload-retention and --history-retention must be positive")
		}
		if config.AdvertiseURL, err = parsePublicURL(config.AdvertiseURL); err != nil {
			return config, usageErrorf("--advertise-url must look like http://10.0.0.5:4310")
		}
		if err := readLeaseKnobs(limits); err != nil {
			return config, err
		}
		if config.Memory = memory.Adopt(config.Logger); config.Memory > 0 {
			// A queue that outgrew the gateway's lease calls would leave none for releases.
			usual := leasing.DefaultLimits()
			limits.MaxWaiters = min(limits.MaxWaiters, config.Memory.Fit(usual.MaxWaiters, 1))
			limits.MaxTenantWaiters = min(limits.MaxTenantWaiters, config.Memory.Fit(usual.MaxTenantWaiters, 1))
		}
		config.Auth, config.TLS, err = identity()
		return config, err
	}
}

// readLeaseKnobs applies the variables that a daemon would read.
func readLeaseKnobs(limits *leasing.Limits) error {
	var ttl, least, most int
	for name, into := range map[string]*int{
		"AGENT_DEVICE_LEASE_TTL_MS": &ttl, "AGENT_DEVICE_LEASE_MIN_TTL_MS": &least,
		"AGENT_DEVICE_LEASE_MAX_TTL_MS": &most, "AGENT_DEVICE_MAX_SIMULATOR_LEASES": &limits.MaxVirtual,
	} {
		if text := strings.TrimSpace(os.Getenv(name)); text != "" {
			number, err := strconv.ParseUint(text, 10, 31)
			if err != nil {
				return usageErrorf("%s is %q, which is not a whole number", name, text)
			}
			*into = int(number)
		}
	}
	// What is not set gives way to what is, so that any one variable works alone.
	orDefault := func(ms int, fallback time.Duration) time.Duration {
		if ms == 0 {
			return fallback
		}
		return time.Duration(ms) * time.Millisecond
	}
	limits.MaxTTL = orDefault(most, max(limits.MaxTTL, orDefault(ttl, 0), orDefault(least, 0)))
	limits.MinTTL = orDefault(least, min(limits.MinTTL, limits.MaxTTL, orDefault(ttl, limits.MinTTL)))
	limits.DefaultTTL = orDefault(ttl, min(max(limits.DefaultTTL, limits.MinTTL), limits.MaxTTL))
	if err := limits.Validate(); err != nil {
		return usageErrorf("%v", err)
	}
	return nil
}

func (a *app) serve(ctx context.Context, config relay.Config) error {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	server, err := relay.New(ctx, config)
	if err != nil {
		return err
	}
	where := ""
	if config.Store.DatabaseURL != "" {
		where = ` --database-url "$DATABASE_URL"`
	} else if config.Store.DataDir != defaultDir("relay") {
		where = " --data-dir '" + strings.ReplaceAll(config.Store.DataDir, "'", `'\''`) + "'"
	}
	fmt.Fprintf(a.stdout, `Relay listening on %[1]s

Add a Mac:
  device-relay tokens create --role host%[3]s
  device-relay hostagent run --relay %[2]s --join-token TOKEN    # on the Mac

Let a team in:
  device-relay tokens create --tenant acme%[3]s
  export AGENT_DEVICE_DAEMON_BASE_URL=%[2]s AGENT_DEVICE_DAEMON_AUTH_TOKEN=TOKEN    # in its sandbox
  agent-device open settings --platform ios

Watch the pool at %[2]s/ with a token from:
  device-relay tokens create --role admin%[3]s

`, server.URL(), server.PublicURL(), where)
	return server.Run(ctx)
}
