package standin

import (
	"errors"
	"strings"
)

// shell runs a line of the device's shell: commands joined by ";", "&&" or "||".
func shell(d Device, line string) error {
	err := profilerScript(d, line)
	if !errors.Is(err, errUnhandled) {
		return err
	}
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
	for _, part := range []func(Device, words) error{
		packageCommand, activityCommand, screenCommand, fileCommand, captureCommand, settingsCommand, systemCommand,
	} {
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
