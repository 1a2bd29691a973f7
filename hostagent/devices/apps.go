package devices

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/protocol"
)

// appScope says whether a list of apps includes those of the system.
type appScope bool

const (
	everyApp appScope = true
	userApps appScope = false
)

// packageName is all that Android allows in one. adb hands it to the device's shell.
var packageName = regexp.MustCompile(`^\w[\w.]*$`)

// errUnreadableApps stops a cleaning that would take every app for an added one.
var errUnreadableApps = errors.New("the device's list of apps could not be read")

// apps returns the ids of the apps on a running device.
func (t tools) apps(ctx context.Context, device protocol.Device, scope appScope) ([]string, error) {
	switch {
	case device.Platform == protocol.PlatformAndroid:
		args := []string{"shell", "pm", "list", "packages"}
		if scope == userApps {
			args = append(args, "-3")
		}
		output, err := t.adb(ctx, device.ID, args...)
		if err != nil {
			return nil, err
		}
		return parsePackages(output)
	case device.Kind == protocol.KindSimulator:
		output, err := t.simctl(ctx, "listapps", device.ID)
		if err == nil && !gjson.Valid(output) { // an old-style property list
			output, err = t.run(ctx, invocation{tool: "plutil", args: []string{"-convert", "json", "-o", "-", "-"}, stdin: output})
		}
		if err != nil {
			return nil, err
		}
		return parseSimulatorApps(output, scope)
	}
	output, err := t.devicectl(ctx, "device", "info", "apps", "--device", device.ID, "--include-all-apps")
	if err != nil {
		return nil, err
	}
	if !gjson.Get(output, "result.apps").IsArray() {
		return nil, errUnreadableApps
	}
	var ids []string
	for _, id := range gjson.Get(output, "result.apps.#.bundleIdentifier").Array() {
		ids = append(ids, id.String())
	}
	return ids, nil
}

// parsePackages reads "pm list packages". Before Android 7 a failure exits with 0
// and complains on standard output, so any other line is an error.
func parsePackages(output string) ([]string, error) {
	var ids []string
	for line := range strings.Lines(output) {
		line = strings.TrimSpace(line)
		id, ok := strings.CutPrefix(line, "package:")
		switch {
		case ok && packageName.MatchString(id):
			ids = append(ids, id)
		case line != "" && !strings.HasPrefix(line, "WARNING: linker:"):
			return nil, fmt.Errorf("%w: %.200q", errUnreadableApps, line)
		}
	}
	return ids, nil
}

func parseSimulatorApps(output string, scope appScope) ([]string, error) {
	apps := gjson.Parse(output)
	if !gjson.Valid(output) || !apps.IsObject() {
		return nil, errUnreadableApps
	}
	var ids []string
	for id, app := range apps.ForEach {
		if scope == everyApp || app.Get("ApplicationType").String() != "System" {
			ids = append(ids, id.String())
		}
	}
	return ids, nil
}

// removeAddedApps uninstalls the apps that are not among before, and checks that they went.
func (t tools) removeAddedApps(ctx context.Context, device protocol.Device, before []string) error {
	added := func() ([]string, error) {
		now, err := t.apps(ctx, device, userApps)
		return slices.DeleteFunc(now, func(id string) bool { return slices.Contains(before, id) }), err
	}
	ids, err := added()
	if err != nil || len(ids) == 0 {
		return err
	}
	var refusal error
	for _, id := range ids {
		if err := t.uninstall(ctx, device, id); err != nil {
			refusal = err
		}
	}
	switch ids, err = added(); {
	case err != nil || len(ids) == 0:
		return err
	case refusal != nil:
		return refusal
	}
	return fmt.Errorf("these apps are still installed: %s", t.complaint(strings.Join(ids, ", ")))
}

func (t tools) uninstall(ctx context.Context, device protocol.Device, app string) (err error) {
	switch {
	case device.Platform == protocol.PlatformAndroid:
		_, err = t.adb(ctx, device.ID, "uninstall", app)
	case device.Kind == protocol.KindSimulator:
		_, err = t.simctl(ctx, "uninstall", device.ID, app)
	default:
		_, err = t.devicectl(ctx, "device", "uninstall", "app", "--device", device.ID, app)
	}
	return err
}
