package standin

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const iosSettings = "com.apple.Preferences"

func simctl(m Mac, args words) error {
	boot := args.has("-b")
	switch args = args.positional(); args.at(0) {
	case "list":
		return listSimulators(m, args.at(1))
	case "create":
		return createSimulator(m, args.at(1), args.at(2), args.at(3))
	}
	d, ok := m.Find(IOS, args.at(1))
	if !ok {
		return fmt.Errorf("Invalid device: %s", args.at(1))
	}
	switch args.at(0) {
	case "boot":
		if d.Booted() {
			return stateError("boot", d)
		}
		bootSimulator(d)
	case "bootstatus":
		if boot {
			bootSimulator(d)
		}
		return awaitSimulator(m, d)
	case "shutdown":
		if !d.Booted() {
			return stateError("shutdown", d)
		}
		d.ShutDown()
	case "delete":
		removeDevice(d)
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

// simulatorApps answers the verbs that take an app: its bundle's path for
// install, else its id.
func simulatorApps(d Device, verb, app string) error {
	if !d.Booted() {
		return stateError("lookup", d)
	}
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

// listBundles prints an old-style property list, as simctl does.
func listBundles(d Device) error {
	fmt.Println("{")
	for _, app := range d.Apps() {
		kind := "User"
		if strings.HasPrefix(app, "com.apple.") {
			kind = "System"
		}
		fmt.Printf("    %[1]q =     {\n        ApplicationType = %[2]s;\n        CFBundleDisplayName = %[3]q;\n        CFBundleIdentifier = %[1]q;\n    };\n",
			app, kind, words(strings.Split(app, ".")).last())
	}
	fmt.Println("}")
	return nil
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
