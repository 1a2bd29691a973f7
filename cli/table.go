package cli

import (
	"bufio"
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/text/width"
)

func jsonFlag(flags *flag.FlagSet) *bool { return flags.Bool("json", false, "print JSON") }

// table lays a listing out for people.
type table[T any] struct {
	// heading names the columns, with a comma between each two.
	heading string
	row     func(T) []string
	// empty is said, on stderr, in place of a table without rows.
	empty string
}

func (t table[T]) print(a *app, items []T, asJSON bool) error {
	if asJSON {
		return a.printJSON(items)
	}
	if len(items) == 0 {
		a.note("%s", t.empty)
		return nil
	}
	rows := [][]string{strings.Split(t.heading, ",")}
	for _, item := range items {
		rows = append(rows, t.row(item))
	}
	return printRows(a.stdout, "", rows)
}

// printRows aligns cells by the columns that they take on a terminal, which
// text/tabwriter gets wrong for wide characters.
func printRows(to io.Writer, indent string, rows [][]string) error {
	widths := map[int]int{}
	for _, row := range rows {
		for i := range row {
			row[i] = printable(row[i])
			widths[i] = max(widths[i], displayWidth(row[i]), 1)
		}
	}
	out := bufio.NewWriter(to)
	var line []byte
	for _, row := range rows {
		line = append(line[:0], indent...)
		for i, cell := range row[:len(row)-1] {
			cell = cmp.Or(cell, "-")
			line = append(append(line, cell...), strings.Repeat(" ", widths[i]-displayWidth(cell)+2)...)
		}
		line = append(line, row[len(row)-1]...)
		_, _ = out.Write(append(bytes.TrimRight(line, " "), '\n')) // Flush reports it
	}
	return out.Flush()
}

func displayWidth(text string) (columns int) {
	for _, r := range text {
		if r <= unicode.MaxASCII {
			columns++
		} else if kind := width.LookupRune(r).Kind(); kind == width.EastAsianWide || kind == width.EastAsianFullwidth {
			columns += 2
		} else if !unicode.Is(unicode.Mn, r) {
			columns++
		}
	}
	return columns
}

func (a *app) printJSON(value any) error {
	return writeJSON(a.stdout, value, jsontext.WithIndent("  "))
}

// writeJSON also escapes the controls that JSON allows raw and terminals obey.
func writeJSON(to io.Writer, value any, options ...json.Options) error {
	text, err := json.Marshal(value, append(options, json.Deterministic(true))...)
	if err != nil {
		return err
	}
	out := bufio.NewWriter(to)
	for _, r := range string(text) {
		if r >= unicode.MaxASCII && unicode.In(r, unicode.Cc, unicode.Bidi_Control) {
			fmt.Fprintf(out, `\u%04x`, r)
		} else {
			_, _ = out.WriteRune(r) // Flush reports it
		}
	}
	fmt.Fprintln(out)
	return out.Flush()
}

// note tells the person at the terminal something that scripts need not read.
func (a *app) note(format string, args ...any) {
	fmt.Fprintln(a.stderr, printable(fmt.Sprintf(format, args...)))
}

// say reports what a command has done.
func (a *app) say(format string, args ...any) error {
	_, err := fmt.Fprintln(a.stdout, printable(fmt.Sprintf(format, args...)))
	return err
}

// span words a duration by its two largest units.
func span(d time.Duration) string {
	switch seconds := int64(max(d, 0) / time.Second); {
	case seconds < 60:
		return fmt.Sprintf("%ds", seconds)
	case seconds < 3600:
		return fmt.Sprintf("%dm%02ds", seconds/60, seconds%60)
	case seconds < 86400:
		return fmt.Sprintf("%dh%02dm", seconds/3600, seconds/60%60)
	default:
		return fmt.Sprintf("%dd%02dh", seconds/86400, seconds/3600%24)
	}
}

func spanMs(ms int64) string { return span(time.Duration(ms) * time.Millisecond) }

func counted(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}

// joinSet joins the parts that are not empty.
func joinSet(separator string, parts ...string) string {
	var set []string
	for _, part := range parts {
		if part != "" {
			set = append(set, part)
		}
	}
	return strings.Join(set, separator)
}

// prefixed is empty if value is.
func prefixed(prefix, value string) string {
	if value == "" {
		return ""
	}
	return prefix + value
}
