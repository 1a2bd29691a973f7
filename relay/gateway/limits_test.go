package gateway

import (
	"testing"

	"github.com/device-relay/device-relay/protocol"
)

func TestUnreadAnswersShareABudget(t *testing.T) {
	g := New(Config{})
	// hold buffers an answer of size bytes, and reports whether there was room.
	hold := func(tenant string, size int) (*exchange, bool) {
		x := &exchange{Gateway: g, out: new(responder), replyShare: share{of: g.replies, key: tenant}}
		for len(x.reply) < size {
			if err := x.makeRoom(); err != nil {
				if refused := protocol.AsError(err); refused.Reason != "REPLY_TOO_LARGE" || refused.Retriable {
					t.Errorf("got %+v for a command that has run", refused)
				}
				x.recycle()
				return nil, false
			}
			x.reply = x.reply[:cap(x.reply)]
		}
		return x, true
	}
	const large = 2 * smallReply
	g.replies = newBudget(2*(large-smallReply), 3*(large-smallReply))
	first, _ := hold("acme", large)
	for i, step := range []struct {
		tenant string
		size   int
		fits   bool
	}{
		{"acme", large, true}, {"acme", large, false}, {"acme", smallReply, true},
		{"beta", large, true}, {"gamma", large, false}, {"gamma", smallReply, true},
	} {
		if _, fits := hold(step.tenant, step.size); fits != step.fits {
			t.Errorf("step %d, %+v: got %t", i, step, fits)
		}
	}
	first.recycle()
	if _, fits := hold("gamma", large); !fits {
		t.Error("an answer that was read still counts")
	}
}
