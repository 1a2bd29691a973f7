package standin

import (
	"errors"
	"fmt"
	"strings"
)

// shell runs a line of the device's shell: commands joined by ";", "&&" or "||".
func shell(d Device, line string) error {
	var err error
	for _, step := range parseShell(line) {
		if step.after == "&&" && err != nil || step.after == "||" && err == nil {
			continue
		}
		if err = shellCommand(d, step.args); errors.Is(err, errUnhandled) {
			break
		}
	}
	return err
}

// shellCommand asks each part of the system in turn.
func shellCommand(d Device, args words) error {
	for _, part := range []func(Device, words) error{packageCommand, activityCommand, screenCommand, systemCommand} {
		if err := part(d, args); !errors.Is(err, errUnhandled) {
			return err
		}
	}
	return errUnhandled
}

type shellStep struct {
	after string // the operator before it
	args  words
}

// parseShell knows quotes and backslashes, which is all that agent-device uses
// to protect a caller's text.
func parseShell(line string) []shellStep {
	steps := []shellStep{{}}
	var word strings.Builder
	var quote byte
	var begun bool
	endWord := func() {
		if step := &steps[len(steps)-1]; begun {
			step.args = append(step.args, word.String())
		}
		word.Reset()
		begun = false
	}
	for i := 0; i < len(line); i++ {
		switch c, rest := line[i], line[i:]; {
		case c == '\\' && quote != '\'' && len(rest) > 1:
			i++
			word.WriteByte(line[i])
			begun = true
		case quote != 0 && c == quote:
			quote = 0
		case quote != 0:
			word.WriteByte(c)
		case c == '\'' || c == '"':
			quote, begun = c, true
		case c == ' ':
			endWord()
		case c == ';':
			endWord()
			steps = append(steps, shellStep{after: ";"})
		case strings.HasPrefix(rest, "&&") || strings.HasPrefix(rest, "||"):
			endWord()
			steps = append(steps, shellStep{after: rest[:2]})
			i++
		default:
			word.WriteByte(c)
			begun = true
		}
	}
	endWord()
	return steps
}

const (
	keySettings = "settings/"
	stockIME    = "com.android.inputmethod.latin/.LatinIME"
	settingIME  = "default_input_method"
)

// Setting returns what "settings put" last wrote under this name, or "".
func (d Device) Setting(name string) string { return d.Get(keySettings+name, "") }

func systemCommand(d Device, args words) error {
	switch {
	case args.begin("echo"):
		fmt.Println(strings.Join(args.from(1), " "))
	case args.begin("getprop"):
		fmt.Println(property(d, args.at(1)))
	case args.begin("settings get") && args.last() == settingIME:
		fmt.Println(d.Get(keySettings+settingIME, stockIME))
	case args.begin("settings get"):
		fmt.Println(d.Get(keySettings+args.last(), "null"))
	case args.begin("settings put"):
		d.Set(keySettings+args.at(3), args.at(4))
	case args.begin("settings delete"):
		d.Delete(keySettings + args.last())
	case args.begin("ime list"):
		// "open" polls this for five seconds unless its helper keyboard shows up.
		fmt.Println(stockIME)
		if d.hasApp(helperPrefix + "imehelper") {
			fmt.Println(helperPrefix + "imehelper/.TestInputMethodService")
		}
	case args.begin("ime set"):
		d.Set(keySettings+settingIME, args.last())
	case args.begin("cmd clipboard"):
		fmt.Println("No shell command implementation.")
	case args.begin("ime", "dumpsys", "rm", "logcat", "run-as"):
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
