package gateway

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/memory"
)

// Limits on one call.
const (
	// maxBody is the daemon's own limit, beyond which it drops the connection.
	maxBody = 1 << 20
	// maxRebuilt leaves a host room for what it adds.
	maxRebuilt = maxBody - 1<<10
	// maxDepth is several times that of a gesture in a batch.
	maxDepth = 64
	// maxLabel bounds a session's name and a request's id, which become file names.
	maxLabel = 200
	// maxReply bounds an answer or a progress line. A large snapshot has under 1 MiB.
	maxReply    = 16 << 20
	bodyTimeout = 30 * time.Second
	// maxWait bounds waitMs, and maxRetention how long a host keeps a downloaded build.
	maxWait      = time.Hour
	maxRetention = 24 * time.Hour
)

// Limits on what the calls in flight hold together, on one replica whose memory is ample.
const (
	maxTenantCommands = 512
	// maxTenantLeaseCalls is above the queue's own limit, which is the one to meet.
	maxTenantLeaseCalls = 16 << 10
	maxRequests         = 128 << 10
	// cappedRequests is as many as ample memory holds, and still above the queue's limit.
	cappedRequests = 32 << 10

	// Messages up to these sizes cost about as much as their connection, and are not counted.
	smallBody  = 16 << 10
	smallReply = 256 << 10

	maxTenantBodyBytes  = 32 << 20
	maxBodyBytes        = 128 << 20
	maxTenantReplyBytes = 48 << 20
	maxReplyBytes       = 192 << 20
	// A body with no good token in its headers may have one inside, or be a stranger's.
	maxAddressBodyBytes  = 8 << 20
	maxStrangerBodyBytes = 32 << 20
)

// budgets bound what the calls in flight hold.
type budgets struct {
	// commands and leaseCalls count requests apart, so that a tenant at its limit
	// of commands can still keep and release its leases.
	commands, leaseCalls *budget
	// These count the bytes of large messages.
	bodies, strangersBodies, replies *budget
}

func newBudgets(limit memory.Cap) budgets {
	// Under any cap the largest message still fits, and leaves room for another tenant's.
	fitted := func(perKey, total, largest int) *budget {
		return newBudget(limit.Fit(perKey, largest), limit.Fit(total, 2*largest))
	}
	requests := maxRequests
	if limit > 0 {
		requests = cappedRequests
	}
	return budgets{
		commands:        fitted(maxTenantCommands, requests, 1),
		leaseCalls:      fitted(maxTenantLeaseCalls, requests, 1),
		bodies:          fitted(maxTenantBodyBytes, maxBodyBytes, maxBody),
		strangersBodies: fitted(maxAddressBodyBytes, maxStrangerBodyBytes, maxBody),
		replies:         fitted(maxTenantReplyBytes, maxReplyBytes, maxReply),
	}
}

// budget shares out a resource, so that no one key can take all of it.
type budget struct {
	perKey, total int

	mu    sync.Mutex // guards the rest
	taken map[string]int
	sum   int
}

func newBudget(perKey, total int) *budget {
	return &budget{perKey: perKey, total: total, taken: map[string]int{}}
}

// share is one call's part of a budget.
type share struct {
	of   *budget
	key  string
	size int
}

// grow takes n more, if that much is left.
func (s *share) grow(n int) bool {
	b := s.of
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.taken[s.key]+n > b.perKey || b.sum+n > b.total {
		return false
	}
	b.taken[s.key] += n
	b.sum += n
	s.size += n
	return true
}

func (s *share) release() {
	if s.size == 0 {
		return
	}
	b := s.of
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sum -= s.size
	if b.taken[s.key] -= s.size; b.taken[s.key] == 0 {
		delete(b.taken, s.key)
	}
	s.size = 0
}

// receive reads the request's body. Memory is taken as the bytes arrive, so a
// sender who only announces a large body holds nothing.
func (x *exchange) receive() error {
	switch {
	case x.http.Method != http.MethodPost:
		return &protocol.Error{
			Status: http.StatusMethodNotAllowed, Code: protocol.CodeInvalidArgs, Reason: reasonBadEnvelope,
			Message: "Invalid Request: /rpc takes only POST", Hint: envelopeHint,
		}
	case x.http.ContentLength > maxBody:
		return errBodyTooLarge()
	}
	// The server lifts this at the end of the body. A writer without deadlines has no slow peer.
	_ = http.NewResponseController(x.out.w).SetReadDeadline(time.Now().Add(bodyTimeout))
	for {
		if len(x.body) == cap(x.body) {
			x.body = slices.Grow(x.body, max(len(x.body), 2<<10))
		}
		n, err := x.http.Body.Read(x.body[len(x.body):cap(x.body)])
		x.body = x.body[:len(x.body)+n]
		if len(x.body) > smallBody && x.bodyShare.of == nil {
			x.bodyShare = x.senderShare()
		}
		switch {
		case len(x.body) > maxBody:
			return errBodyTooLarge()
		case len(x.body) > smallBody && !x.bodyShare.grow(n):
			return errOverloaded("The relay is holding too many large requests", "Send fewer large scripts or batches at once.")
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return &protocol.Error{
				Status: http.StatusRequestTimeout, Code: protocol.CodeInvalidArgs, Reason: "BODY_INCOMPLETE", Retriable: true,
				Message: fmt.Sprintf("The request's body broke off, or did not arrive within %s", bodyTimeout), Hint: "Nothing was run. Send it again.",
			}
		}
	}
}

// senderShare keeps strangers from using up what tenants need, and tenants behind
// one address from sharing a limit.
func (x *exchange) senderShare() share {
	if sender, ok := x.config.Auth.Recognize(x.http); ok {
		return share{of: x.bodies, key: sender.UploadOwner()}
	}
	return share{of: x.strangersBodies, key: x.config.Auth.ClientAddr(x.http).String()}
}

func errBodyTooLarge() error {
	return &protocol.Error{
		Status: http.StatusRequestEntityTooLarge, Code: protocol.CodeInvalidArgs, Reason: "BODY_TOO_LARGE",
		Message: "The request is too large: the limit is 1 MiB", Hint: "Split the batch or the test suite. Builds are sent as uploads.",
	}
}

func errTooManyRequests(limit int) error {
	return errOverloaded(fmt.Sprintf("Too many requests are in flight: a tenant may have %d", limit), "Try again when some have been answered.")
}

func errOverloaded(message, hint string) error {
	return &protocol.Error{
		Status: http.StatusTooManyRequests, Code: protocol.CodeCommandFailed, Reason: "TOO_MANY_REQUESTS", Retriable: true,
		Message: message, Hint: "Nothing was run. " + hint,
	}
}
