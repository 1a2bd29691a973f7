package forward

import (
	"archive/tar"
	"bufio"
	"compress/gzip"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/device-relay/device-relay/protocol"
)

// File is one download. Reading starts at the offset that was asked for.
type File struct {
	io.ReadCloser
	// Size is that of the whole file.
	Size        int64
	ContentType string
	Name        string
}

// Open starts a download. Asking again gives the same bytes.
func (f *Forwarder) Open(ctx context.Context, download protocol.Download) (*File, error) {
	file, err := f.open(ctx, download)
	if err == nil {
		if err = file.skip(download.Offset); err == nil {
			return file, nil
		}
		_ = file.Close()
	}
	return nil, f.explain(err, "read the file")
}

//nolint:bodyclose // the File owns the body
func (f *Forwarder) open(ctx context.Context, download protocol.Download) (*File, error) {
	var response *http.Response
	var err error
	switch {
	case download.Listing:
		response, err = f.daemon.Artifacts(ctx)
	case download.Diagnostics != nil:
		response, err = f.daemon.Diagnostics(ctx, *download.Diagnostics)
	case f.isPublishedLog(download.ArtifactID):
		log, err := f.root.Open(download.ArtifactID)
		if err != nil {
			return nil, err
		}
		file := &File{ReadCloser: log, ContentType: "text/plain; charset=utf-8", Name: f.logFileName()}
		file.Size, err = rewind(log)
		return file, err
	case download.ArtifactID == "":
		return nil, &protocol.Error{Code: protocol.CodeInvalidArgs, Message: "The download names no artifact"}
	default:
		response, err = f.daemon.Artifact(ctx, download.ArtifactID)
	}
	if err != nil {
		return nil, err
	}
	// The daemon writes the name between quotes, with no escapes.
	_, name, _ := strings.Cut(response.Header.Get("Content-Disposition"), `"`)
	file := &File{
		ReadCloser: response.Body, Size: response.ContentLength,
		ContentType: response.Header.Get("Content-Type"), Name: strings.ToValidUTF8(f.masker.String(strings.TrimSuffix(name, `"`)), "_"),
	}
	switch {
	case file.ContentType == "application/gzip":
		return file, f.rewrite(file, f.maskArchive)
	case download.Listing || download.Diagnostics != nil || file.isText():
		return file, f.rewrite(file, f.masker.Copy)
	}
	return file, nil
}

// isText looks at the content, since the daemon gives a trace's log and a
// screenshot one type, and the caller chooses their names.
func (file *File) isText() bool {
	const sniffed = 512
	content := bufio.NewReaderSize(file.ReadCloser, sniffed)
	head, _ := content.Peek(sniffed) // a download that breaks off comes short of its size
	file.ReadCloser = struct {
		io.Reader
		io.Closer
	}{content, file.ReadCloser}
	return len(head) == int(min(file.Size, sniffed)) && strings.HasPrefix(http.DetectContentType(head), "text/")
}

func (f *Forwarder) isPublishedLog(id string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Contains(f.logs, id)
}

func (file *File) skip(offset int64) error {
	if offset < 0 || offset > file.Size {
		return &protocol.Error{
			Status: http.StatusRequestedRangeNotSatisfiable, Code: protocol.CodeInvalidArgs,
			Message: fmt.Sprintf("The file has %d bytes, so it cannot be read from byte %d", file.Size, offset),
			Hint:    "Download it from the start.",
		}
	}
	_, err := io.CopyN(io.Discard, file, offset)
	return err
}

// rewrite replaces a file's content. It goes through the disk, because the new
// size must be known before the first byte is sent.
func (f *Forwarder) rewrite(file *File, change func(io.Writer, io.Reader) error) error {
	original := file.ReadCloser
	defer original.Close()
	spool, size, err := f.spool(original, change)
	file.ReadCloser, file.Size = spool, size
	return err
}

// spool writes a changed copy of src to a file that has no name, ready to be read.
func (f *Forwarder) spool(src io.Reader, change func(io.Writer, io.Reader) error) (file *os.File, size int64, err error) {
	name := "spool-" + rand.Text()
	if file, err = f.root.Create(name); err != nil {
		return nil, 0, err
	}
	_ = f.root.Remove(name)
	if err = change(file, src); err == nil {
		size, err = rewind(file)
	}
	if err != nil {
		_ = file.Close()
	}
	return file, size, err
}

func rewind(file *os.File) (size int64, err error) {
	if size, err = file.Seek(0, io.SeekEnd); err == nil {
		_, err = file.Seek(0, io.SeekStart)
	}
	return size, err
}

// maskArchive masks a directory of results: the daemon writes its paths into the
// text files there, and tar adds the name of the host's user.
func (f *Forwarder) maskArchive(dst io.Writer, src io.Reader) error {
	unzipped, err := gzip.NewReader(src)
	if err != nil {
		return err
	}
	zipped, _ := gzip.NewWriterLevel(dst, gzip.BestSpeed)
	in, out := tar.NewReader(unzipped), tar.NewWriter(zipped)
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			if err := out.Close(); err != nil {
				return err
			}
			return zipped.Close()
		}
		if err == nil {
			err = f.maskEntry(out, header, in)
		}
		if err != nil {
			return err
		}
	}
}

func (f *Forwarder) maskEntry(out *tar.Writer, header *tar.Header, content io.Reader) error {
	masked := &tar.Header{
		Typeflag: header.Typeflag, Name: f.masker.String(header.Name), Linkname: f.masker.String(header.Linkname),
		Size: header.Size, Mode: header.Mode, ModTime: header.ModTime,
	}
	switch path.Ext(header.Name) {
	case ".txt", ".log", ".json", ".ndjson", ".xml":
		text, size, err := f.spool(content, f.masker.Copy)
		if err != nil {
			return err
		}
		defer text.Close()
		content, masked.Size = text, size
	}
	if err := out.WriteHeader(masked); err != nil {
		return err
	}
	_, err := io.Copy(out, content)
	return err
}
