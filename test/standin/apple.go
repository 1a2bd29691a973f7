package standin

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
)

func appleTools() map[string]tool {
	return map[string]tool{
		"xcrun":  xcrun,
		"plutil": plutil,
		"open":   func(Mac, words) error { return nil }, // open -a Simulator
	}
}

// xcrun knows simulators, and no physical devices.
func xcrun(m Mac, args words) error {
	switch {
	case args.begin("simctl"):
		return simctl(m, args.from(1))
	case args.begin("devicectl list"):
		return os.WriteFile(args.after("--json-output"), []byte(`{"result":{"devices":[]}}`), 0o644)
	case args.begin("devicectl"):
		return errors.New("ERROR: The specified device was not found")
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
