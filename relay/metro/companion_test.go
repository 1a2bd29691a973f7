package metro

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"
)

func read(text io.Reader) (*message, error) { return readMessage(bufio.NewReaderSize(text, headSize)) }

func bodyOf(m *message) ([]byte, error) {
	if m.stream == nil {
		return m.Body, nil
	}
	return io.ReadAll(m.stream)
}

const responseHead = `{"type":"http-response","requestId":"7","status":200,"headers":{"x-note":",\"bodyBase64\":\""}`

func TestResponsesKeepTheirBytesAtEverySize(t *testing.T) {
	random := rand.NewChaCha8([32]byte{1})
	sizes := []int{0, 1, 2, 3, 300 << 10}
	for size := headSize*3/4 - 100; size < headSize*3/4; size += 7 {
		sizes = append(sizes, size)
	}
	for _, size := range sizes {
		want := make([]byte, size)
		_, _ = random.Read(want)
		encoded := base64.StdEncoding.EncodeToString(want)
		for order, text := range map[string]string{
			"body last":  responseHead + `,"bodyBase64":"` + encoded + `"}`,
			"body first": `{"type":"http-response","bodyBase64":"` + encoded + `","requestId":"7","status":200}`,
		} {
			m, err := read(iotest.HalfReader(strings.NewReader(text)))
			if err != nil {
				t.Fatalf("%d bytes, %s: %v", size, order, err)
			}
			if streams := order == "body last" && len(text) >= headSize; streams != (m.stream != nil) {
				t.Errorf("%d bytes, %s: streamed is %v", size, order, !streams)
			}
			if got, err := bodyOf(m); err != nil || !bytes.Equal(got, want) || m.RequestID != "7" || m.Status != 200 {
				t.Errorf("%d bytes, %s: got %d bytes for request %q, %v", size, order, len(got), m.RequestID, err)
			}
		}
	}
}

func TestACutOffBundleIsAnError(t *testing.T) {
	m, err := read(strings.NewReader(responseHead + `,"bodyBase64":"` + strings.Repeat("AAAA", headSize)))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := bodyOf(m); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("got %v", err)
	}
}

func TestAnOversizedFrameEndsOnlyItsWebsocket(t *testing.T) {
	m, err := read(strings.NewReader(fmt.Sprintf(`{"type":"ws-frame","streamId":"3","dataBase64":"%s"}`, strings.Repeat("A", maxMessage))))
	if err != nil || m.Type != typeError || m.StreamID != "3" || !strings.Contains(m.Message, "16 MiB") {
		t.Errorf("got %+v, %v", m, err)
	}
}

func FuzzReadMessage(f *testing.F) {
	f.Add(responseHead+`,"bodyBase64":"`, `QQ=="}`)
	f.Add(`{"type":"ws-frame","streamId":"1","dataBase64":"`, `","binary":true}`)
	f.Fuzz(func(t *testing.T, before, after string) {
		// Whatever is valid when read whole must mean the same when streamed.
		text := before + strings.Repeat("QUJD", headSize/4) + after
		streamed, err := read(strings.NewReader(text))
		whole, wholeErr := decodeMessage([]byte(text))
		if wholeErr != nil {
			return
		}
		if err != nil {
			t.Fatal(err)
		}
		if body, err := bodyOf(streamed); err == nil && !bytes.Equal(body, whole.Body) || streamed.RequestID != whole.RequestID {
			t.Errorf("streamed %d bytes for %q, want %d for %q", len(body), streamed.RequestID, len(whole.Body), whole.RequestID)
		}
	})
}
