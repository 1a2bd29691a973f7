// Command bench measures the built binary beside a direct connection and other
// tunnels, on one Linux machine. docs/performance.md explains the method.
//
//	load ──▶ server ◀──(encrypted tunnel, optional slow link)── agent ──▶ stub daemon
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/device-relay/device-relay/test/harness"
)

// section is a group of rows that share their processes. To add a row, call
// bench.record in one; to add a section, list it here.
type section struct {
	name, title string
	run         func(*bench, harness.T)
}

func sections() []section {
	return []section{
		{"calls", "Calls on loopback", measureCalls},
		{"transfers", "Transfers", measureTransfers},
		{"wan", "Calls at 50 ms and 50 Mbit/s", measureWAN},
		{"recovery", "Recovery at 50 ms", measureRecovery},
		{"idle", "Idle hosts", measureIdle},
		{"jobs", "The real CLI and daemon at 50 ms and 50 Mbit/s", measureJobs},
		{"features", "Replies, progress and files on loopback", measureFeatures},
		{"metro", "Metro from the device's side, on loopback", measureMetro},
		{"queue", "Allocation in a full pool", measureQueue},
		{"admin", "Listings and history", measureAdmin},
		{"replicas", "Two replicas on PostgreSQL", measureReplicas},
		{"scaling", "The cost of a host and of a lease on PostgreSQL", measureScaling},
	}
}

// bench is one run.
type bench struct {
	// interrupted ends the run at the next chance to clean up.
	interrupted              context.Context
	frps, frpc, chisel, sshd string
	only                     string
	rounds                   int
	quick                    bool
	table                    *table
	ports                    atomic.Int64
}

func main() {
	if err := runHelper(os.Args[1:]); !errors.Is(err, errNoHelper) {
		exit(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	exit(run(ctx, os.Args[1:], os.Stdout))
}

func exit(err error) {
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

var errNoHelper = errors.New("not a helper's arguments")

// runHelper plays the other programs that the bench needs.
func runHelper(args []string) error {
	switch {
	case len(args) == 2 && args[0] == "stub":
		return serveStub(args[1])
	case len(args) > 2 && args[0] == "inetd":
		return serveInetd(args[1], args[2:])
	}
	return errNoHelper
}

func run(ctx context.Context, args []string, out io.Writer) error {
	b := &bench{interrupted: ctx}
	chosen, err := b.parse(args)
	if err != nil {
		return err
	}
	if runtime.GOOS != "linux" {
		return errors.New("it reads CPU time and memory from /proc, so it runs on Linux only")
	}
	if err := harness.Run(os.Stderr, func(t harness.T) { b.describeRun(t, out) }); err != nil {
		return err
	}
	var failures error
	for _, s := range chosen {
		began := time.Now()
		b.table = new(table)
		if err := harness.Run(os.Stderr, func(t harness.T) { s.run(b, t) }); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", s.name, err))
		}
		fmt.Fprintf(out, "\n### %s\n\n%s", s.title, b.table)
		fmt.Fprintf(os.Stderr, "(%s took %v)\n", s.name, time.Since(began).Round(time.Second))
		if ctx.Err() != nil {
			return errors.New("interrupted")
		}
	}
	return failures
}

func (b *bench) parse(args []string) (chosen []section, err error) {
	all := sections()
	var names []string
	for _, s := range all {
		names = append(names, s.name)
	}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.StringVar(&b.frps, "frps", "", "the `path` of frp's server")
	flags.StringVar(&b.frpc, "frpc", "", "the `path` of frp's client")
	flags.StringVar(&b.chisel, "chisel", "", "the `path` of chisel")
	flags.StringVar(&b.sshd, "sshd", "", "the absolute `path` of sshd; ssh is taken from PATH")
	flags.StringVar(&b.only, "only", "", "the `names` of the contenders to run, with commas (default all that were given)")
	flags.IntVar(&b.rounds, "rounds", 3, "the `number` of interleaved rounds; the median is shown")
	flags.BoolVar(&b.quick, "quick", false, "use a tenth of each size, to see that it works; the figures mean little")
	wanted := flags.String("sections", strings.Join(names, ","), "the `sections` to run")
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if flags.NArg() > 0 || b.rounds < 1 || (b.frps == "") != (b.frpc == "") {
		return nil, errors.New("give only flags, at least one round, and -frps together with -frpc")
	}
	for name := range strings.SplitSeq(*wanted, ",") {
		at := slices.Index(names, name)
		if at < 0 {
			return nil, fmt.Errorf("there is no section %q; choose from %s", name, strings.Join(names, ", "))
		}
		chosen = append(chosen, all[at])
	}
	return chosen, nil
}

// scaled is a size, count or time, or a tenth of it in a quick run.
func scaled[N ~int | ~int64](b *bench, full N) N {
	if b.quick {
		return max(1, full/10)
	}
	return full
}

// interleave visits the rigs in turn, round after round, so that a change in the
// machine's load meets them all.
func (b *bench) interleave(t harness.T, rigs []*rig, visit func(*rig)) {
	rigs = slices.Clone(rigs)
	for range b.rounds {
		for _, r := range rigs {
			harness.Check(t, b.interrupted.Err())
			visit(r)
		}
		slices.Reverse(rigs)
	}
}

// together runs bodies that mostly wait, all at once. Each fails and cleans up alone.
func together[Item any](t harness.T, items []Item, body func(harness.T, Item)) {
	var group sync.WaitGroup
	for _, item := range items {
		group.Go(func() { apart(t, func(t harness.T) { body(t, item) }) })
	}
	group.Wait()
}

// apart runs body and stops what it started, without ending t if it fails.
func apart(t harness.T, body func(harness.T)) {
	if err := harness.Run(os.Stderr, body); err != nil {
		t.Errorf("%v", err)
	}
}

func timed(f func()) time.Duration {
	began := time.Now()
	f()
	return time.Since(began)
}
