package cli

import (
	"flag"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
)

func (c *command) printHelp(out io.Writer, path string) {
	fmt.Fprintln(out, c.summary)
	if c.details != "" {
		fmt.Fprintf(out, "\n%s\n", c.details)
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	if c.setup == nil {
		fmt.Fprintf(table, "\nUsage: %s COMMAND\n\nCommands:\n", path)
		for _, sub := range c.subcommands {
			fmt.Fprintf(table, "  %s\t%s\n", sub.name, sub.summary)
		}
	} else {
		fmt.Fprintf(table, "\nUsage: %s [flags]\n\nFlags:\n", strings.Join(append([]string{path}, c.operands...), " "))
		flags, _ := c.flagSet()
		flags.VisitAll(func(f *flag.Flag) {
			value, usage := flag.UnquoteUsage(f)
			if f.DefValue != "" && f.DefValue != "false" && f.DefValue != "0" && f.DefValue != "0s" {
				usage += " (default " + f.DefValue + ")"
			}
			fmt.Fprintf(table, "  --%s %s\t%s\n", f.Name, strings.ToUpper(value), usage)
		})
		fmt.Fprintln(table, "\nEach flag is also a variable: --some-flag is DEVICE_RELAY_SOME_FLAG.")
	}
	_ = table.Flush()
	if len(c.examples) > 0 {
		fmt.Fprintf(out, "\nExamples:\n  %s\n", strings.Join(c.examples, "\n  "))
	}
}
