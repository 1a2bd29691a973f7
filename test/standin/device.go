package standin

import (
	"os"
	"path/filepath"
	"strconv"
	"time"
)

// Keys of a device's state. Each is a file in its directory.
const (
	keyName       = "name"
	keyForeground = "foreground"
	keyTaps       = "taps"
	keyText       = "text"
	keyDelay      = "delay"
	keyHold       = "hold"
	keyHeld       = "held"
	keyNoise      = "noise"
	keyApps       = "apps/"
)

// pollInterval is how often a waiting call looks at its files.
const pollInterval = 25 * time.Millisecond

// Device is one stand-in device.
type Device struct {
	Dir string
}

// ID is the serial or UDID.
func (d Device) ID() string { return filepath.Base(d.Dir) }

// Name is the display name.
func (d Device) Name() string { return d.Get(keyName, d.ID()) }

// Label is what the device's screen shows to tell it from every other:
// "MAC/ID". Serials repeat across Macs, as real ones do.
func (d Device) Label() string { return d.mac().name() + "/" + d.ID() }

// Apps returns the ids of what is installed.
func (d Device) Apps() []string { return namesIn(d.path(keyApps)) }

// Build returns the SHA-256 of an installed app's APK or executable, or "".
func (d Device) Build(app string) string { return d.Get(keyApps+app, "") }

// Install puts an app on the device.
func (d Device) Install(app, sum string) { d.Set(keyApps+app, sum) }

// Foreground is the app in front, or "".
func (d Device) Foreground() string { return d.Get(keyForeground, "") }

// Taps counts the taps that the screen has had.
func (d Device) Taps() int { return len(linesOf(d.path(keyTaps))) }

// Text is what has been typed into the screen's field.
func (d Device) Text() string { return d.Get(keyText, "") }

// SetDelay makes each install, screenshot and tap take this long.
func (d Device) SetDelay(delay time.Duration) { d.Set(keyDelay, delay.String()) }

// Hold makes installs, screenshots and taps wait until [Device.Resume].
func (d Device) Hold() {
	d.Delete(keyHeld)
	d.Set(keyHold, "")
}

// Held reports whether a call has begun to wait since [Device.Hold].
func (d Device) Held() bool { return d.Has(keyHeld) }

// Resume ends a [Device.Hold].
func (d Device) Resume() { d.Delete(keyHold) }

// SetScreenshotSize makes screenshots about this many incompressible bytes.
func (d Device) SetScreenshotSize(bytes int) { d.Set(keyNoise, strconv.Itoa(bytes)) }

// Unplug takes the device away. It keeps its state for [Device.Plug].
func (d Device) Unplug() { must(os.Rename(d.Dir, d.shelf())) }

// Plug brings an unplugged device back.
func (d Device) Plug() { must(os.Rename(d.shelf(), d.Dir)) }

// Get reads one piece of state.
func (d Device) Get(key, fallback string) string {
	value, err := os.ReadFile(d.path(key))
	if err != nil {
		return fallback
	}
	return string(value)
}

// Set writes one piece of state, so that no reader sees half of it.
func (d Device) Set(key, value string) {
	draft, err := os.CreateTemp(d.Dir, ".draft")
	must(err)
	_, err = draft.WriteString(value)
	must(err)
	must(draft.Close())
	must(os.MkdirAll(filepath.Dir(d.path(key)), 0o755))
	must(os.Rename(draft.Name(), d.path(key)))
}

// Has reports whether a piece of state is set.
func (d Device) Has(key string) bool { return exists(d.path(key)) }

// Delete unsets a piece of state, or all under a prefix such as "apps/".
func (d Device) Delete(key string) { must(os.RemoveAll(d.path(key))) }

func (d Device) path(key string) string { return filepath.Join(d.Dir, key) }
func (d Device) mac() Mac               { return Mac{Dir: filepath.Dir(filepath.Dir(d.Dir))} }
func (d Device) shelf() string          { return filepath.Join(d.mac().Dir, "unplugged-"+d.ID()) }
func (d Device) hasApp(app string) bool { return app != "" && d.Has(keyApps+app) }

func (d Device) uninstall(app string) {
	d.Delete(keyApps + app)
	d.stop(app)
}

func (d Device) stop(app string) {
	if d.Foreground() == app {
		d.Delete(keyForeground)
	}
}

func (d Device) tap() {
	d.stall()
	appendLine(d.path(keyTaps), "tap")
}

// stall waits out the device's delay and hold.
func (d Device) stall() {
	delay, _ := time.ParseDuration(d.Get(keyDelay, "0s"))
	if d.Has(keyHold) {
		d.Set(keyHeld, "")
	}
	for end := time.Now().Add(delay); d.Has(keyHold) || time.Now().Before(end) && exists(d.Dir); {
		time.Sleep(pollInterval)
	}
}
