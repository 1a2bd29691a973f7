package cli

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/go-json-experiment/json"
)

const hostileName = "a\x1b[2J\u009b31m\u202eb\tc\n"

func TestTablesAlignAndSpellOutControls(t *testing.T) {
	var out bytes.Buffer
	layout := table[[]string]{heading: "NAME,STATE,REASON", row: func(cells []string) []string { return cells }}
	rows := [][]string{{"東京", "ready", ""}, {"cafe\u0301", "", hostileName}}
	if err := layout.print(&app{stdout: &out}, rows, false); err != nil {
		t.Fatal(err)
	}
	want := "NAME  STATE  REASON\n東京  ready\ncafe\u0301  -      " + `a\x1b[2J\u009b31m\u202eb\tc\n` + "\n"
	if out.String() != want {
		t.Errorf("got\n%swant\n%s", &out, want)
	}
}

func TestJSONKeepsTheValueButNoRawControls(t *testing.T) {
	var out bytes.Buffer
	var back string
	if err := writeJSON(&out, hostileName); err != nil {
		t.Fatal(err)
	}
	if err := json.Unmarshal(out.Bytes(), &back); err != nil || back != hostileName || strings.ContainsAny(out.String(), "\x1b\u009b\u202e") {
		t.Errorf("%q reads back as %q (%v)", out.String(), back, err)
	}
}

func TestSpan(t *testing.T) {
	for d, want := range map[time.Duration]string{
		-time.Second: "0s", 59 * time.Second: "59s", 61 * time.Second: "1m01s", 150 * time.Minute: "2h30m", 49 * time.Hour: "2d01h",
	} {
		if got := span(d); got != want {
			t.Errorf("span(%s) is %s, want %s", d, got, want)
		}
	}
}
