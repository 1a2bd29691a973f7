package files

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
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
	lease, letGo, err := s.holdLease(r)
	if err != nil {
		return nil, err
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

// holdLease holds the lease that an upload is for, if that is known. The upload
// outlives a lease that ends or moves: the build is its tenant's.
func (s *Service) holdLease(r *request) (lease *leasing.Lease, letGo func(), err error) {
	if lease, err = s.namedLease(r); err != nil {
		return nil, nil, err
	}
	if lease != nil {
		_, letGo, err = s.config.Broker.Use(r.Context(), lease, "")
		return lease, letGo, err
	}
	// The caller has not asked for this lease, so its end is no reason to refuse.
	if lease = s.ownLease(r); lease != nil {
		if _, letGo, err := s.config.Broker.Use(r.Context(), lease, ""); err == nil {
			return lease, letGo, nil
		}
	}
	return nil, func() {}, nil
}

// ownLease returns the only one of its token's leases that can be the caller's, or nil.
// To hold all of several would let a shared token's uploads keep dead jobs' devices.
func (s *Service) ownLease(r *request) *leasing.Lease {
	address := s.config.Auth.ClientAddr(r.Request).String()
	leases := slices.DeleteFunc(s.reachableLeases(r), func(lease *leasing.Lease) bool {
		return lease.TokenID != r.caller.TokenID || lease.KeptForAnotherAddress(address)
	})
	if len(leases) != 1 {
		return nil
	}
	return leases[0]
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
