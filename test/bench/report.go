package main

import (
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/device-relay/device-relay/test/harness"
)

// measure is a row. Its name ends with its unit.
type measure struct {
	name string
	// more says that a larger figure is the better one.
	more bool
	goal string
}

// table holds a section's samples, by row and contender.
type table struct {
	mu      sync.Mutex
	rows    []measure
	samples map[[2]string][]float64
}

// record adds a sample. The table shows the median of each cell.
func (b *bench) record(m measure, contender string, value float64) {
	t := b.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.samples == nil {
		t.samples = map[[2]string][]float64{}
	}
	if !slices.Contains(t.rows, m) {
		t.rows = append(t.rows, m)
	}
	cell := [2]string{m.name, contender}
	t.samples[cell] = append(t.samples[cell], value)
}

// timeRounds records how long f takes on the relay, once in each round.
func (b *bench) timeRounds(name string, f func()) {
	for range b.rounds {
		b.record(measure{name: name + ", ms"}, ours, millis(timed(f)))
	}
}

func millis(d time.Duration) float64 { return d.Seconds() * 1e3 }
func micros(d time.Duration) float64 { return d.Seconds() * 1e6 }

func (t *table) cell(m measure, contender string) (value float64, ok bool) {
	samples := slices.Sorted(slices.Values(t.samples[[2]string{m.name, contender}]))
	if len(samples) == 0 {
		return 0, false
	}
	return (samples[len(samples)/2] + samples[(len(samples)-1)/2]) / 2, true
}

// lead is how many times better the relay is than the best other tunnel.
func (t *table) lead(m measure) string {
	own, ok := t.cell(m, ours)
	var leads []float64
	for _, name := range []string{frp, frpNoMux, chisel, ssh} {
		if other, found := t.cell(m, name); ok && found && m.more {
			leads = append(leads, own/other)
		} else if ok && found {
			leads = append(leads, other/own)
		}
	}
	if len(leads) == 0 || math.IsInf(slices.Min(leads), 0) {
		return ""
	}
	return figure(slices.Min(leads)) + "x"
}

// String is the table in Markdown, without the columns that would be empty.
func (t *table) String() string {
	names := []string{direct, frp, frpNoMux, chisel, ssh, ours}
	lines := [][]string{slices.Concat([]string{" "}, names, []string{"vs best tunnel", "goal"})}
	for _, m := range t.rows {
		line := []string{m.name}
		for _, name := range names {
			text := ""
			if value, ok := t.cell(m, name); ok {
				text = figure(value)
			}
			line = append(line, text)
		}
		lines = append(lines, append(line, t.lead(m), m.goal))
	}
	lines = slices.Insert(lines, 1, slices.Repeat([]string{"---"}, len(lines[0])))
	var text strings.Builder
	for _, line := range lines {
		for column, cell := range line {
			if slices.ContainsFunc(lines[2:], func(row []string) bool { return row[column] != "" }) {
				text.WriteString("| " + cell + " ")
			}
		}
		text.WriteString("|\n")
	}
	return text.String()
}

func figure(value float64) string {
	decimals := 0
	switch size := math.Abs(value); {
	case math.IsInf(value, 1):
		return "not back"
	case size < 10:
		decimals = 2
	case size < 100:
		decimals = 1
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}

// describeRun prints the hardware and the peers' versions, and builds the binary.
func (b *bench) describeRun(t harness.T, out io.Writer) {
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	model := runtime.GOARCH
	if match := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(cpus); match != nil {
		model = string(match[1])
	}
	load, _ := os.ReadFile("/proc/loadavg")
	loadNow, _, _ := strings.Cut(string(load), " ")
	fmt.Fprintf(out, "%d x %s, %s, load %s at the start, medians of %d rounds.\n", runtime.NumCPU(), model, runtime.Version(), loadNow, b.rounds)
	for _, peer := range []struct{ name, given, program, flag string }{
		{frp, b.frps, b.frps, "--version"}, {chisel, b.chisel, b.chisel, "--version"}, {ssh, b.sshd, "ssh", "-V"},
	} {
		if peer.given != "" {
			version := harness.Exec(t, harness.Command{Args: []string{peer.program, peer.flag}}).Output()
			fmt.Fprintf(out, "%s: %s.\n", peer.name, strings.TrimSpace(version))
		}
	}
	if b.quick {
		fmt.Fprintln(out, "A quick run: every size and count is a tenth of what its row says.")
	}
	harness.Binary(t)
}
