package main

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"slices"
	"strings"
	"sync"
)

const tapData = `{"ref":"e12","x":196.5,"y":412,"message":"Tapped @e12 (196.5, 412)","platform":"android","durationMs":183}`

// snapshotData is an accessibility tree of at least size bytes, the same each time.
// Its labels, ids and places are random, so that it compresses no better than a real one.
func snapshotData(size int) []byte {
	random := mathrand.New(mathrand.NewPCG(1, 2))
	syllables := strings.Fields("ac count set ting pro file mes sage or der pay ment no ti fi ca tion search home re cent pho to li bra ry share de tail up date con tin ue can cel")
	types := strings.Fields("Other Other Other StaticText StaticText Button Cell Image TextField Switch ScrollView")
	words := make([]string, 600)
	for i := range words {
		for range 1 + random.IntN(3) {
			words[i] += syllables[random.IntN(len(syllables))]
		}
	}
	phrase := func(length int, separator string) string {
		chosen := make([]string, length)
		for i := range chosen {
			chosen[i] = words[random.IntN(len(words))]
		}
		return strings.Join(chosen, separator)
	}
	data := []byte(`{"nodes":[`)
	for i, y := 0, 0.0; len(data) < size; i++ {
		y += float64(random.IntN(90)) / 3
		kind := types[random.IntN(len(types))]
		data = fmt.Appendf(data, `{"index":%d,"type":%q,`, i, kind)
		if kind != "Other" {
			data = fmt.Appendf(data, `"label":%q,`, phrase(1+random.IntN(6), " "))
		}
		if random.IntN(3) == 0 {
			data = fmt.Appendf(data, `"identifier":"%s-%x",`, phrase(2, "."), random.IntN(1<<24))
		}
		data = fmt.Appendf(data, `"rect":{"x":%d,"y":%v,"width":%v,"height":%d},"enabled":%t,"hittable":%t,"depth":%d,"parentIndex":%d,"ref":"e%d"},`,
			4*random.IntN(60), y, float64(random.IntN(1179))/3, 16+4*random.IntN(16),
			random.IntN(20) > 0, random.IntN(2) > 0, 3+random.IntN(14), max(0, i-1-random.IntN(6)), i+1)
	}
	return append(data[:len(data)-1], `],"truncated":false}`...)
}

func progressLines(count int) []byte {
	var lines bytes.Buffer
	for i := range count {
		fmt.Fprintf(&lines, `{"type":"progress","event":{"type":"command","status":"progress","message":"Step %d of %d"}}`+"\n", i+1, count)
	}
	return lines.Bytes()
}

// noise is incompressible, like a zipped build.
var noise = sync.OnceValue(func() []byte {
	block := make([]byte, 4<<20)
	_, _ = rand.Read(block)
	return block
})

func writeNoise(w io.Writer, size int64) error {
	for size > 0 {
		for chunk := range slices.Chunk(noise()[:min(size, int64(len(noise())))], 256<<10) {
			if _, err := w.Write(chunk); err != nil {
				return err
			}
			size -= int64(len(chunk))
		}
	}
	return nil
}

// build is an upload that no cache has seen.
type build struct {
	size   int64
	start  string
	sha256 string
}

func newBuild(size int64) build {
	b := build{size: size, start: rand.Text()}
	hash := sha256.New()
	_ = b.writeTo(hash)
	b.sha256 = hex.EncodeToString(hash.Sum(nil))
	return b
}

func (b build) writeTo(w io.Writer) error {
	if _, err := io.WriteString(w, b.start); err != nil {
		return err
	}
	return writeNoise(w, b.size-int64(len(b.start)))
}
