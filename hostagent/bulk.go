package hostagent

import (
	"context"
	"errors"
	"io"
	"runtime"
	"runtime/debug"
	"sync"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
)

// keepBulk holds the bulk tunnel open while there is a lease, for as long as the
// calls tunnel lasts.
func (l *link) keepBulk(calls *tunnel.Session) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	calls.AfterEnd(cancel)
	retry := retrier{logger: l.logger.With("tunnel", "bulk")}
	for l.awaitLeases(ctx, true) {
		session, err := l.relay.dial(ctx, protocol.RouteBulk, l.enrolment.Load().Credential,
			tunnel.DialConfig{Lane: tunnel.Bulk, Beside: calls})
		if err != nil {
			retry.wait(ctx, protocol.AsError(err))
			continue
		}
		retry.reset()
		open, ended := context.WithCancel(ctx)
		var streams sync.WaitGroup
		streams.Go(func() {
			defer ended()
			for stream, err := session.Accept(); err == nil; stream, err = session.Accept() {
				streams.Go(func() { l.serveBulk(stream) })
			}
		})
		unneeded := l.awaitLeases(open, false)
		_ = session.Close()
		streams.Wait()
		if sleep(ctx, quickRetry/10) && unneeded && !l.leases.anyLive() {
			// An idle host allocates too little to collect its transfers' buffers for
			// many minutes. Pooled ones take two collections.
			runtime.GC()
			debug.FreeOSMemory()
		}
	}
}

// awaitLeases waits until there are live leases, or none, and reports whether
// that came before the end of ctx.
func (l *link) awaitLeases(ctx context.Context, some bool) bool {
	for ctx.Err() == nil {
		if l.leases.anyLive() == some {
			return true
		}
		select {
		case <-l.leases.liveChanged:
		case <-ctx.Done():
		}
	}
	return false
}

func (l *link) serveBulk(stream *tunnel.Stream) {
	defer stream.Close()
	var request protocol.BulkRequest
	_ = stream.SetReadDeadline(time.Now().Add(time.Minute))
	if stream.Receive(&request) != nil {
		return
	}
	_ = stream.SetReadDeadline(time.Time{})
	lease, err := l.leases.ready(request.Lease)
	if err != nil {
		l.refuse(stream, request, err)
		return
	}
	if l.config.Transferring != nil {
		defer l.config.Transferring()()
	}
	// Both the lease's end and the relay's hanging up stop whatever is waited for.
	ctx, cancel := context.WithCancel(lease.ctx)
	defer cancel()
	go func() {
		select {
		case <-stream.Done():
			cancel()
		case <-ctx.Done():
			_ = stream.Close()
		}
	}()
	switch {
	case request.Build != nil:
		l.receiveBuild(stream, request)
	case request.Download != nil:
		l.sendFile(ctx, stream, request, lease)
	case request.Bridge != nil:
		lease.bridge.Serve(ctx, stream, *request.Bridge)
	default:
		l.refuse(stream, request, &protocol.Error{
			Code: protocol.CodeUnsupported, Message: "The host does not know this kind of transfer",
			Hint: "Ask the pool's admin to upgrade the host agent.",
		})
	}
}

func (l *link) receiveBuild(stream *tunnel.Stream, request protocol.BulkRequest) {
	offer, asked := *request.Build, false
	err := l.builds.Receive(offer, stream, func(offset int64) error {
		asked = true
		return stream.Send(protocol.BulkReply{Offset: offset})
	})
	if err == nil {
		_ = stream.Send(protocol.BulkReply{Offset: offer.Size})
	} else if _, worded := errors.AsType[*protocol.Error](err); worded {
		l.refuse(stream, request, err)
		if asked {
			// The relay reads the refusal once it has sent everything, or gives up.
			_, _ = io.Copy(io.Discard, stream)
		}
	}
}

func (l *link) sendFile(ctx context.Context, stream *tunnel.Stream, request protocol.BulkRequest, lease *lease) {
	file, err := lease.forwarder.Open(ctx, *request.Download)
	if err != nil {
		l.refuse(stream, request, err)
		return
	}
	defer file.Close()
	if stream.Send(protocol.BulkReply{Size: file.Size, ContentType: file.ContentType, FileName: file.Name}) == nil {
		// The relay knows the size, and asks for the rest of a file that is cut short.
		_, _ = stream.ReadFrom(file)
	}
}

func (l *link) refuse(stream *tunnel.Stream, request protocol.BulkRequest, err error) {
	log := l.logger.Debug
	if request.Build != nil {
		log = l.logger.Warn
	}
	log("refused a transfer", "lease", request.Lease, "request", request.RequestID, "error", err)
	_ = stream.Send(protocol.BulkReply{Error: protocol.AsError(err)})
}
