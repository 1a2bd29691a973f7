package cli

import (
	"flag"
	"fmt"
	"io"
	"slices"

	"github.com/peterbourgon/ff/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// configParser reads a config file. One file can serve several commands, so a
// key of another command is passed over; a key of none is a mistake.
func configParser(root *command, flags *flag.FlagSet) ff.ConfigFileParser {
	return func(file io.Reader, set func(name, value string) error) error {
		return ff.PlainParser(asText(file), func(name, value string) error {
			switch {
			case flags.Lookup(name) != nil:
				return set(name, value)
			case root.hasFlag(name):
				return nil
			}
			return fmt.Errorf("the config file has the unknown key %q; each line is a flag's name, a space and its value", name)
		})
	}
}

func (c *command) hasFlag(name string) bool {
	if c.setup == nil {
		return slices.ContainsFunc(c.subcommands, func(sub *command) bool { return sub.hasFlag(name) })
	}
	flags, _ := c.flagSet()
	return flags.Lookup(name) != nil
}

// asText drops the byte order mark that some editors write.
func asText(file io.Reader) io.Reader {
	return transform.NewReader(file, unicode.BOMOverride(unicode.UTF8.NewDecoder()))
}
