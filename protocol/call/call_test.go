package call

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/test/simnet"
)

func TestCallTakesOneRoundTripOnOneStream(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		sent := protocol.Call{
			Lease: "0123456789abcdef", Command: "install", Body: []byte(`{"é":1}`),
			Build: &protocol.BuildRef{Key: "k", FileName: "my app.apk", ArtifactType: "file"},
		}
		snapshot := text(1, 200_000)
		r := newRig(t, wan, func(_ context.Context, c *protocol.Call, w *Writer) error {
			if diff := cmp.Diff(&sent, c); diff != "" {
				t.Error(diff)
			}
			w.Start(418, false)
			_, err := w.Write(snapshot)
			return err
		})
		time.Sleep(time.Second)
		for i := range 5 {
			began := time.Now()
			sent.ID = strconv.Itoa(i)
			reply, err := r.client.Call(t.Context(), "mac", &sent)
			if err != nil || reply.Status != 418 || reply.Stream {
				t.Fatalf("got %+v, %v", reply, err)
			}
			var body strings.Builder
			_, err = io.Copy(&body, reply)
			_ = reply.Close()
			r.wantBody(outcome{[]byte(body.String()), err}, snapshot)
			if took := time.Since(began); took != 2*wan.Delay {
				t.Errorf("call %d took %v", i, took)
			}
		}
		if r.opened != 1 {
			t.Errorf("opened %d streams", r.opened)
		}
		r.wantNothingKeptAfter(3 * idleLife)
	})
}

func TestRemoteRepliesAreCompressed(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		snapshot := text(1, 200_000)
		r := newRig(t, simnet.Shape{Delay: wan.Delay, BytesPerSecond: 200_000}, func(_ context.Context, _ *protocol.Call, w *Writer) error {
			_, err := w.Write(snapshot)
			return err
		})
		time.Sleep(time.Second)
		began := time.Now()
		r.wantBody(<-r.call("a"), snapshot)
		if took := time.Since(began); took > 700*time.Millisecond {
			t.Errorf("a second's worth of text took %v", took)
		}
	})
}

func TestProgressArrivesAsItIsWritten(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		r := newRig(t, wan, func(_ context.Context, _ *protocol.Call, w *Writer) error {
			w.Start(200, true)
			for range 3 {
				time.Sleep(10 * time.Minute)
				_, _ = fmt.Fprintln(w, time.Now().UnixNano())
			}
			return &protocol.Error{Code: protocol.CodeCommandFailed, Reason: "DAEMON_DIED", Message: "it died"}
		})
		reply, err := r.client.Call(t.Context(), "mac", &protocol.Call{ID: "a"})
		if err != nil || !reply.Stream {
			t.Fatalf("got %+v, %v", reply, err)
		}
		defer reply.Close()
		lines, count := bufio.NewScanner(reply), 0
		for ; lines.Scan(); count++ {
			written, _ := strconv.ParseInt(lines.Text(), 10, 64)
			if age := time.Since(time.Unix(0, written)); age > wan.Delay+lineDelay {
				t.Errorf("a line took %v", age)
			}
		}
		if r.wantReason(lines.Err(), "DAEMON_DIED"); count != 3 {
			t.Errorf("got %d lines before the error", count)
		}
	})
}

func TestPrivateFailuresStayOnTheHost(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		r := newRig(t, wan, func(_ context.Context, c *protocol.Call, _ *Writer) error {
			if c.ID == "panic" {
				panic("/Users/ci/secret")
			}
			return errors.New("/Users/ci/secret")
		})
		for _, id := range []string{"panic", "error"} {
			err := (<-r.call(id)).err
			if r.wantReason(err, "INTERNAL"); strings.Contains(err.Error(), "secret") {
				t.Errorf("%s: %v", id, err)
			}
		}
	})
}

func TestOversizedCallIsRefusedUnsent(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		r := newRig(t, wan, answerAfter(0))
		r.wantReason((<-r.start(t.Context(), protocol.Call{ID: "a", Body: make([]byte, MaxBody+1)})).err, "BODY_TOO_LARGE")
		r.wantRuns("a", 0)
	})
}

func TestMoreCallsThanStreamsTakeTurns(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		r := newRig(t, wan, answerAfter(time.Second))
		var results []<-chan outcome
		for i := range 2 * tunnel.MaxStreams {
			results = append(results, r.call(strconv.Itoa(i)))
		}
		for i, result := range results {
			r.wantBody(<-result, []byte(strconv.Itoa(i)))
		}
		r.wantNothingKeptAfter(3 * idleLife)
	})
}

func TestStalledCallersHoldBoundedOutputAndStopNobody(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		large := text(1, 300_000)
		r := newRig(t, simnet.Shape{Delay: time.Microsecond}, func(_ context.Context, c *protocol.Call, w *Writer) error {
			_, err := w.Write(large)
			for err == nil && c.ID != "finite" {
				_, err = w.Write(large)
			}
			return err
		})
		time.Sleep(time.Second)
		const stalled = keepInAll/keepPerCall + 4
		var replies []*Reply
		for i := range stalled {
			reply, err := r.client.Call(t.Context(), "mac", &protocol.Call{ID: strconv.Itoa(i)})
			if err != nil {
				t.Fatal(err)
			}
			replies = append(replies, reply)
		}
		// With no tunnel to hold them back, the handlers fill all that they may.
		r.away(time.Second)
		if kept := r.server.kept.Load(); kept < keepInAll || kept > keepInAll+stalled*maxPart {
			t.Errorf("the host keeps %d bytes", kept)
		}
		r.wantBody(<-r.call("finite"), large)
		for _, reply := range replies {
			_ = reply.Close()
		}
		r.wantNothingKeptAfter(3 * idleLife)
	})
}

func TestMisbehavingHostFailsOnlyItsCall(t *testing.T) {
	for name, wire := range map[string][]byte{
		"a huge part":        {0, 0, 200, 0xff, 0xff, 0xff, 0xff},
		"a bomb":             part{status: 200}.append(nil, make([]byte, 8<<20), true),
		"a status to panic":  part{flags: flagEnd, status: 7}.append(nil, nil, false),
		"data and no status": part{}.append(nil, []byte("x"), false),
		"an empty error":     part{flags: flagFailed}.append(nil, []byte("{}"), false),
	} {
		t.Run(name, func(t *testing.T) {
			simnet.Test(t, func(t *testing.T) {
				r := newRig(t, wan, nil)
				r.locked(func() {
					r.serve = func(session *tunnel.Session) {
						for stream, err := session.Accept(); err == nil; stream, err = session.Accept() {
							_, _ = stream.Write(wire)
						}
					}
				})
				time.Sleep(time.Second)
				r.away(time.Second)
				r.wantReason((<-r.call("a")).err, ReasonOutcomeUnknown)
			})
		})
	}
}
