package standin

import (
	"fmt"
	"strings"
)

const (
	keySettings  = "settings/"
	keyClipboard = "clipboard"
	stockIME     = "com.android.inputmethod.latin/.LatinIME"
	settingIME   = "default_input_method"
)

// Setting returns an Android setting, or "". Besides what "settings put" writes
// there are "wifi" and "airplane" (enabled, disabled) and "night" (yes, no).
func (d Device) Setting(name string) string { return d.Get(keySettings+name, "") }

// Clipboard returns the text on an Android device's clipboard.
func (d Device) Clipboard() string { return d.Get(keyClipboard, "") }

func settingsCommand(d Device, args words) error {
	show := func(name, fallback string) { fmt.Println(d.Get(keySettings+name, fallback)) }
	switch value := args.last(); {
	case args.begin("settings get") && value == settingIME:
		show(settingIME, stockIME)
	case args.begin("settings get"):
		show(value, "null")
	case args.begin("settings put"):
		d.Set(keySettings+args.at(3), value)
	case args.begin("settings delete"):
		d.Delete(keySettings + value)
	case args.begin("ime set"):
		d.Set(keySettings+settingIME, value)
	case args.begin("svc wifi"):
		d.Set(keySettings+"wifi", value+"d")
	case args.begin("cmd connectivity airplane-mode enable", "cmd connectivity airplane-mode disable"):
		d.Set(keySettings+"airplane", value+"d")
	case args.begin("cmd connectivity airplane-mode"):
		show("airplane", "disabled")
	case args.begin("cmd uimode night yes", "cmd uimode night no"):
		d.Set(keySettings+"night", value)
	case args.begin("cmd uimode night"):
		fmt.Print("Night mode: ")
		show("night", "no")
	case args.begin("dumpsys display"):
		fmt.Print("mCurrentOrientation=")
		show("user_rotation", "0")
	default:
		return errUnhandled
	}
	return nil
}

func systemCommand(d Device, args words) error {
	switch {
	case args.begin("echo"):
		fmt.Println(strings.Join(args.from(1), " "))
	case args.begin("getprop"):
		fmt.Println(property(d, args.at(1)))
	case args.begin("ime list"):
		// "open" polls this for five seconds unless its helper keyboard shows up.
		fmt.Println(stockIME)
		if d.hasApp(helperPrefix + "imehelper") {
			fmt.Println(helperPrefix + "imehelper/.TestInputMethodService")
		}
	case args.begin("cmd clipboard set text"):
		d.Set(keyClipboard, args.at(4))
	case args.begin("cmd clipboard get text"):
		fmt.Println(d.Clipboard())
	case args.begin("ime", "dumpsys", "cmd device_state print-states"): // it does not fold
	default:
		return errUnhandled
	}
	return nil
}

func property(d Device, name string) string {
	return map[string]string{
		"sys.boot_completed":       "1",
		"ro.boot.qemu.avd_name":    d.Name(),
		"ro.product.model":         "sdk_gphone64",
		"ro.build.version.release": "14",
		"ro.build.version.sdk":     "34",
		"ro.build.characteristics": "emulator",
	}[name]
}
