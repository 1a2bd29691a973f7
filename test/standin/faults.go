package standin

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// switches holds the state of the Mac itself, in the way that a device's is held.
func (m Mac) switches() Device {
	d := Device{Dir: filepath.Join(m.Dir, "switches")}
	must(os.MkdirAll(d.Dir, 0o755))
	return d
}

const (
	keyRefusals = "refusals/"
	keyBootHold = "boot-hold-"
)

// Refuse makes every call fail with message whose arguments include phrase, such
// as "simctl delete" or "uninstall", until [Mac.Allow].
func (m Mac) Refuse(phrase, message string) { m.switches().Set(keyRefusals+phrase, message) }

// Allow ends a [Mac.Refuse].
func (m Mac) Allow(phrase string) { m.switches().Delete(keyRefusals + phrase) }

// HoldBoots keeps the simulators or the emulators that boot from finishing, until [Mac.ResumeBoots].
func (m Mac) HoldBoots(platform Platform) { m.switches().Set(keyBootHold+string(platform), "") }

// ResumeBoots ends a [Mac.HoldBoots].
func (m Mac) ResumeBoots(platform Platform) { m.switches().Delete(keyBootHold + string(platform)) }

func (m Mac) bootsHeld(platform Platform) bool {
	return exists(filepath.Join(m.Dir, "switches", keyBootHold+string(platform)))
}

// refusable lets [Mac.Refuse] reach a tool.
func refusable(answer tool) tool {
	return func(m Mac, args words) error {
		switches := Device{Dir: filepath.Join(m.Dir, "switches")}
		for _, phrase := range namesIn(switches.path(keyRefusals)) {
			if strings.Contains(" "+strings.Join(args, " ")+" ", " "+phrase+" ") {
				return errors.New(switches.Get(keyRefusals+phrase, ""))
			}
		}
		return answer(m, args)
	}
}

// slowPoll is how often a boot or a running emulator looks at its files.
const slowPoll = 100 * time.Millisecond
