package standin

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A tool answers one call on stdout. Its error goes to stderr, with exit code 1.
type tool func(m Mac, args words) error

var (
	// errUnhandled is a call that the stand-in has no answer for.
	errUnhandled = errors.New("the stand-in has no answer for this call")
	// errSilent fails a call without a message.
	errSilent = errors.New("")
)

func tools(platform Platform) map[string]tool {
	if platform == Android {
		return androidTools()
	}
	return appleTools()
}

// Tools names the programs that a machine with this platform has.
func Tools(platform Platform) []string { return slices.Sorted(maps.Keys(tools(platform))) }

// Main acts as the tool that argv[0] names and returns its exit code.
func Main(argv []string) int {
	m := Mac{Dir: os.Getenv(EnvDir)}
	if m.Dir == "" || m.Gone() {
		fmt.Fprintln(os.Stderr, EnvDir, "must name the directory of a stand-in Mac")
		return 1
	}
	call := append(words{filepath.Base(argv[0])}, argv[1:]...)
	m.record(callsLog, call)
	err := errUnhandled
	for _, platform := range []Platform{Android, IOS} {
		if answer, ok := tools(platform)[call[0]]; ok {
			err = answer(m, call[1:])
		}
	}
	if err == nil {
		return 0
	}
	if errors.Is(err, errUnhandled) {
		m.record(unhandledLog, call)
	}
	fmt.Fprintln(os.Stderr, err)
	return 1
}

// words are a call's arguments. One that is not there reads as "".
type words []string

func (w words) at(i int) string {
	if i < 0 || i >= len(w) {
		return ""
	}
	return w[i]
}

func (w words) from(i int) words     { return w[min(i, len(w)):] }
func (w words) last() string         { return w.at(len(w) - 1) }
func (w words) has(word string) bool { return slices.Contains(w, word) }

// after returns the argument that follows flag.
func (w words) after(flag string) string {
	if i := slices.Index(w, flag); i >= 0 {
		return w.at(i + 1)
	}
	return ""
}

// begin reports whether the arguments begin with one of these phrases.
func (w words) begin(phrases ...string) bool {
	line := strings.Join(w, " ") + " "
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.HasPrefix(line, phrase+" ") })
}

// positional drops the arguments that start with a dash.
func (w words) positional() words {
	return slices.DeleteFunc(slices.Clone(w), func(word string) bool { return strings.HasPrefix(word, "-") })
}
