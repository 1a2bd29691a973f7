package standin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
)

func appleTools() map[string]tool {
	return map[string]tool{
		"xcrun":  refusable(xcrun),
		"plutil": plutil,
		"open":   func(Mac, words) error { return nil }, // open -a Simulator
	}
}

func xcrun(m Mac, args words) error {
	switch {
	case args.begin("simctl"):
		return simctl(m, args.from(1))
	case args.begin("devicectl"):
		return devicectl(m, args.from(1))
	case args.begin("swiftc"): // the daemon then skips its check of a recording
		return errors.New(`xcrun: error: unable to find utility "swiftc"`)
	case args.begin("xctrace list"):
		fmt.Println("== Devices ==")
		return nil
	}
	return errUnhandled
}

func plutil(_ Mac, args words) error {
	if !args.begin("-extract", "-convert") {
		return errUnhandled
	}
	if args.last() == "-" {
		return convertAppList(os.Stdin)
	}
	values, err := readPlist(args.last())
	if err != nil {
		return err
	}
	if args.begin("-convert") {
		return printJSON(values)
	}
	value, ok := values[args.at(1)]
	if !ok {
		return errors.New("no value at that key path")
	}
	fmt.Println(value)
	return nil
}

// convertAppList prints as JSON what [listBundles] prints.
func convertAppList(input io.Reader) error {
	text, err := io.ReadAll(input)
	if err != nil {
		return err
	}
	apps := map[string]map[string]string{}
	for _, app := range regexp.MustCompile(`"([^"]+)" = +\{([^}]*)\}`).FindAllStringSubmatch(string(text), -1) {
		apps[app[1]] = map[string]string{}
		for _, field := range regexp.MustCompile(`(\w+) = "?([^";]*)"?;`).FindAllStringSubmatch(app[2], -1) {
			apps[app[1]][field[1]] = field[2]
		}
	}
	return printJSON(apps)
}

// readPlist reads the strings of a flat XML property list.
func readPlist(path string) (map[string]string, error) {
	text, err := os.ReadFile(path)
	values := map[string]string{}
	for _, match := range regexp.MustCompile(`<key>(\w+)</key>\s*<string>([^<]*)</string>`).FindAllSubmatch(text, -1) {
		values[string(match[1])] = string(match[2])
	}
	return values, err
}

func printJSON(value any) error { return json.NewEncoder(os.Stdout).Encode(value) }
