package mask_test

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/device-relay/device-relay/hostagent/mask"
)

// chunked returns text in reads of random sizes up to most.
type chunked struct {
	text   string
	most   int
	random *rand.Rand
}

func (c *chunked) Read(p []byte) (int, error) {
	n := copy(p[:min(len(p), c.random.IntN(c.most+1))], c.text)
	if c.text = c.text[n:]; c.text == "" && c.random.IntN(2) == 0 {
		return n, io.EOF
	}
	return n, nil
}

// checkAgainstReplacer holds a Masker to strings.Replacer, however the text is cut.
func checkAgainstReplacer(t *testing.T, rules []mask.Rule, text string, most int, seed uint64) {
	t.Helper()
	longestFirst := slices.Clone(rules)
	slices.SortStableFunc(longestFirst, func(a, b mask.Rule) int { return cmp.Compare(len(b.Old), len(a.Old)) })
	var pairs []string
	for _, rule := range longestFirst {
		if rule.Old != "" {
			pairs = append(pairs, rule.Old, rule.New)
		}
	}
	want, masker := strings.NewReplacer(pairs...).Replace(text), mask.New(rules...)
	var got strings.Builder
	if err := masker.Copy(&got, &chunked{text, most, rand.New(rand.NewPCG(seed, 0))}); err != nil {
		t.Fatal(err)
	}
	if got.String() != want || masker.String(text) != want {
		t.Fatalf("rules %q on %.200q:\nCopy   %.200q\nString %.200q\nwant   %.200q", rules, text, got.String(), masker.String(text), want)
	}
}

func TestMasksLikeAReplacerWhereverReadsEnd(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	word := func(most int) string {
		letters := make([]byte, random.IntN(most+1))
		for i := range letters {
			letters[i] = "ab/"[random.IntN(3)]
		}
		return string(letters)
	}
	for round := range 5000 {
		rules := make([]mask.Rule, random.IntN(5))
		for i := range rules {
			rules[i] = mask.Rule{Old: word(6), New: word(3)}
		}
		size, most := 60, 8
		if round%500 == 0 {
			size, most = 300_000, 100_000 // across the buffer's end
		}
		checkAgainstReplacer(t, rules, word(size), most, random.Uint64())
	}
}

func FuzzCopy(f *testing.F) {
	f.Add("/tmp/x", "/tmp/x/scripts", "t1:", `{"path":"/tmp/x/scripts/a.ad","session":"t1:job"}/tmp/`, uint64(1))
	f.Fuzz(func(t *testing.T, a, b, c, text string, seed uint64) {
		checkAgainstReplacer(t, []mask.Rule{{Old: a, New: "/lease"}, {Old: b}, {Old: c, New: a}}, text, 9, seed)
	})
}

func TestAFinishedLineIsNotHeldBack(t *testing.T) {
	source, daemon := io.Pipe()
	caller, sink := io.Pipe()
	go func() { sink.CloseWithError(mask.New(mask.Rule{Old: "/tmp/dr-1", New: "/lease"}).Copy(sink, source)) }()
	defer daemon.Close()
	go func() {
		_, _ = io.WriteString(daemon, "saving /tmp/d")
		_, _ = io.WriteString(daemon, "r-1/a.png\n")
	}()
	if line, err := bufio.NewReader(caller).ReadString('\n'); line != "saving /lease/a.png\n" {
		t.Fatalf("got %q, %v", line, err)
	}
}

func TestABrokenSourceGivesAwayNoPartOfASecret(t *testing.T) {
	var out strings.Builder
	broken := errors.New("broken")
	err := mask.New(mask.Rule{Old: "secret", New: "x"}).Copy(&out, io.MultiReader(strings.NewReader("a secre"), iotest.ErrReader(broken)))
	if !errors.Is(err, broken) || out.String() != "a " {
		t.Fatalf("got %q, %v", out.String(), err)
	}
}

func BenchmarkCopy(b *testing.B) {
	masker := mask.New(
		mask.Rule{Old: "/tmp/dr-abcdefghij"}, mask.Rule{Old: "/Users/admin/"}, mask.Rule{Old: "/opt/homebrew/bin/"},
		mask.Rule{Old: "t0123456789abcdef:"}, mask.Rule{Old: "t0123456789abcdef_"}, mask.Rule{Old: strings.Repeat("5e", 24)})
	node := []byte(`{"ref":"e12","type":"android.widget.TextView","identifier":"com.example:id/title","rect":{"x":0,"y":96}},`)
	for name, count := range map[string]int{"1KB": 10, "200KB": 2000} {
		text := bytes.Repeat(node, count)
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(text)))
			b.ReportAllocs()
			for source := new(bytes.Reader); b.Loop(); {
				source.Reset(text)
				_ = masker.Copy(io.Discard, source)
			}
		})
	}
}
