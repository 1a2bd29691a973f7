package standin

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const (
	iosSettings  = "com.apple.Preferences"
	runtimeID    = "com.apple.CoreSimulator.SimRuntime.iOS-18-0"
	deviceTypeID = "com.apple.CoreSimulator.SimDeviceType.iPhone-16"
	keyState     = "state"
)

func simctl(m Mac, args words) error {
	if args.begin("list") {
		return listSimulators(m)
	}
	args = args.positional()
	d, ok := m.Find(IOS, args.at(1))
	if !ok {
		return fmt.Errorf("Invalid device: %s", args.at(1))
	}
	switch args.at(0) {
	case "boot", "bootstatus":
		d.Set(keyState, "Booted")
	case "shutdown":
		d.Set(keyState, "Shutdown")
	case "getenv": // SIMULATOR_MAINSCREEN_SCALE
		fmt.Println("1")
	case "io":
		if args.at(2) != "screenshot" {
			return errUnhandled
		}
		d.stall()
		return os.WriteFile(args.last(), d.Screenshot(), 0o644)
	case "openurl", "status_bar", "spawn":
	default:
		return simulatorApps(d, args.at(0), args.at(2))
	}
	return nil
}

func listSimulators(m Mac) error {
	type simulator struct {
		UDID        string `json:"udid"`
		Name        string `json:"name"`
		State       string `json:"state"`
		IsAvailable bool   `json:"isAvailable"`
		DeviceType  string `json:"deviceTypeIdentifier"`
	}
	simulators := []simulator{}
	for _, d := range m.Devices(IOS) {
		simulators = append(simulators, simulator{d.ID(), d.Name(), d.Get(keyState, "Booted"), true, deviceTypeID})
	}
	return printJSON(struct {
		Devices map[string][]simulator `json:"devices"`
	}{map[string][]simulator{runtimeID: simulators}})
}

// simulatorApps answers the verbs that take an app: its bundle's path for
// install, else its id.
func simulatorApps(d Device, verb, app string) error {
	switch verb {
	case "listapps":
		return listBundles(d)
	case "install":
		return installBundle(d, app)
	case "uninstall":
		d.uninstall(app)
	case "terminate":
		d.stop(app)
	case "launch":
		if !d.hasApp(app) {
			return fmt.Errorf("application %q is not installed", app)
		}
		d.Set(keyForeground, app)
		fmt.Println(app + ": " + appPID)
	case "get_app_container":
		if !d.hasApp(app) {
			return os.ErrNotExist
		}
		fmt.Println(d.Dir)
	default:
		return errUnhandled
	}
	return nil
}

func listBundles(d Device) error {
	type bundle struct{ CFBundleIdentifier, CFBundleDisplayName, ApplicationType string }
	bundles := map[string]bundle{}
	for _, app := range d.Apps() {
		kind := "User"
		if strings.HasPrefix(app, "com.apple.") {
			kind = "System"
		}
		bundles[app] = bundle{app, words(strings.Split(app, ".")).last(), kind}
	}
	return printJSON(bundles)
}

func installBundle(d Device, path string) error {
	d.stall()
	info, err := readPlist(filepath.Join(path, "Info.plist"))
	if err != nil {
		return err
	}
	sum, err := FileSum(filepath.Join(path, info["CFBundleExecutable"]))
	if err == nil {
		d.Install(info["CFBundleIdentifier"], sum)
	}
	return err
}
