package gateway

import (
	stdjson "encoding/json"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/store"
)

// guards returns a maker of guards for one lease.
func guards(t testing.TB) func(command, asked string) *guard {
	t.Helper()
	s, err := store.Open(t.Context(), store.Config{DataDir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = s.Close() })
	signer, err := auth.Open(t.Context(), s, auth.Config{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	lease := &leasing.Lease{Handle: testHandle, ID: "feed", Holder: leasing.Holder{Tenant: "acme", Run: "artifactId"}}
	return func(name, asked string) *guard {
		command, _ := protocol.LookupCommand(name)
		return &guard{lease: lease, signer: signer, command: command, asked: asked}
	}
}

func answerOf(data string) string {
	return `{"jsonrpc":"2.0","id":1,"result":{"ok":true,"data":` + data + `}}`
}

func TestGuardRewrites(t *testing.T) {
	newGuard := guards(t)
	ticketed, bare := newGuard("record", "/work/demo.mp4").pathForHost(), newGuard("record", "/work/demo").pathForHost()
	folder := strings.TrimSuffix(ticketed, "demo.mp4")
	const id, unasked = `"artifactId":"` + testHandle + `.a"`, `"fileName":"agent-device-` + testHandle
	for name, c := range map[string]struct{ command, asked, entry, want string }{
		"another path": {"screenshot", "/work/a.png", `"field":"path","localPath":"/other","fileName":"../x","mimeType":"image/png"`,
			`"field":"path","localPath":"/work/a.png","fileName":"a.png","mimeType":"image/png"`},
		"another field":    {"screenshot", "/work/a.png", `"field":"other","localPath":"/work/b.png","fileName":"../b.png"`, `"field":"other",` + unasked + `-b.png"`},
		"nothing asked":    {"snapshot", "", `"l\u006fcalPath":"/other","fileName":"C:\\x\\a b_test.go"`, unasked + `-a_b_test.go.bin"`},
		"the app's log":    {"logs", "", unasked + `.log"`, unasked + `.log"`},
		"a folder unasked": {"screenshot", "/work", `"field":"path","artifactType":"test-artifacts"`, `"field":"path","localPath":"/work","fileName":"work"`},
		"a recording":      {"record", "", `"localPath":"` + ticketed + `"`, `"localPath":"/work/demo.mp4","fileName":"demo.mp4"`},
		"its second part":  {"record", "", `"localPath":"` + folder + `demo.part-002.mp4"`, `"localPath":"/work/demo.part-002.mp4","fileName":"demo.part-002.mp4"`},
		"no extension":     {"record", "", `"localPath":"` + bare + `.mp4"`, `"localPath":"/work/demo.mp4","fileName":"demo.mp4"`},
		"two extensions":   {"record", "", `"localPath":"` + ticketed + `.mp4"`, unasked + `-artifact.bin"`},
		"its neighbour":    {"record", "", `"localPath":"` + folder + `demo.sh"`, unasked + `-artifact.bin"`},
		"its parent":       {"record", "", `"localPath":"` + folder + `../demo.mp4"`, unasked + `-artifact.bin"`},
		"a forged ticket":  {"record", "", `"localPath":"` + strings.Replace(ticketed, "~L3dv", "~L3dw", 1) + `"`, unasked + `-artifact.bin"`},
	} {
		t.Run(name, func(t *testing.T) {
			got, _, err := newGuard(c.command, c.asked).checkAnswer([]byte(answerOf(`{"artifacts":[{"artifactId":"a",` + c.entry + `}]}`)))
			if err != nil {
				t.Fatal(err)
			}
			data := at(asJavaScript(t, got), "result", "data")
			if diff := cmp.Diff(any([]any{asJavaScript(t, []byte(`{`+id+`,`+c.want+`}`))}), at(data, "artifacts")); diff != "" {
				t.Error(diff)
			}
			if c.command == "screenshot" && at(data, "path") != c.asked {
				t.Errorf("the screenshot is said to be at %v", at(data, "path"))
			}
		})
	}

	got, _, err := newGuard("record", "").checkAnswer([]byte(answerOf(`{"outPath":"` + ticketed + `","t":"t` + testHandle + `","r` + testHandle + `":"half \ud83d"}`)))
	if want := answerOf(`{"outPath":"/work/demo.mp4","t":"acme","r` + testHandle + `":"half \ud83d"}`); err != nil || string(got) != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
}

var withheldAnswers = []string{
	``, `<html>`, `{}`, `[]`, answerOf(`{}`) + "\n" + answerOf(`{}`),
	answerOf(`{"artifacts":[],"artifacts":[{"artifactId":"a","localPath":"/other"}]}`),
	answerOf(`{"artifacts":[{"artifactId":"a","localPath":"/work/a.png","l\u006fcalPath":"/other"}]}`),
	answerOf(`{"artifacts":[{"artifactId":"a","field":["path"]}]}`),
}

func TestGuardWithholds(t *testing.T) {
	newGuard := guards(t)
	for _, answer := range withheldAnswers {
		if got, _, err := newGuard("screenshot", "/work/a.png").checkAnswer([]byte(answer)); err == nil {
			t.Errorf("passed %s as %s", answer, got)
		}
	}
	disguised := progressPrefix + `"type":"response","response":` + answerOf(`{"path":"/other"}`) + "}"
	if got, _, err := newGuard("screenshot", "/work/a.png").checkLine([]byte(disguised)); err == nil {
		t.Errorf("passed %s as progress", got)
	}
}

// FuzzGuard reads what the guard lets through as the client would, as a body and
// as a line of a stream, and checks where it would write.
func FuzzGuard(f *testing.F) {
	newGuard := guards(f)
	escaped := answerOf(`{"\u0061rtifacts":[{"artif\u0061ctId":"a","field":"path","localPath":"/other"},{"artifact\u0049d":"b","fileName":"../x"}]}`)
	for _, answer := range append([]string{escaped, answerOf(`{"nodes":[]}`)}, withheldAnswers...) {
		f.Add(answer)
		f.Add(responsePrefix + answer + "}")
		f.Add(progressPrefix + `"type":"response","response":` + answer + "}")
	}
	f.Fuzz(func(t *testing.T, reply string) {
		checkReply(t, newGuard("screenshot", "/work/a.png"), reply)
		checkReply(t, newGuard("snapshot", ""), reply)
	})
}

func TestGuardConfinesRandomArtifacts(t *testing.T) {
	const tries = 5000
	g := randomJSON{rand.New(rand.NewPCG(3, 4)), [][]string{
		{"artifactId", `"a"`}, {"artifactId", `"a"`, "null"}, {"field", `"path"`, `"other"`},
		{"localPath fileName LocalPath", `"/other"`, `"../x"`, `""`, "null"}, {"artifacts", "[]"},
	}}
	newGuard, downloads := guards(t), 0
	for range tries {
		answer := answerOf(`{"artifacts":[{` + g.object(0) + `}]}`)
		downloads += checkReply(t, newGuard("snapshot", ""), answer) + checkReply(t, newGuard("screenshot", "/work/a.png"), responsePrefix+answer+"}")
	}
	if downloads < tries/4 {
		t.Errorf("%d downloads in %d replies, which tests too little", downloads, tries)
	}
}

// checkReply returns the number of files that the client would download.
func checkReply(t *testing.T, g *guard, reply string) (downloads int) {
	check := func(text []byte, path ...string) {
		var parsed any
		if stdjson.Unmarshal(text, &parsed) != nil {
			return // the client reports an invalid response
		}
		entries, _ := at(parsed, append(path, "result", "data", "artifacts")...).([]any)
		for _, entry := range entries {
			id, fetched := at(entry, "artifactId").(string)
			if !fetched {
				continue
			}
			downloads++
			name, _ := at(entry, "fileName").(string)
			ours := at(entry, "localPath") == nil && strings.HasPrefix(name, "agent-device-"+testHandle) && !strings.ContainsAny(name, `/\`)
			if !strings.HasPrefix(id, testHandle+".") || (!ours && (g.asked == "" || at(entry, "localPath") != g.asked)) {
				t.Fatalf("the client would download %v", entry)
			}
		}
	}
	answer, _, _ := g.checkAnswer([]byte(reply))
	check(answer)
	progress, envelope, _ := g.checkLine([]byte(reply))
	check(progress, "response")
	answer, _, _ = g.checkAnswer(envelope)
	for line := range strings.Lines(responsePrefix + string(answer) + "}") {
		check([]byte(line), "response")
	}
	return downloads
}

// BenchmarkGuard compares the search of a 200 KB snapshot with rewriting it.
func BenchmarkGuard(b *testing.B) {
	var nodes []string
	for i := range 1200 {
		nodes = append(nodes, fmt.Sprintf(`{"index":%d,"ref":"e%d","type":"android.widget.TextView","label":"Row %d of the feed",`+
			`"identifier":"com.example:id/title","rect":{"x":0,"y":%d,"width":1080,"height":96}}`, i, i, i, i*96))
	}
	answer, g := []byte(answerOf(`{"nodes":[`+strings.Join(nodes, ",")+`]}`)), guards(b)("snapshot", "")
	for name, check := range map[string]func() error{
		"search":  func() error { _, _, err := g.checkAnswer(answer); return err },
		"rewrite": func() error { _, err := g.rewrite(answer); return err },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(answer)))
			for b.Loop() {
				if err := check(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
