package cli

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/peterbourgon/ff/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// configLine captures a name, and a value in double quotes, single quotes or none.
// ff's own parser would keep the quotes or an equals sign as part of the value.
var configLine = regexp.MustCompile(`^(?:--)?([\w-]+)(?:(?:\s*=|:|\s)(?:\s*"([^"]*)"|\s*'([^']*)'|(.*?)))??(?:\s+#.*)?$`)

// configParser reads a config file. One file can serve several commands, so a
// key of another command is passed over; a key of none is a mistake.
func configParser(root *command, flags *flag.FlagSet) ff.ConfigFileParser {
	return func(file io.Reader, set func(name, value string) error) error {
		lines := bufio.NewScanner(asText(file))
		for number := 1; lines.Scan(); number++ {
			line := strings.TrimSpace(lines.Text())
			if line == "" || line[0] == '#' {
				continue
			}
			// An error quotes no more than the name, since the value may be a secret.
			parts := configLine.FindStringSubmatch(line)
			if parts == nil {
				return fmt.Errorf("line %d of the config file must be a flag's name, a space and its value", number)
			}
			name, value := parts[1], parts[2]+parts[3]+strings.TrimSpace(parts[4])
			if home, err := os.UserHomeDir(); err == nil && strings.HasPrefix(value, "~/") {
				value = home + value[1:]
			}
			switch known := flags.Lookup(name); {
			case known == nil && root.hasFlag(name):
				continue
			case known == nil:
				return fmt.Errorf("line %d of the config file has the unknown key %.24q", number, name)
			case value == "" && !isSwitch(known):
				return fmt.Errorf("line %d of the config file gives %q no value; add one, or remove the line", number, name)
			case value == "":
				value = "true"
			}
			if err := set(name, value); err != nil {
				return err
			}
		}
		return lines.Err()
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
