// Package standin stands in for the command-line tools through which
// agent-device and the host agent reach devices. With them on its PATH the
// published daemon runs unmodified. They prove routing and protocol, and nothing
// about real devices or their timing.
//
// Each call is a process of its own, so all state is in files, which tests read
// and change through [Mac] and [Device]:
//
//	name             the Mac's name, which every screen shows
//	android/SERIAL/  a device that adb sees
//	ios/UDID/        a simulator
//	calls.log        every call, one to a line
//	unhandled.log    the calls that had no answer
package standin

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// EnvDir is the environment variable that names the directory of a [Mac].
const EnvDir = "STANDIN_DIR"

const (
	callsLog     = "calls.log"
	unhandledLog = "unhandled.log"
)

// Platform is the kind of a device.
type Platform string

// The platforms that have stand-ins.
const (
	Android Platform = "android"
	IOS     Platform = "ios"
)

// Mac is the stand-in devices of one machine. Its methods and those of [Device]
// panic if the directory cannot be written.
type Mac struct {
	Dir string
}

// NewMac makes a machine without devices in dir.
func NewMac(dir, name string) Mac {
	must(os.MkdirAll(dir, 0o755))
	must(os.WriteFile(filepath.Join(dir, "name"), []byte(name), 0o644))
	return Mac{Dir: dir}
}

// Add plugs in a booted device that has only its system apps.
func (m Mac) Add(platform Platform, id, name string) Device {
	d := Device{Dir: filepath.Join(m.Dir, string(platform), id)}
	must(os.MkdirAll(d.Dir, 0o755))
	d.Set(keyName, name)
	if platform == Android {
		d.Install(androidSettings, "")
	} else {
		d.Install(iosSettings, "")
	}
	return d
}

// Devices returns what is plugged in, in the order of the ids.
func (m Mac) Devices(platform Platform) []Device {
	dir := filepath.Join(m.Dir, string(platform))
	var devices []Device
	for _, id := range namesIn(dir) {
		devices = append(devices, Device{Dir: filepath.Join(dir, id)})
	}
	return devices
}

// Find returns the plugged-in device that has this serial or UDID.
func (m Mac) Find(platform Platform, id string) (Device, bool) {
	devices := m.Devices(platform)
	if i := slices.IndexFunc(devices, func(d Device) bool { return d.ID() == id }); i >= 0 {
		return devices[i], true
	}
	return Device{}, false
}

// Calls returns the tool calls so far that contain every one of parts. A call
// reads like "adb -s emulator-5554 shell input tap 180 270".
func (m Mac) Calls(parts ...string) []string {
	return slices.DeleteFunc(linesOf(filepath.Join(m.Dir, callsLog)), func(line string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) })
	})
}

// Unhandled returns the calls that the stand-ins had no answer for.
func (m Mac) Unhandled() []string { return linesOf(filepath.Join(m.Dir, unhandledLog)) }

// Gone reports whether the machine's directory has been removed. A call that
// runs until it is stopped watches this, so as not to outlive its test.
func (m Mac) Gone() bool { return !exists(filepath.Join(m.Dir, "name")) }

func (m Mac) name() string { return strings.Join(linesOf(filepath.Join(m.Dir, "name")), " ") }

func (m Mac) record(log string, words []string) {
	appendLine(filepath.Join(m.Dir, log), strings.ReplaceAll(strings.Join(words, " "), "\n", `\n`))
}
