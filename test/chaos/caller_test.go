package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/device-relay/device-relay/test/harness"
)

// caller runs one job after another, as a careful script would: it repeats an
// allocate and a release until they are answered, and never repeats a command.
type caller struct {
	name    string
	client  harness.Client
	random  *rand.Rand
	history *history
}

func (c *caller) work(working context.Context, t *testing.T) {
	t.Helper()
	for n := 0; working.Err() == nil; n++ {
		j := &job{run: fmt.Sprintf("%s-job%d", c.name, n)}
		j.allocate.from = time.Now()
		reply, ok := c.insist(t, "lease.allocate", harness.Params{"tenantId": c.client.Tenant, "runId": j.run, "ttlMs": 600_000, "waitMs": 5000}, working)
		if !ok {
			return
		}
		j.allocate.to = time.Now()
		j.lease = c.client.LeaseIn(t, reply)
		for i, count := 0, 5+c.random.IntN(30); i < count && !j.lost && working.Err() == nil; i++ {
			c.command(t, j, fmt.Sprintf("%s-command%d.", j.run, i))
			time.Sleep(time.Duration(c.random.IntN(200)) * time.Millisecond)
		}
		j.release.from = time.Now()
		if _, ok = c.insist(t, "lease.release", harness.Params{"leaseId": j.lease.ID}, t.Context()); !ok {
			return
		}
		j.release.to = time.Now()
		c.history.add(j)
	}
}

// insist repeats a call until it succeeds. Once it is no longer wanted, it stops at
// the first refusal, after which the relay holds nothing for it.
func (c *caller) insist(t *testing.T, method string, params harness.Params, wanted context.Context) (harness.Reply, bool) { // wanted does not bound the requests
	t.Helper()
	for ; t.Context().Err() == nil && !t.Failed(); time.Sleep(100 * time.Millisecond) {
		reply, err := c.client.TryCall(t.Context(), method, params)
		switch {
		case unanswered(reply, err):
		case reply.Error == nil, method == "lease.release" && reply.Error.Code == "UNAUTHORIZED":
			return reply, true
		case reply.Error.Code == "DEVICE_IN_USE" && wanted.Err() != nil:
			return reply, false
		case reply.Error.Code == "UNAUTHORIZED" || reply.Error.Code == "INVALID_ARGS":
			t.Errorf("%s: %s", method, reply)
		}
	}
	return harness.Reply{}, false
}

// unanswered is a broken connection, or a load balancer's word of one.
func unanswered(reply harness.Reply, err error) bool {
	return err != nil || !strings.Contains(string(reply.Body), `"jsonrpc"`)
}

// command writes a text that no other command has to the device's clipboard.
func (c *caller) command(t *testing.T, j *job, text string) {
	t.Helper()
	sent := command{text: text, span: span{from: time.Now()}}
	reply, err := c.client.TryCall(t.Context(), "command", j.lease.Params("clipboard", "write", text))
	sent.to, sent.answer = time.Now(), fmt.Sprint(reply, err)
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		sent.outcome = turnedAway
		time.Sleep(500 * time.Millisecond) // or the job would spend all its commands on one outage
	case unanswered(reply, err):
		sent.outcome = unknown
	case reply.Error == nil:
		sent.outcome = answered
		c.history.answered.Add(1)
	case reply.Error.Code == "UNAUTHORIZED":
		sent.outcome, j.lost = unknown, true
	case reply.Error.Retriable:
		sent.outcome = turnedAway
	default:
		sent.outcome = unknown
	}
	j.commands = append(j.commands, sent)
}
