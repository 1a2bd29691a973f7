package files

import (
	"mime"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/protocol"
)

func FuzzUploadID(f *testing.F) {
	for _, name := range []string{"app.apk", "My App é.app", "../../etc/passwd", "a/ b", "..", "x\r\ny", strings.Repeat("n", 256), hashText("") + ".5.file.YQ"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if id, err := parseUploadID(text); err == nil && id.String() != text {
			t.Errorf("%q is a second spelling of %q", text, id)
		}
		id, err := newUploadID(text, "file")
		if err != nil {
			return
		}
		if !filepath.IsLocal(id.fileName) || strings.ContainsAny(id.fileName, "/\r\n\x00") {
			t.Errorf("%q passes as a file name", id.fileName)
		}
		id.content = content{hashText(text), 5}
		if parsed, err := parseUploadID(id.String()); err != nil || parsed != id || url.PathEscape(id.String()) != id.String() {
			t.Errorf("%q came back as %q, %v", id, parsed, err)
		}
	})
}

func TestContentRange(t *testing.T) {
	for header, want := range map[string]int64{
		"": 0, "bytes 10-99/100": 10, "bytes 10-19/100": 10,
		"bytes 10-100/100": -1, "bytes -1-99/100": -1, "bytes 10-99/101": -1, "bytes */100": -1, "bytes 20-10/100": -1, "bytes 0-99/100x": -1,
	} {
		if got, err := rangeStart(header, 100); (err != nil) != (want < 0) || err == nil && got != want {
			t.Errorf("%q: got %d, %v", header, got, err)
		}
	}
}

func FuzzAHostsNamesStayText(f *testing.F) {
	f.Add("out.png", "image/png")
	f.Add("a\"; filename=\"b\r\nSet-Cookie: c=d", "text/html\r\nSet-Cookie: c=d")
	f.Add("写真.png", "")
	f.Fuzz(func(t *testing.T, name, contentType string) {
		header := http.Header{}
		describeFile(header, protocol.BulkReply{FileName: name, ContentType: contentType})
		for key := range header {
			if strings.ContainsAny(header.Get(key), "\r\n\x00") {
				t.Errorf("%s is %q", key, header.Get(key))
			}
		}
		kind, params, err := mime.ParseMediaType(header.Get("Content-Disposition"))
		if err != nil || kind != "attachment" || len(name) <= maxName && params["filename"] != name {
			t.Errorf("%q became %q", name, header.Get("Content-Disposition"))
		}
	})
}
