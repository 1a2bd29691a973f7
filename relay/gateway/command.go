package gateway

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/call"
)

// execute sends a command to its lease's daemon, and answers with the reply.
func (x *exchange) execute(ctx context.Context, deadline time.Time) error {
	x.out.keepAlive(x.progress)
	if err := x.bind(ctx, deadline); err != nil {
		return err
	}
	if len(x.lease.Holds) > 0 && !x.observes() && len(x.lease.ActiveHolds(x.config.Broker.Now())) > 0 {
		return leasing.ErrHeld
	}
	held, done, err := x.config.Broker.Use(ctx, x.lease, x.command.Name)
	if err != nil {
		return err
	}
	status, envelope, err := x.forward(held)
	err = causeOf(held, err)
	done()
	if err != nil {
		return err
	}
	if x.command.Name == protocol.CommandClose && x.lease.EndsOnClose {
		return x.endOnClose(ctx, status, envelope)
	}
	x.out.finish(status, envelope)
	return nil
}

// bind moves the lease to the device that the command selects, and pins it there.
func (x *exchange) bind(ctx context.Context, deadline time.Time) error {
	if x.command.Is(protocol.Deviceless) || x.command.Name == protocol.CommandClose {
		return nil
	}
	wanted, err := x.wanted(x.lease.Used)
	if err != nil {
		return err
	}
	bound, err := x.config.Broker.Bind(ctx, x.lease, wanted, time.Until(deadline))
	if err == nil {
		x.lease = bound
	}
	return err
}

// forward passes on the progress of the command, and returns its checked answer.
func (x *exchange) forward(ctx context.Context) (status int, envelope []byte, err error) {
	guard := guard{lease: x.lease, signer: x.config.Auth, command: x.command}
	if path := x.askedPath(x.command.ArtifactField); path != nil {
		guard.asked = *path
	}
	x.body = x.rebuild(x.body[:0], x.lease.Handle, x.lease.Offer.Platform, x.id, guard.pathForHost())
	if len(x.body) > maxRebuilt {
		return 0, nil, errBodyTooLarge()
	}
	command := protocol.Call{ID: x.id, Lease: x.lease.Handle, Command: x.command.Name, Body: x.body}
	if x.upload != "" && x.command.Is(protocol.Installs) {
		if command.Build, err = x.config.Files.Deliver(ctx, x.caller, x.lease, x.upload, x.id); err != nil {
			return 0, nil, err
		}
	}
	x.forwarded = true
	reply, err := x.config.Hub.Call(ctx, x.lease.HostID, &command)
	if err != nil {
		return 0, nil, err
	}
	defer reply.Close()
	if envelope, err = x.collect(reply, &guard); err != nil {
		return 0, nil, err
	}
	if envelope, x.failed, err = guard.checkAnswer(envelope); err != nil {
		return 0, nil, err
	}
	if !x.failed {
		return http.StatusOK, envelope, nil
	}
	x.config.Logger.Info("a command failed on its host", "request", x.id, "command", x.command.Name, "lease", x.lease.Handle)
	if named, err := protocol.SetMember(envelope, x.id, "error", "data", "details", "relayRequestId"); err == nil {
		envelope = named
	}
	// Any other status would keep the envelope from the caller. A stream's is always 200.
	if status = reply.Status; status != http.StatusOK && (status < 400 || status > 599) {
		status = http.StatusInternalServerError
	}
	return status, envelope, nil
}

// collect reads a reply to its end. It passes each progress line on as soon as
// that is whole, and returns the envelope.
func (x *exchange) collect(reply *call.Reply, guard *guard) ([]byte, error) {
	x.replyShare = share{of: x.replies, key: x.lease.Tenant}
	for {
		if err := x.makeRoom(); err != nil {
			return nil, err
		}
		seen := len(x.reply)
		n, err := reply.Read(x.reply[seen:cap(x.reply)])
		x.reply = x.reply[:seen+n]
		ended := errors.Is(err, io.EOF)
		if err != nil && !ended {
			return nil, err
		}
		if !reply.Stream {
			if ended {
				return x.reply, nil
			}
			continue
		}
		whole := len(x.reply)
		if !ended {
			if whole = bytes.LastIndexByte(x.reply[seen:], '\n') + 1; whole == 0 {
				continue
			}
			whole += seen
		}
		envelope, err := x.passLines(x.reply[:whole], guard)
		switch {
		case err != nil:
			return nil, err
		case envelope != nil:
			// Hanging up before the end, which comes with or just after this, would cost a stream.
			_, _ = reply.WriteTo(io.Discard)
			return envelope, nil
		case ended:
			return nil, errHostReply("it ended without an answer")
		}
		x.reply = x.reply[:copy(x.reply, x.reply[whole:])]
	}
}

// passLines sends progress lines on, up to the one with the envelope, which it
// returns. Lines that came together leave together.
func (x *exchange) passLines(lines []byte, guard *guard) (envelope []byte, err error) {
	x.body = x.body[:0]
	for line := range bytes.Lines(lines) {
		var progress []byte
		if progress, envelope, err = guard.checkLine(bytes.TrimSpace(line)); err != nil || envelope != nil {
			break
		}
		if progress != nil && x.progress {
			x.body = append(append(x.body, progress...), '\n')
		}
	}
	if err == nil && len(x.body) > 0 {
		err = x.out.sendLines(x.body)
	}
	return envelope, err
}

// makeRoom grows a full reply buffer, within the limits.
func (x *exchange) makeRoom() error {
	size := len(x.reply)
	if size < cap(x.reply) {
		return nil
	}
	if size > maxReply {
		return errReplyLost(fmt.Sprintf("its answer is larger than %d MiB", maxReply>>20), "Ask for less, for example with snapshot -i or --scope.")
	}
	more := min(size, maxReply+1-size)
	switch {
	case size == 0:
		more = 16 << 10
	case size < smallReply:
		more = smallReply - size
	case !x.replyShare.grow(more):
		return errReplyLost("the relay is holding too many large answers", "Read answers promptly, and ask for fewer large ones at once.")
	}
	full := x.reply
	x.reply = append(x.replyBuffers.take(size+more), full...)
	x.replyBuffers.put(full)
	return nil
}

func errReplyLost(cause, hint string) error {
	return &protocol.Error{
		Status: http.StatusBadGateway, Code: protocol.CodeCommandFailed, Reason: "REPLY_TOO_LARGE",
		Message: "The command ran, but " + cause, Hint: hint,
	}
}

type endedLease struct {
	LeaseID string `json:"leaseId"`
	Outcome string `json:"outcome"`
}

// endOnClose ends the lease, and says so in the answer to "close".
func (x *exchange) endOnClose(ctx context.Context, status int, envelope []byte) error {
	code := protocol.Code(gjson.GetBytes(envelope, "error.data.code").Str)
	if code == protocol.CodeInvalidArgs || code == protocol.CodeUnauthorized {
		x.out.finish(status, envelope) // nothing was closed
		return nil
	}
	if _, err := x.config.Broker.End(ctx, x.lease.Handle, leasing.CauseClosed, x.caller.Actor()); err != nil {
		return err
	}
	ended := []endedLease{{LeaseID: x.lease.ID, Outcome: "released"}}
	if code == protocol.CodeSessionNotFound {
		// A job that only installed, or failed to open, has no session but did have a device.
		x.failed = false
		return x.answer(struct {
			Session string       `json:"session"`
			Message string       `json:"message"`
			Ended   []endedLease `json:"endedLeases"`
		}{x.session, "Closed: " + x.session, ended})
	}
	path := []string{"result", "data", "endedLeases"}
	if x.failed {
		path = []string{"error", "data", "details", "endedLeases"}
	}
	envelope, err := protocol.SetMember(envelope, ended, path...)
	if err != nil {
		return errHostReply("its answer has the wrong shape")
	}
	x.out.finish(status, envelope)
	return nil
}
