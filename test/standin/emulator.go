package standin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"
)

const (
	// keyProcess is locked by the emulator that runs the device.
	keyProcess   = "process"
	keyAVDFolder = "avd-folder"
)

func androidTools() map[string]tool {
	return map[string]tool{"adb": refusable(adbWithEmulators), "emulator": refusable(emulator), "avdmanager": refusable(avdmanager)}
}

// InstallSystemImage puts an image for this processor into the Android SDK under
// home, and returns its package name.
func InstallSystemImage(home string, level int, tag string) string {
	abi := "x86_64"
	if runtime.GOARCH == "arm64" {
		abi = "arm64-v8a"
	}
	parts := []string{"system-images", fmt.Sprint("android-", level), tag, abi}
	dir := filepath.Join(home, "Android/Sdk", filepath.Join(parts...))
	must(os.MkdirAll(dir, 0o755))
	must(os.WriteFile(filepath.Join(dir, "source.properties"),
		fmt.Appendf(nil, "AndroidVersion.ApiLevel=%d\nSystemImage.Abi=%s\nSystemImage.TagId=%s\n", level, abi, tag), 0o644))
	return strings.Join(parts, ";")
}

// AddAVD gives the user of home a stopped AVD. The result holds its apps, also while it runs.
func AddAVD(home, name, image string) Device {
	return writeAVD(filepath.Join(home, ".android/avd"), name, image)
}

func writeAVD(avdHome, name, image string) Device {
	avd := Device{Dir: filepath.Join(avdHome, name+".avd")}
	must(os.MkdirAll(avd.Dir, 0o755))
	parts := words(strings.Split(image, ";"))
	avd.Set("config.ini", fmt.Sprintf("image.sysdir.1=%s/\ntag.id=%s\n", strings.Join(parts, "/"), parts.at(2)))
	avd.Install(androidSettings, "")
	must(os.WriteFile(filepath.Join(avdHome, name+".ini"), fmt.Appendf(nil, "path=%s\ntarget=%s\n", avd.Dir, parts.at(1)), 0o644))
	return avd
}

// avdHome is ANDROID_AVD_HOME only if that exists, as for the real tools.
func avdHome() string {
	if home := os.Getenv("ANDROID_AVD_HOME"); exists(home) {
		return home
	}
	return filepath.Join(os.Getenv("HOME"), ".android/avd")
}

func avdmanager(_ Mac, args words) error {
	if args.begin("list target") {
		return nil
	}
	if !args.begin("create avd") {
		return errUnhandled
	}
	name, image := args.after("--name"), args.after("--package")
	sdk := cmp.Or(os.Getenv("ANDROID_HOME"), filepath.Join(os.Getenv("HOME"), "Android/Sdk"))
	switch {
	case !regexp.MustCompile(`^[\w.-]+$`).MatchString(name):
		return fmt.Errorf("Error: AVD name '%s' contains invalid characters", name)
	case !exists(filepath.Join(sdk, strings.ReplaceAll(image, ";", "/"), "source.properties")):
		return errors.New("Error: Package path is not valid. Valid system image paths are: null")
	case exists(filepath.Join(avdHome(), name+".ini")):
		return fmt.Errorf("Error: Android Virtual Device '%s' already exists", name)
	}
	writeAVD(avdHome(), name, image)
	return nil
}

// emulator runs an AVD until it is signalled, or its device is unplugged.
func emulator(m Mac, args words) error {
	if args.begin("-list-avds") {
		for _, file := range namesIn(avdHome()) {
			if name, ok := strings.CutSuffix(file, ".ini"); ok {
				fmt.Println(name)
			}
		}
		return nil
	}
	if args.begin("-accel-check") {
		fmt.Println("accel:\n0\nKVM (version 12) is installed and usable.\naccel")
		return nil
	}
	name := args.after("-avd")
	if name == "" {
		return errUnhandled
	}
	avd := Device{Dir: filepath.Join(avdHome(), name+".avd")}
	if !exists(avd.Dir) {
		return fmt.Errorf("ERROR   | Unknown AVD name [%s], use -list-avds to see valid list", name)
	}
	signalled, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	d, process, err := plugEmulator(m, avd, name, args.after("-port"))
	if err != nil {
		return err
	}
	defer process.Close()
	for signalled.Err() == nil && exists(d.Dir) && !m.Gone() {
		if d.Has(keyBooting) && !m.bootsHeld(Android) {
			d.Delete(keyBooting)
		}
		select {
		case <-signalled.Done():
			removeDevice(d)
		case <-time.After(slowPoll):
		}
	}
	return nil
}

// plugEmulator makes the device aside and then moves it in, so that adb sees all of it or nothing.
func plugEmulator(m Mac, avd Device, name, port string) (Device, *flock.Flock, error) {
	reapEmulators(m)
	draft, err := os.MkdirTemp(m.Dir, "starting")
	must(err)
	d := Device{Dir: draft}
	d.Set(keyName, name)
	d.Set(keyAVDFolder, avd.Dir)
	if m.bootsHeld(Android) {
		d.Set(keyBooting, "")
	}
	must(os.Symlink(avd.path(keyApps), d.path(keyApps)))
	process := flock.New(d.path(keyProcess))
	must(process.Lock())
	must(os.MkdirAll(filepath.Join(m.Dir, string(Android)), 0o755))
	for candidate := 5554; candidate <= 5682; candidate += 2 {
		d.Dir = filepath.Join(m.Dir, string(Android), fmt.Sprint("emulator-", candidate))
		if (port == "" || port == strconv.Itoa(candidate)) && os.Rename(draft, d.Dir) == nil {
			return d, process, nil
		}
	}
	return d, nil, fmt.Errorf("ERROR   | It seems too many emulator instances are running on this machine, or port %s is in use", port)
}

// removeDevice takes a device away at once, and then deletes its files.
func removeDevice(d Device) {
	if bin, err := os.MkdirTemp(d.mac().Dir, "removed"); err == nil {
		_ = os.Rename(d.Dir, filepath.Join(bin, d.ID())) // another call may have been first
		_ = os.RemoveAll(bin)
	}
}

// reapEmulators removes the devices whose emulator was killed.
func reapEmulators(m Mac) {
	for _, d := range m.Devices(Android) {
		process := flock.New(d.path(keyProcess), flock.SetFlag(os.O_RDONLY))
		if dead, _ := process.TryRLock(); dead {
			removeDevice(d)
			_ = process.Close()
		}
	}
}

// Emulators returns the Android devices, without those whose emulator was killed.
func (m Mac) Emulators() []Device {
	reapEmulators(m)
	return m.Devices(Android)
}

// adbWithEmulators adds to adb what depends on an emulator's process and AVD.
func adbWithEmulators(m Mac, args words) error {
	reapEmulators(m)
	if d, ok := m.Find(Android, args.at(1)); ok && d.Has(keyAVDFolder) {
		switch call := args.from(2); {
		case d.Has(keyBooting) && call.begin("shell getprop sys.boot_completed"):
			fmt.Println()
			return nil
		case d.Has(keyBooting) && call.begin("shell pm"):
			return errors.New("cmd: Can't find service: package")
		case call.begin("shell getprop ro.build.version.sdk"):
			config := Device{Dir: d.Get(keyAVDFolder, "")}.Get("config.ini", "")
			fmt.Println(words(regexp.MustCompile(`android-(\d+)`).FindStringSubmatch(config)).last())
			return nil
		}
	}
	return adb(m, args)
}

// emulatorConsole answers "adb -s SERIAL emu ...", with the console's line ends.
func emulatorConsole(d Device, args words) error {
	switch {
	case args.begin("avd name"):
		fmt.Print(d.Name(), "\r\nOK\r\n")
	case args.begin("avd path") && d.Has(keyAVDFolder):
		fmt.Print(d.Get(keyAVDFolder, ""), "\r\nOK\r\n")
	case args.begin("avd path"):
		fmt.Print("KO:  bad sub-command\r\n")
	case args.begin("kill"):
		removeDevice(d)
		fmt.Print("OK: killing emulator, bye bye\r\nOK\r\n")
	default:
		return errUnhandled
	}
	return nil
}
