// Package cli is the device-relay command line.
package cli

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"

	"github.com/device-relay/device-relay/protocol"
)

// Exit codes, for scripts.
const (
	exitFailure = 1
	exitUsage   = 2
	// exitRefused is a token that is missing, bad or not allowed to do this.
	exitRefused = 3
	// exitUnavailable is a failure that may pass: try again.
	exitUnavailable = 4
)

// app is what every command writes to.
type app struct {
	stdout, stderr io.Writer
}

// Run carries out one command line and returns its exit code.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	a := &app{stdout: stdout, stderr: stderr}
	root := &command{
		name:    "device-relay",
		summary: "A pool of iOS and Android devices for agent-device.",
		examples: []string{
			"device-relay serve",
			"device-relay tokens create --tenant acme",
			"device-relay hostagent run --relay https://relay.example.com --join-token TOKEN",
		},
		subcommands: slices.Concat(
			[]*command{a.serveCommand(), a.hostagentCommand()},
			a.adminCommands(), a.identityCommands(), a.databaseCommands(),
			[]*command{a.probeCommand(), a.versionCommand()},
		),
	}
	err := root.execute(ctx, args, stdout)
	if err == nil || errors.Is(err, flag.ErrHelp) {
		return 0
	}
	return a.report(err)
}

// report prints a failure with its next step, and picks the exit code.
func (a *app) report(err error) int {
	fmt.Fprintln(a.stderr, "device-relay:", printable(err.Error()))
	if usage, ok := errors.AsType[*usageError](err); ok {
		fmt.Fprintf(a.stderr, "See '%s --help'.\n", usage.command)
		return exitUsage
	}
	known, ok := errors.AsType[*protocol.Error](err)
	if !ok {
		return exitFailure
	}
	if known.Hint != "" {
		fmt.Fprintln(a.stderr, printable(known.Hint))
	}
	switch {
	case known.Code == protocol.CodeUnauthorized:
		return exitRefused
	case known.Retriable:
		return exitUnavailable
	}
	return exitFailure
}
