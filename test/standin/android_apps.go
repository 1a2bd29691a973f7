package standin

import (
	"archive/zip"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"
)

const (
	androidSettings = "com.android.settings"
	launcher        = "com.android.launcher3"
	// helperPrefix starts the packages that the daemon installs for its own use.
	helperPrefix = "com.callstack.agentdevice."
	appPID       = "4242"
)

func isSystemPackage(app string) bool { return strings.HasPrefix(app, "com.android.") }

func installAPK(d Device, path string) error {
	app, err := packageOf(path)
	if err != nil {
		return fmt.Errorf("adb: failed to install %s: Failure [INSTALL_PARSE_FAILED_NOT_APK: %w]", path, err)
	}
	if !strings.HasPrefix(app, helperPrefix) {
		d.stall()
	}
	sum, err := FileSum(path)
	if err != nil {
		return err
	}
	d.Install(app, sum)
	fmt.Println("Performing Streamed Install\nSuccess")
	return nil
}

// packageOf reads a fixture APK, whose manifest is plain text. The daemon's own
// helpers are real APKs, and go by their file names.
func packageOf(path string) (string, error) {
	if match := regexp.MustCompile(`android-(\w+)-helper`).FindStringSubmatch(filepath.Base(path)); match != nil {
		return helperPrefix + match[1] + "helper", nil
	}
	apk, err := zip.OpenReader(path)
	if err != nil {
		return "", err
	}
	defer apk.Close()
	manifest, err := fs.ReadFile(apk, "AndroidManifest.xml")
	if err != nil {
		return "", err
	}
	match := regexp.MustCompile(`package="([\w.]+)"`).FindSubmatch(manifest)
	if match == nil {
		return "", errors.New("the manifest names no package")
	}
	return string(match[1]), nil
}

func uninstallPackage(d Device, app string) error {
	if isSystemPackage(app) || !d.hasApp(app) {
		return fmt.Errorf("Failure [DELETE_FAILED_INTERNAL_ERROR]: unknown package: %s", app)
	}
	d.uninstall(app)
	removeAppFiles(d, app)
	fmt.Println("Success")
	return nil
}

func packageCommand(d Device, args words) error {
	if args.begin("cmd package") {
		args = append(words{"pm"}, args.from(2)...)
	}
	switch app := args.last(); {
	case args.begin("pm has-feature"):
		fmt.Println("false")
	case args.begin("pm list features"):
		fmt.Println("feature:android.hardware.touchscreen")
	case args.begin("pm list packages"):
		listPackages(d, args)
	case args.begin("pm uninstall"):
		return uninstallPackage(d, app)
	case args.begin("pm clear"):
		d.stop(app)
		removeAppFiles(d, app)
		fmt.Println("Success")
	case args.begin("pm grant", "pm revoke", "pm set-permission-flags", "pm clear-permission-flags", "appops"):
	case args.begin("pm path") && d.hasApp(app):
		fmt.Printf("package:/data/app/%s/base.apk\n", app)
	case args.begin("pm path"):
		return errSilent
	case args.begin("pm query-activities"):
		for _, installed := range d.Apps() {
			if !strings.HasPrefix(installed, helperPrefix) {
				fmt.Println(installed + "/.MainActivity")
			}
		}
	case args.begin("pm resolve-activity") && d.hasApp(app):
		fmt.Println(app + "/.MainActivity")
	case args.begin("pm resolve-activity"):
		fmt.Println("No activity found")
	default:
		return errUnhandled
	}
	return nil
}

func listPackages(d Device, args words) {
	for _, app := range d.Apps() {
		switch {
		case args.has("--show-versioncode"):
			// A version above the bundled helper's spares the daemon from pulling it.
			if app == args.last() {
				fmt.Printf("package:%s versionCode:99999999\n", app)
			}
		case isSystemPackage(app) && args.has("-3"), !isSystemPackage(app) && args.has("-s"):
		default:
			fmt.Println("package:" + app)
		}
	}
}

func activityCommand(d Device, args words) error {
	switch {
	case args.begin("am start", "am start-activity", "monkey"):
		component, _, _ := strings.Cut(args.after("-n"), "/")
		app := cmp.Or(component, args.after("-p"), androidSettings)
		if !d.hasApp(app) {
			return fmt.Errorf("Error: Activity not started, unable to resolve Intent { pkg=%s }", app)
		}
		d.Set(keyForeground, app)
		fmt.Printf("Status: ok\nActivity: %s/.MainActivity\nComplete\n", app)
	case args.begin("am get-current-user"):
		fmt.Println("0")
	case args.begin("am force-stop"):
		d.stop(args.last())
	case args.begin("pidof") && args.at(1) == d.Foreground():
		fmt.Println(appPID)
	case args.begin("pidof"):
		return errSilent
	case args.begin("dumpsys window", "dumpsys activity"):
		front := cmp.Or(d.Foreground(), launcher)
		fmt.Printf("  mCurrentFocus=Window{1a2b3c u0 %[1]s/%[1]s.MainActivity}\n", front)
		fmt.Printf("  mFocusedApp=ActivityRecord{4d5e6f u0 %s/.MainActivity t1}\n", front)
	default:
		return errUnhandled
	}
	return nil
}
