package call

import (
	"bytes"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/device-relay/device-relay/protocol"
)

func FuzzReadRequest(f *testing.F) {
	f.Add((&request{kind: kindAck, offset: 1 << 40}).append(nil)[4:])
	f.Add((&request{kind: kindStart, attempt: 1, call: protocol.Call{
		ID: "a", Lease: "b", Command: "install", Build: &protocol.BuildRef{Key: "c"}, Body: []byte("{}"),
	}}).append(nil)[4:])
	f.Fuzz(func(t *testing.T, frame []byte) {
		size := len(frame)
		q, err := readRequest(bytes.NewReader(append([]byte{byte(size >> 24), byte(size >> 16), byte(size >> 8), byte(size)}, frame...)))
		if err != nil {
			return
		}
		again, err := readRequest(bytes.NewReader(q.append(nil)))
		if diff := cmp.Diff(q, again, cmp.AllowUnexported(request{})); err != nil || diff != "" {
			t.Errorf("%v\n%s", err, diff)
		}
	})
}

func FuzzReadPart(f *testing.F) {
	f.Add(part{}.append(nil, nil, false))
	f.Add(part{status: 200, flags: flagEnd}.append(nil, []byte("{}"), false))
	f.Add(part{status: 500, flags: flagStream}.append(nil, text(1, 300), true))
	f.Add(part{status: 200}.append(nil, make([]byte, maxPart+1), true))
	f.Fuzz(func(t *testing.T, wire []byte) {
		var payload, again []byte
		p, err := readPart(bytes.NewReader(wire), &payload)
		if err != nil {
			return
		}
		if len(payload) > maxPart {
			t.Fatalf("a payload of %d bytes", len(payload))
		}
		p.flags &^= flagCompressed
		if _, err := readPart(bytes.NewReader(p.append(nil, payload, true)), &again); err != nil || !bytes.Equal(payload, again) {
			t.Errorf("%q came back as %q: %v", payload, again, err)
		}
	})
}
