package daemon

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/protocol"
)

// request calls a route other than /rpc. A refusal is a *protocol.Error whose
// text is not masked yet.
func (d *Daemon) request(ctx context.Context, method, path string, body io.Reader, size int64, header http.Header) (*http.Response, error) {
	if size == 0 {
		body = nil
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://"+d.address+path, body)
	if err != nil {
		return nil, err
	}
	request.ContentLength = size
	maps.Copy(request.Header, header)
	request.Header.Set("X-Agent-Device-Token", d.registration.Token)
	response, err := d.client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		return nil, protocol.ReadError(response)
	}
	return response, nil
}

func (d *Daemon) get(ctx context.Context, path string) (*http.Response, error) {
	return d.request(ctx, http.MethodGet, path, nil, 0, http.Header{"X-Agent-Device-Tenant": {d.scope.Tenant}})
}

// Artifact fetches one of the lease's artifacts.
func (d *Daemon) Artifact(ctx context.Context, id string) (*http.Response, error) {
	return d.get(ctx, "/artifacts/"+url.PathEscape(id))
}

// Artifacts fetches the list of the lease's artifacts.
func (d *Daemon) Artifacts(ctx context.Context) (*http.Response, error) {
	return d.get(ctx, "/artifacts")
}

// Diagnostics fetches the record of a request. Tenants know a session without
// the daemon's prefix, and a request that fails early is filed without it too.
func (d *Daemon) Diagnostics(ctx context.Context, of protocol.Diagnostics) (response *http.Response, err error) {
	for _, session := range []string{d.scope.Tenant + ":" + of.Session, of.Session} {
		response, err = d.get(ctx, "/sessions/"+url.PathEscape(session)+"/requests/"+url.PathEscape(of.RequestID)+"/diagnostics")
		if err == nil {
			break
		}
	}
	return response, err
}

// Upload hands the daemon a build, and returns the id under which it installs it.
func (d *Daemon) Upload(ctx context.Context, build protocol.BuildRef, file *os.File) (string, error) {
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	if strings.ContainsFunc(build.FileName, func(r rune) bool { return r < ' ' || r > '~' }) {
		return d.uploadWithTicket(ctx, build, io.NewSectionReader(file, 0, info.Size()))
	}
	// Given the file itself, net/http has the kernel send it, and then closes it.
	return d.uploadStep(ctx, http.MethodPost, "/upload", file, info.Size(),
		http.Header{"X-Artifact-Type": {build.ArtifactType}, "X-Artifact-Filename": {build.FileName}})
}

// uploadWithTicket carries a name that no header can. It is the slower way, as
// the daemon hashes the build again.
func (d *Daemon) uploadWithTicket(ctx context.Context, build protocol.BuildRef, content *io.SectionReader) (string, error) {
	hash := sha256.New()
	if _, err := io.Copy(hash, io.NewSectionReader(content, 0, content.Size())); err != nil {
		return "", err
	}
	type step struct {
		UploadID     string `json:"uploadId,omitzero"`
		AttemptID    string `json:"uploadAttemptId,omitzero"`
		SHA256       string `json:"sha256,omitzero"`
		FileName     string `json:"fileName,omitzero"`
		ArtifactType string `json:"artifactType,omitzero"`
		Size         int64  `json:"sizeBytes"`
	}
	post := func(path string, s step) (string, error) {
		body, err := json.Marshal(s)
		if err != nil {
			return "", err
		}
		return d.uploadStep(ctx, http.MethodPost, path, bytes.NewReader(body), int64(len(body)), nil)
	}
	ticket, err := post("/upload/preflight", step{
		AttemptID: rand.Text(), SHA256: hex.EncodeToString(hash.Sum(nil)),
		FileName: build.FileName, ArtifactType: build.ArtifactType, Size: content.Size(),
	})
	if err != nil {
		return "", err
	}
	if _, err := d.uploadStep(ctx, http.MethodPut, "/upload/direct/"+ticket, content, content.Size(), nil); err != nil {
		return "", err
	}
	return post("/upload/finalize", step{UploadID: ticket})
}

// uploadStep returns the uploadId in the answer, if it has one.
func (d *Daemon) uploadStep(ctx context.Context, method, path string, body io.Reader, size int64, header http.Header) (string, error) {
	response, err := d.request(ctx, method, path, body, size, header)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	return gjson.GetBytes(answer, "uploadId").Str, err
}
