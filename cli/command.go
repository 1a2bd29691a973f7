package cli

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/peterbourgon/ff/v3"
)

// command is a group of subcommands, or a leaf with a setup.
type command struct {
	name string
	// operands names the positional arguments, all required, such as "NAME".
	operands []string
	summary  string
	// details is a paragraph for --help.
	details     string
	examples    []string
	subcommands []*command
	// setup declares the flags and returns what to run once they are parsed.
	setup func(flags *flag.FlagSet) runFunc
}

type runFunc func(ctx context.Context, operands []string) error

// usageError is a command line that cannot be carried out as typed.
type usageError struct {
	message string
	// command is filled in on the way out.
	command string
}

func (e *usageError) Error() string { return e.message }

func usageErrorf(format string, args ...any) error {
	return &usageError{message: fmt.Sprintf(format, args...)}
}

// execute finds the command that args name below the root c, and runs it.
func (c *command) execute(ctx context.Context, args []string, stdout io.Writer) error {
	if len(args) > 0 && args[0] == "help" {
		args = append(slices.Clone(args[1:]), "--help")
	}
	found, path := c, c.name
	for len(args) > 0 {
		i := slices.IndexFunc(found.subcommands, func(sub *command) bool { return sub.name == args[0] })
		if i < 0 {
			break
		}
		found, path, args = found.subcommands[i], path+" "+args[0], args[1:]
	}
	err := found.run(ctx, c, args)
	if errors.Is(err, flag.ErrHelp) {
		found.printHelp(stdout, path)
	}
	if usage, ok := errors.AsType[*usageError](err); ok {
		usage.command = path
	}
	return err
}

func (c *command) run(ctx context.Context, root *command, args []string) error {
	if c.setup == nil {
		if len(args) == 0 || args[0] == "-h" || args[0] == "--help" {
			return flag.ErrHelp
		}
		return usageErrorf("unknown command %q", args[0])
	}
	flags, run := c.flagSet()
	options, operands := splitArguments(flags, args)
	err := ff.Parse(flags, options,
		ff.WithEnvVarPrefix("DEVICE_RELAY"),
		ff.WithConfigFileFlag("config"),
		ff.WithConfigFileParser(configParser(root, flags)))
	switch {
	case errors.Is(err, flag.ErrHelp):
		return flag.ErrHelp
	case err != nil:
		return usageErrorf("%v", err)
	case len(operands) < len(c.operands):
		return usageErrorf("%s is missing", c.operands[len(operands)])
	case len(operands) > len(c.operands):
		// The word itself is left out, since it may be a token that lost its flag.
		return usageErrorf("expected %d arguments besides the flags, and got %d", len(c.operands), len(operands))
	}
	return run(ctx, operands)
}

func (c *command) flagSet() (*flag.FlagSet, runFunc) {
	flags := flag.NewFlagSet(c.name, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.String("config", "", "a `file` with one flag and its value on each line")
	return flags, c.setup(flags)
}

// splitArguments lets flags follow positional arguments, which package flag does not.
func splitArguments(flags *flag.FlagSet, args []string) (options, operands []string) {
	for i := 0; i < len(args); i++ {
		arg := args[i]
		if arg == "--" {
			return options, append(operands, args[i+1:]...)
		}
		if len(arg) < 2 || arg[0] != '-' {
			operands = append(operands, arg)
			continue
		}
		options = append(options, arg)
		if known := flags.Lookup(strings.TrimLeft(arg, "-")); known != nil && !isSwitch(known) && i+1 < len(args) {
			i++
			options = append(options, args[i])
		}
	}
	return options, operands
}

func isSwitch(f *flag.Flag) bool {
	value, ok := f.Value.(interface{ IsBoolFlag() bool })
	return ok && value.IsBoolFlag()
}
