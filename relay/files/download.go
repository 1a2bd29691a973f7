package files

import (
	"cmp"
	"context"
	"errors"
	"io"
	"mime"
	"net/http"
	"strconv"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/relay/metrics"
	"github.com/device-relay/device-relay/relay/refusal"
)

// A download whose client stalls holds its file, or a window of the bulk tunnel,
// in the relay's memory. Large ones are counted apart, so that stalled recordings
// keep no screenshot waiting. A tenant may have a quarter of each number.
const (
	maxDownloads      = 256
	maxLargeDownloads = 32
	largeDownload     = 2 << 20

	maxListing = 1 << 20
	// maxName bounds each name that passes between a caller and a host.
	maxName = 1024
)

func (s *Service) getArtifact(w http.ResponseWriter, r *request) error {
	handle, id, ok := protocol.SplitRouted(r.PathValue("id"))
	if !ok || len(id) > maxName {
		return notFound("There is no such artifact", "Use an artifactId from a command's result, or from GET /artifacts.")
	}
	lease, err := s.routedLease(r, handle)
	if err != nil {
		return err
	}
	return s.download(w, r, lease, protocol.Download{ArtifactID: id})
}

func (s *Service) getDiagnostics(w http.ResponseWriter, r *request) (err error) {
	record := protocol.Diagnostics{Session: r.PathValue("session"), RequestID: r.PathValue("request")}
	if len(record.Session) > maxName || len(record.RequestID) > maxName {
		return notFound("There is no such record", "Use the session and requestId of an error's diagnosticsRecord.")
	}
	var lease *leasing.Lease
	if handle, session, ok := protocol.SplitRouted(record.Session); ok {
		record.Session = session
		lease, err = s.routedLease(r, handle)
	} else {
		lease, err = s.impliedLease(r)
	}
	if err != nil {
		return err
	}
	if lease == nil {
		return notFound("There is no such record: the caller has no active lease", "Fetch diagnostics before the lease ends.")
	}
	return s.download(w, r, lease, protocol.Download{Diagnostics: &record})
}

// listing is the body of GET /artifacts. Only the ids are ours to change.
type listing struct {
	Artifacts []struct {
		ID   string         `json:"id"`
		Rest jsontext.Value `json:",embed"`
	} `json:"artifacts"`
}

func (s *Service) listArtifacts(w http.ResponseWriter, r *request) error {
	lease, err := s.impliedLease(r)
	if err != nil {
		return err
	}
	var list listing
	if lease != nil {
		if list, err = s.fetchListing(r, lease); err != nil {
			return err
		}
	}
	protocol.WriteJSON(w, http.StatusOK, list)
	return nil
}

func (s *Service) fetchListing(r *request, lease *leasing.Lease) (list listing, err error) {
	ctx, done, err := s.config.Broker.Use(r.Context(), lease, "")
	if err != nil {
		return list, err
	}
	defer done()
	release, err := queue(ctx, s.downloads, lease.Tenant, "downloads")
	if err != nil {
		return list, err
	}
	defer release()
	request := protocol.BulkRequest{Lease: lease.Handle, RequestID: r.id, Download: &protocol.Download{Listing: true}}
	err = s.transfer(ctx, lease, &request, func(stream *tunnel.Stream, reply protocol.BulkReply) error {
		if reply.Size < 0 || reply.Size > maxListing {
			return errHostReply("a listing of more than 1 MiB")
		}
		body := make([]byte, reply.Size)
		if _, err := io.ReadFull(stream, body); err != nil {
			return err
		}
		if json.Unmarshal(body, &list) != nil {
			return errHostReply("a listing that cannot be read")
		}
		return nil
	})
	for i, artifact := range list.Artifacts {
		list.Artifacts[i].ID = protocol.Routed(lease.Handle, artifact.ID)
	}
	return list, err
}

// routedLease returns the lease that an id names. A lease header must agree with it.
func (s *Service) routedLease(r *request, handle string) (*leasing.Lease, error) {
	lease, err := s.namedLease(r)
	if err != nil {
		return nil, err
	}
	if lease == nil {
		routed, err := s.config.Broker.LeaseByHandle(r.Context(), handle)
		if err != nil {
			return nil, err
		}
		if lease, err = refusal.Lease(r.Context(), s.config.Broker, r.caller, routed.ID, ""); err != nil {
			return nil, err
		}
	}
	if lease.Handle != handle {
		return nil, &protocol.Error{
			Code: protocol.CodeUnauthorized, Reason: refusal.ReasonScopeMismatch,
			Message: "The file does not belong to this lease", Hint: "Fetch it under the lease that made it.",
		}
	}
	return lease, nil
}

// impliedLease returns the lease in the header, else the caller's only one, else nil.
func (s *Service) impliedLease(r *request) (*leasing.Lease, error) {
	if lease, err := s.namedLease(r); lease != nil || err != nil {
		return lease, err
	}
	leases := s.reachableLeases(r)
	switch {
	case len(leases) == 1:
		return leases[0], nil
	case len(leases) == 0 && r.caller.Tenant != "":
		return nil, nil
	}
	return nil, invalid("The request could mean several leases", "Name one in the x-agent-device-lease-id header.")
}

// download streams one of a lease's files to the caller.
func (s *Service) download(w http.ResponseWriter, r *request, lease *leasing.Lease, source protocol.Download) error {
	ctx, done, err := s.config.Broker.Use(r.Context(), lease, "")
	if err != nil {
		return err
	}
	defer done()
	d := &download{service: s, w: w, controller: http.NewResponseController(w), tenant: lease.Tenant, source: &source, size: unknownSize}
	if d.release, err = queue(ctx, s.downloads, lease.Tenant, "downloads"); err != nil {
		return err
	}
	defer func() { d.release() }()
	err = s.transfer(ctx, lease, &protocol.BulkRequest{Lease: lease.Handle, RequestID: r.id, Download: &source},
		func(stream *tunnel.Stream, reply protocol.BulkReply) error {
			if err := d.begin(ctx, stream, reply); err != nil || r.Method == http.MethodHead {
				return err
			}
			return d.copy(ctx, stream)
		})
	s.config.Metrics.Bytes(metrics.Download, source.Offset)
	if err != nil && d.size != unknownSize {
		s.config.Logger.Debug("a download broke off", "lease", lease.Handle, "request", r.id, "error", err)
		// The status has gone out; only a broken connection can tell the client now.
		panic(http.ErrAbortHandler)
	}
	return err
}

// download is the state that lasts through a download's attempts.
type download struct {
	service    *Service
	w          http.ResponseWriter
	controller *http.ResponseController
	tenant     string
	// source.Offset is how much the caller has got.
	source *protocol.Download
	// size is known once the response has begun.
	size int64
	// release frees the slot, which is a large download's if large is set.
	release func()
	large   bool
}

// errAskAgain is no [*protocol.Error], so the transfer is opened anew.
var errAskAgain = errors.New("the download waited for its turn")

// begin starts the response, or checks that a resumed file is still the same.
func (d *download) begin(ctx context.Context, stream *tunnel.Stream, reply protocol.BulkReply) error {
	if reply.Size < 0 || d.size != unknownSize && d.size != reply.Size {
		return errHostReply("a file that has changed")
	}
	if d.size != unknownSize {
		return nil
	}
	if reply.Size > largeDownload && !d.large {
		if err := d.enlarge(ctx, stream); err != nil {
			return err
		}
	}
	d.size = reply.Size
	describeFile(d.w.Header(), reply)
	return nil
}

// enlarge trades the slot for a large one. It does not wait with the stream open, which would fill up.
func (d *download) enlarge(ctx context.Context, stream *tunnel.Stream) error {
	d.release()
	d.release, d.large = func() {}, true
	if release, ok := d.service.largeDownloads.tryTake(d.tenant); ok {
		d.release = release
		return nil
	}
	_ = stream.Close() // nothing has been read
	release, err := queue(ctx, d.service.largeDownloads, d.tenant, "large downloads")
	if err == nil {
		d.release = release
	}
	return cmp.Or(err, errAskAgain)
}

func (d *download) copy(ctx context.Context, stream *tunnel.Stream) error {
	defer interruptWith(ctx, d.controller.SetWriteDeadline)()
	buffer := newBuffer(d.size)
	for d.source.Offset < d.size {
		n, readErr := stream.Read(buffer[:min(d.size-d.source.Offset, int64(len(buffer)))])
		_ = d.controller.SetWriteDeadline(time.Now().Add(stallTimeout)) // on a dead connection the write fails too
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if _, err := d.w.Write(buffer[:n]); err != nil {
			return temporary(http.StatusRequestTimeout, "DOWNLOAD_INTERRUPTED", "The client stopped reading", "Fetch the file again.")
		}
		if d.source.Offset += int64(n); readErr != nil && d.source.Offset < d.size {
			return readErr
		}
	}
	return nil
}

// describeFile sets a download's headers. A host chose the words, and the
// dashboard shares this origin, so a browser must never render the file.
func describeFile(header http.Header, reply protocol.BulkReply) {
	contentType, _, err := mime.ParseMediaType(reply.ContentType)
	if err != nil || len(contentType) > maxName {
		contentType = "application/octet-stream"
	}
	disposition := "attachment"
	if reply.FileName != "" && len(reply.FileName) <= maxName {
		disposition = mime.FormatMediaType(disposition, map[string]string{"filename": reply.FileName})
	}
	header.Set("Content-Type", contentType)
	header.Set("Content-Length", strconv.FormatInt(reply.Size, 10))
	header.Set("Content-Disposition", disposition)
	header.Set("Content-Security-Policy", "sandbox")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cache-Control", "no-store")
	header.Set("X-Accel-Buffering", "no")
}
