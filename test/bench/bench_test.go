package main

import (
	"errors"
	"math"
	"os"
	"regexp"
	"runtime"
	"strings"
	"testing"
)

func TestMain(m *testing.M) {
	if err := runHelper(os.Args[1:]); !errors.Is(err, errNoHelper) {
		exit(err)
	}
	os.Exit(m.Run())
}

// The stub, the load and the relay must keep understanding each other.
func TestQuickRunFillsItsRows(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the bench reads /proc")
	}
	var out strings.Builder
	if err := run(t.Context(), []string{"-quick", "-rounds", "1", "-sections", "calls"}, &out); err != nil {
		t.Fatal(err)
	}
	if !regexp.MustCompile(`\| new connection, 64 at once, calls/s \| [0-9.]+ \| [0-9.]+ \|`).MatchString(out.String()) {
		t.Errorf("no figures for a direct connection and the relay:\n%s", &out)
	}
}

func TestTableComparesWithTheBestTunnel(t *testing.T) {
	b := &bench{table: new(table)}
	rate, wait := measure{"calls/s", true, "2x"}, measure{name: "back, s"}
	for name, samples := range map[string][]float64{direct: {9000}, frp: {100}, ssh: {200}, ours: {1, 500, 900}} {
		for _, sample := range samples {
			b.record(rate, name, sample)
		}
	}
	b.record(wait, frp, 2)
	b.record(wait, ssh, math.Inf(1))
	b.record(wait, ours, 4)
	want := `|   | direct | frp | ssh | device-relay | vs best tunnel | goal |
| --- | --- | --- | --- | --- | --- | --- |
| calls/s | 9000 | 100 | 200 | 500 | 2.50x | 2x |
| back, s |  | 2.00 | not back | 4.00 | 0.50x |  |
`
	if got := b.table.String(); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}
