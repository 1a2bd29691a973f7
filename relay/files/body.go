package files

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/metrics"
)

// uploadBody is the body of an upload that has its slot and holds its lease.
type uploadBody struct {
	*watchedBody
	lease *leasing.Lease
	end   func()
}

func (s *Service) beginUpload(w http.ResponseWriter, r *request) (*uploadBody, error) {
	lease, err := s.namedLease(r)
	if err != nil {
		return nil, err
	}
	letGo := func() {}
	if lease != nil {
		// The upload outlives a lease that ends or moves: the build is its tenant's.
		if _, letGo, err = s.config.Broker.Use(r.Context(), lease, ""); err != nil {
			return nil, err
		}
	}
	release, err := queue(r.Context(), s.uploads, r.owner(), "uploads")
	if err != nil {
		letGo()
		return nil, err
	}
	body := watchBody(w, r.Request)
	return &uploadBody{body, lease, func() {
		body.stop()
		release()
		letGo()
		s.config.Metrics.Bytes(metrics.Upload, body.count)
	}}, nil
}

// watchedBody fails a read that waits for stallTimeout or outlasts its request's context.
type watchedBody struct {
	request    *http.Request
	controller *http.ResponseController
	stop       func()
	count      int64
}

func watchBody(w http.ResponseWriter, r *http.Request) *watchedBody {
	controller := http.NewResponseController(w)
	return &watchedBody{request: r, controller: controller, stop: interruptWith(r.Context(), controller.SetReadDeadline)}
}

func (b *watchedBody) Read(p []byte) (int, error) {
	_ = b.controller.SetReadDeadline(time.Now().Add(stallTimeout)) // on a dead connection the read fails too
	ctx := b.request.Context()
	if ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	n, err := b.request.Body.Read(p)
	b.count += int64(n)
	_, revoked := errors.AsType[*protocol.Error](context.Cause(ctx))
	switch {
	case err == nil || errors.Is(err, io.EOF):
		return n, err
	case revoked:
		return n, context.Cause(ctx)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return n, errBroken(fmt.Sprintf("sent nothing for %.0f s", stallTimeout.Seconds()))
	}
	return n, errBroken("broke off")
}

// interruptWith expires a deadline when ctx ends. It does not do so after stop has
// returned, when the response may no longer be touched.
func interruptWith(ctx context.Context, setDeadline func(time.Time) error) (stop func()) {
	done := make(chan struct{})
	cancel := context.AfterFunc(ctx, func() {
		defer close(done)
		_ = setDeadline(time.Now()) // it fails only on a connection that is dead already
	})
	return func() {
		if !cancel() {
			<-done
		}
	}
}
