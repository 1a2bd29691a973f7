package files

import (
	"context"
	"errors"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/call"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/relay/auth"
)

// maxPushes run at once, each with one buffer. Further ones wait their turn.
const maxPushes = 1024

// Deliver brings a caller's upload to the lease's host, and returns once the host has it.
func (s *Service) Deliver(ctx context.Context, caller auth.Principal, lease *leasing.Lease, upload, requestID string) (*protocol.BuildRef, error) {
	id, err := parseUploadID(upload)
	if err != nil {
		return nil, err
	}
	build := buildID{ownerOf(caller.UploadOwner()), id.content}
	// A holder that is lost on the way may have handed the build to another.
	for range 2 {
		holder := s.locate(ctx, build)
		if holder.received < build.size {
			return nil, errNoUpload()
		}
		if !holder.remote() {
			err = s.deliverHere(ctx, lease, build, requestID)
			break
		}
		if err = s.deliverThere(ctx, holder.url, lease, build, requestID); !hasReason(err, reasonPeerLost) {
			break
		}
	}
	if err != nil {
		return nil, err
	}
	return &protocol.BuildRef{Key: build.key(), FileName: id.fileName, ArtifactType: id.artifactType}, nil
}

func (s *Service) deliverHere(ctx context.Context, lease *leasing.Lease, id buildID, requestID string) error {
	file, err := s.cache.open(id)
	if err != nil {
		return err
	}
	defer file.close()
	release, ok := s.pushes.take(ctx, lease.HostID+id.key())
	if !ok {
		return context.Cause(ctx)
	}
	defer release()
	err = s.push(ctx, lease, file, requestID)
	if hasReason(err, reasonDamaged) {
		if !file.intact() {
			s.config.Logger.Warn("a cached build is damaged, and was removed", "request", requestID)
			s.cache.drop(file.build)
			return errNoUpload()
		}
		// The host had kept the start of an upload that failed its check here.
		err = s.push(ctx, lease, file, requestID)
	}
	if err == nil {
		s.cache.promise(id, -1)
	}
	return err
}

// pushAhead sends a build to the lease's host while it still arrives, unless it
// is on its way there already. The install makes up for any failure.
func (s *Service) pushAhead(lease *leasing.Lease, id buildID, requestID string) {
	s.starting.Lock()
	defer s.starting.Unlock()
	if s.background.Err() != nil {
		return
	}
	release, ok := s.pushes.tryTake(lease.HostID + id.key())
	if !ok {
		return
	}
	s.running.Go(func() {
		defer release()
		file, err := s.cache.open(id)
		if err != nil {
			return
		}
		defer file.close()
		ctx, stop := s.config.Broker.Watch(s.background, lease)
		defer stop()
		if err := s.push(ctx, lease, file, requestID); err != nil {
			s.config.Logger.Debug("an early push ended", "lease", lease.Handle, "request", requestID, "error", err)
		}
	})
}

// push sends the host what it lacks of a build.
func (s *Service) push(ctx context.Context, lease *leasing.Lease, file *buildFile, requestID string) error {
	offer := protocol.BulkRequest{Lease: lease.Handle, RequestID: requestID, Build: &protocol.BuildOffer{
		Key: file.id.key(), SHA256: file.id.sha256, Size: file.id.size,
	}}
	return s.transfer(ctx, lease, &offer, func(stream *tunnel.Stream, reply protocol.BulkReply) error {
		if reply.Offset == file.id.size {
			return nil
		}
		if reply.Offset < 0 || reply.Offset > file.id.size {
			return errHostReply("an impossible offset")
		}
		// The verdict is awaited meanwhile, since a host whose disk fills up gives it early.
		sending, cancel := context.WithCancel(ctx)
		sent := make(chan error, 1)
		go func() {
			err := file.send(sending, stream, reply.Offset)
			if isFinal(err) {
				_ = stream.Close() // wakes the wait for the verdict
			}
			sent <- err
		}()
		var verdict protocol.BulkReply
		err := stream.Receive(&verdict)
		cancel()
		_ = stream.Close() // wakes the sender
		if sendErr := <-sent; isFinal(sendErr) {
			return sendErr
		}
		if err == nil && verdict.Error != nil {
			return verdict.Error
		}
		return err
	})
}

// transfer opens a stream to the lease's host and runs move on it. After a cut it
// does so again, with whatever move has made of the request, for as long as ctx
// lasts. A [*protocol.Error] is an answer; any other error of move is a cut.
func (s *Service) transfer(ctx context.Context, lease *leasing.Lease, request *protocol.BulkRequest, move func(*tunnel.Stream, protocol.BulkReply) error) error {
	const firstPause, longestPause = 20 * time.Millisecond, time.Second
	begun := false
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		stream, reply, err := s.config.Hub.Bulk(ctx, lease.HostID, *request)
		// Once under way, a transfer waits for its host for as long as its lease does.
		resumes := begun && hasReason(err, call.ReasonHostOffline)
		if err == nil {
			begun = true
			err = move(stream, reply)
			resumes = !isFinal(err)
			_ = stream.Close() // the outcome is known
		}
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case !resumes:
			return err
		}
		s.config.Logger.Debug("resuming a transfer", "lease", lease.Handle, "request", request.RequestID, "error", err)
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func isFinal(err error) bool {
	_, ok := errors.AsType[*protocol.Error](err)
	return ok
}

func hasReason(err error, reason string) bool {
	known, ok := errors.AsType[*protocol.Error](err)
	return ok && known.Reason == reason
}
