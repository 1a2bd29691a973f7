package files

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync"
	"unicode/utf8"

	"github.com/go-json-experiment/json"
	"golang.org/x/text/encoding/charmap"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

const (
	// maxUploads run at once, each with one buffer. An owner may have a quarter.
	maxUploads = 512
	// maxJSONBody bounds a preflight or a finalize.
	maxJSONBody = 64 << 10
)

// preflightRequest has the keys of both shapes that clients send.
type preflightRequest struct {
	SHA256        string `json:"sha256"`
	Hash          string `json:"hash"`
	HashAlgorithm string `json:"hashAlgorithm"`
	FileName      string `json:"fileName"`
	SizeBytes     int64  `json:"sizeBytes"`
	ArtifactType  string `json:"artifactType"`
}

type uploadReply struct {
	OK       bool    `json:"ok"`
	UploadID string  `json:"uploadId"`
	CacheHit *bool   `json:"cacheHit,omitzero"`
	Upload   *ticket `json:"upload,omitzero"`
}

// ticket tells a client where to put its build.
type ticket struct {
	URL     string            `json:"url"`
	Headers map[string]string `json:"headers"`
}

func (s *Service) preflight(w http.ResponseWriter, r *request) error {
	var asked preflightRequest
	if err := readJSON(w, r, &asked); err != nil {
		return err
	}
	id, err := newUploadID(asked.FileName, asked.ArtifactType)
	if err != nil {
		return err
	}
	if id.sha256, err = checkHash(asked.HashAlgorithm, cmp.Or(asked.SHA256, asked.Hash)); err != nil {
		return err
	}
	id.size = asked.SizeBytes
	build := buildID{r.owner(), id.content}
	s.sizes.put(build)
	if err := checkSize(id.size); err != nil {
		return err
	}
	if _, err := s.namedLease(r); err != nil {
		return err
	}
	reply := uploadReply{OK: true, UploadID: id.String(), CacheHit: new(s.promise(r.Context(), build, 1))}
	if !*reply.CacheHit {
		reply.Upload = s.ticket(r, id)
	}
	w.Header().Set("Cache-Control", "no-store")
	protocol.WriteJSON(w, http.StatusOK, reply)
	return nil
}

// ticket repeats the caller's own credentials, since the client sends no others
// with its PUT. Without a ticket it uses POST /upload, at the address that it knows.
func (s *Service) ticket(r *request, id uploadID) *ticket {
	base, err := s.config.Auth.URLForSecrets(r.Request)
	if err != nil {
		return nil
	}
	headers := map[string]string{"content-type": "application/octet-stream"}
	for _, name := range []string{"authorization", "x-agent-device-token", "x-agent-device-tenant"} {
		if value := r.Header.Get(name); value != "" {
			headers[name] = value
		}
	}
	return &ticket{URL: base + "/upload/direct/" + id.String(), Headers: headers}
}

func (s *Service) putDirect(w http.ResponseWriter, r *request) error {
	id, err := parseUploadID(r.PathValue("id"))
	if err != nil {
		return err
	}
	start, err := rangeStart(r.Header.Get("Content-Range"), id.size)
	if err != nil {
		return err
	}
	body, err := s.beginUpload(w, r)
	if err != nil {
		return err
	}
	defer body.end()
	build := buildID{r.owner(), id.content}
	holder := s.locate(r.Context(), build)
	received := holder.received
	// A client that knows of no earlier attempt starts at 0, and is told where to go on.
	if start > 0 || received == 0 || received == id.size {
		if received, err = s.receive(r.Context(), holder, part{build, start, body, body.lease, r.id}); err != nil {
			return err
		}
	}
	if received == id.size {
		_, _ = io.WriteString(w, "ok") // a client that has gone asks again
		return nil
	}
	if received > 0 {
		w.Header().Set("Range", fmt.Sprintf("bytes=0-%d", received-1))
	}
	w.Header().Set("X-Upload-Offset", strconv.FormatInt(received, 10))
	w.WriteHeader(http.StatusPermanentRedirect)
	return nil
}

// rangeStart reads the Content-Range of a resumed upload.
func rangeStart(header string, size int64) (int64, error) {
	if header == "" {
		return 0, nil
	}
	var first, last, total int64
	if _, err := fmt.Sscanf(header+"\n", "bytes %d-%d/%d\n", &first, &last, &total); err != nil || first < 0 || first > last || last >= size || total != size {
		return 0, invalid("The Content-Range does not fit the announced build", fmt.Sprintf(`Send "bytes FIRST-%d/%d".`, size-1, size))
	}
	return first, nil
}

func (s *Service) finalize(w http.ResponseWriter, r *request) error {
	var asked struct {
		UploadID string `json:"uploadId"`
	}
	if err := readJSON(w, r, &asked); err != nil {
		return err
	}
	id, err := parseUploadID(asked.UploadID)
	if err != nil {
		return err
	}
	// The PUT that ended the upload has made the promise; this only renews it.
	if !s.promise(r.Context(), buildID{r.owner(), id.content}, 0) {
		return errNoUpload()
	}
	protocol.WriteJSON(w, http.StatusOK, uploadReply{OK: true, UploadID: id.String()})
	return nil
}

// postWhole takes a build in one request. Old clients know no other way, and newer
// ones come here after any failure and show only this route's error.
func (s *Service) postWhole(w http.ResponseWriter, r *request) error {
	id, err := s.describedUpload(r)
	if err != nil {
		return err
	}
	body, err := s.beginUpload(w, r)
	if err != nil {
		return err
	}
	defer body.end()
	if id.sha256 == "" || id.size == unknownSize {
		id.content, err = s.receiveUnknown(r.Context(), r.owner(), id.sha256, body)
	} else {
		build := buildID{r.owner(), id.content}
		var received int64
		received, err = s.receive(r.Context(), s.locate(r.Context(), build), part{build, 0, body, body.lease, r.id})
		if err == nil && received < id.size {
			s.sizes.forget(build)
			err = errHashMismatch()
		}
	}
	if err != nil {
		return err
	}
	protocol.WriteJSON(w, http.StatusOK, uploadReply{OK: true, UploadID: id.String()})
	return nil
}

// describedUpload reads what the headers tell of a build. Its hash may be empty and its size unknown.
func (s *Service) describedUpload(r *request) (uploadID, error) {
	name := r.Header.Get("X-Artifact-Filename")
	if !utf8.ValidString(name) {
		name, _ = charmap.ISO8859_1.NewDecoder().String(name) // Node's encoding of headers; it cannot fail
	}
	id, err := newUploadID(name, r.Header.Get("X-Artifact-Type"))
	if err != nil {
		return id, err
	}
	if sum := r.Header.Get("X-Artifact-Hash"); sum != "" {
		if id.sha256, err = checkHash(r.Header.Get("X-Artifact-Hash-Algorithm"), sum); err != nil {
			return id, err
		}
	}
	if id.size = r.ContentLength; id.size == unknownSize {
		id.size = s.sizes.get(r.owner(), id.sha256)
	}
	if id.size == unknownSize {
		return id, nil
	}
	return id, checkSize(id.size)
}

// part is a stretch of a build on its way into a cache.
type part struct {
	build buildID
	start int64
	body  io.Reader
	// lease is nil, or the lease whose host should get the build meanwhile.
	lease     *leasing.Lease
	requestID string
}

// receive stores a part where the rest of its build is, and returns how much of
// the build is there now. A whole one is promised to an install.
func (s *Service) receive(ctx context.Context, at holder, p part) (int64, error) {
	if at.remote() {
		return s.sendPart(ctx, at.url, p, routeParts)
	}
	file, err := s.cache.create(p.build)
	if err != nil {
		return 0, err
	}
	defer file.close()
	if received := file.received.Load(); p.start > received {
		return received, nil
	}
	if p.lease != nil {
		s.pushAhead(p.lease, p.build, p.requestID)
	}
	if err := file.fill(p.body, p.start); err != nil {
		return 0, err
	}
	received := file.received.Load()
	if received == p.build.size && !s.promiseHere(ctx, p.build, 1) {
		return 0, errNoUpload()
	}
	return received, nil
}

// receiveUnknown stores a build that came without its size or its hash.
func (s *Service) receiveUnknown(ctx context.Context, owner, claimedHash string, body io.Reader) (content, error) {
	file, err := s.cache.createUnknown(owner)
	if err != nil {
		return content{}, err
	}
	defer file.close()
	if err := file.fill(body, 0); err != nil {
		return content{}, err
	}
	if err := checkSize(file.received.Load()); err != nil {
		return content{}, err
	}
	found := content{hexSum(file.hash), file.received.Load()}
	if claimedHash != "" && claimedHash != found.sha256 {
		return content{}, errHashMismatch()
	}
	if err := s.cache.settle(file.build, found); err != nil {
		return content{}, err
	}
	s.handOverIfStopping(ctx, buildID{owner, found})
	return found, nil
}

func readJSON(w http.ResponseWriter, r *request, into any) error {
	if err := json.UnmarshalRead(http.MaxBytesReader(w, r.Body, maxJSONBody), into); err != nil {
		return invalid("The body must be one JSON object of at most 64 KiB, with each key once and of the right type",
			"A preflight has sha256, fileName, sizeBytes and artifactType; a finalize has uploadId.")
	}
	return nil
}

// announcedSizes remembers recent preflights. A client's POST /upload names only
// a hash; with the size it can be refused at once, or reach its host meanwhile.
type announcedSizes struct {
	mu    sync.Mutex
	sizes map[[2]string]int64
}

func (a *announcedSizes) put(id buildID) {
	const most = 4096
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.sizes == nil || len(a.sizes) >= most {
		a.sizes = map[[2]string]int64{}
	}
	if id.size > 0 {
		a.sizes[[2]string{id.owner, id.sha256}] = id.size
	}
}

func (a *announcedSizes) get(owner, sum string) int64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	return cmp.Or(a.sizes[[2]string{owner, sum}], unknownSize)
}

func (a *announcedSizes) forget(id buildID) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.sizes, [2]string{id.owner, id.sha256})
}
