package call

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/simnet"
)

// scripted is a reply of a random size, pace and kind, given by a call's id.
func scripted(id string) (body []byte, piece int, pause time.Duration, stream bool) {
	seed, _ := strconv.ParseUint(id, 10, 64)
	random := rand.New(rand.NewPCG(seed, 1))
	body = text(seed, random.IntN(1<<random.IntN(20)))
	return body, 1 + len(body)/(1+random.IntN(8)), time.Duration(random.IntN(60)) * time.Millisecond, random.IntN(2) == 0
}

func TestWholeAnswersAndOneRunThroughRandomFaults(t *testing.T) {
	const callers, faults = 5, 30
	for seed := range 6 {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			simnet.Test(t, func(t *testing.T) {
				shape := simnet.Shape{Delay: time.Duration(seed%3) * 10 * time.Millisecond, BytesPerSecond: 2 << 20}
				r := newRig(t, shape, func(_ context.Context, c *protocol.Call, w *Writer) error {
					body, piece, pause, stream := scripted(c.ID)
					w.Start(200, stream)
					for chunk := range slices.Chunk(body, piece) {
						time.Sleep(pause)
						if _, err := w.Write(chunk); err != nil {
							return err
						}
					}
					return nil
				})
				ctx, stop := context.WithCancel(t.Context())
				var group sync.WaitGroup
				for caller := range callers {
					group.Go(func() {
						for i := 0; ctx.Err() == nil; i++ {
							r.checkScripted(strconv.Itoa(seed*1e6+i*callers+caller), i%6 == 5)
						}
					})
				}
				r.sabotage(faults, rand.New(rand.NewPCG(uint64(seed), 2)))
				stop()
				group.Wait()
				r.wantNothingKeptAfter(ResumeWindow + tombstoneLife + time.Minute)
				for id, runs := range r.runs {
					if runs > 1 {
						t.Errorf("%s ran %d times", id, runs)
					}
				}
			})
		})
	}
}

func (r *rig) checkScripted(id string, impatient bool) {
	ctx := r.t.Context()
	if impatient {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, 70*time.Millisecond)
		defer cancel()
	}
	got := <-r.start(ctx, protocol.Call{ID: id, Body: make([]byte, 2000)})
	if impatient && errors.Is(got.err, context.DeadlineExceeded) {
		return
	}
	want, _, _, _ := scripted(id)
	r.wantBody(got, want)
	r.wantRuns(id, 1)
}

func (r *rig) sabotage(faults int, random *rand.Rand) {
	defer r.network.CutAfter(0)
	for range faults {
		time.Sleep(time.Duration(random.IntN(500)) * time.Millisecond)
		switch random.IntN(12) {
		case 0:
			r.network.BlackHole()
			time.Sleep(13 * time.Second)
		case 1, 2, 3:
			r.network.Cut()
		default:
			r.network.CutAfter(1 + random.IntN(1<<random.IntN(18)))
		}
	}
}

func TestCallThatNeverArrivedIsStartedOnce(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		r := newRig(t, wan, answerAfter(0))
		time.Sleep(time.Second)
		r.network.BlackHole()
		r.wantBody(<-r.call("a"), []byte("a"))
		r.wantRuns("a", 1)
	})
}

func TestLongSilentCallOutlivesRepeatedOutages(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		r := newRig(t, wan, answerAfter(20*time.Minute))
		result := r.call("a")
		for range 4 {
			time.Sleep(time.Second)
			r.away(ResumeWindow - time.Minute)
		}
		r.wantBody(<-result, []byte("a"))
		r.wantRuns("a", 1)
	})
}

func TestOfflineHostIsARetriableError(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		r := newRig(t, wan, answerAfter(0))
		time.Sleep(time.Second)
		go r.away(OfflineWait + 5*time.Second)
		time.Sleep(time.Second)
		r.wantReason((<-r.call("a")).err, ReasonHostOffline)
		r.wantBody(<-r.call("b"), []byte("b"))
		r.wantRuns("a", 0)
	})
}

func TestAbandonedCallIsCancelledAndItsOutcomeUnknown(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		r := newRig(t, wan, answerAfter(time.Hour))
		result := r.call("a")
		time.Sleep(time.Second)
		r.away(ResumeWindow + time.Second)
		if r.server.running.Load() != 0 {
			t.Error("the command still runs")
		}
		r.wantReason((<-result).err, ReasonOutcomeUnknown)
		r.wantNothingKeptAfter(tombstoneLife + time.Minute)
		r.wantRuns("a", 1)
	})
}

func TestRestartedHostAgentIsNotAskedAgain(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		r := newRig(t, wan, answerAfter(time.Minute))
		result := r.call("a")
		time.Sleep(time.Second)
		defer r.server.Close()
		r.boot()
		r.network.Cut()
		r.wantReason((<-result).err, ReasonOutcomeUnknown)
		r.wantRuns("a", 1)
	})
}

func TestHangUpCancels(t *testing.T) {
	for _, outage := range []time.Duration{0, time.Minute} {
		simnet.Test(t, func(t *testing.T) {
			r := newRig(t, wan, answerAfter(time.Hour))
			ctx, hangUp := context.WithCancel(t.Context())
			result := r.start(ctx, protocol.Call{ID: "a"})
			time.Sleep(time.Second)
			if outage > 0 {
				go r.away(outage)
				time.Sleep(time.Second)
			}
			began := time.Now()
			hangUp()
			if err := (<-result).err; !errors.Is(err, context.Canceled) || time.Since(began) != 0 {
				t.Errorf("got %v after %v", err, time.Since(began))
			}
			r.wantRuns("a", 1)
			r.wantNothingKeptAfter(outage + 3*idleLife)
		})
	}
}

// An attempt may lie in a dead tunnel's buffers and reach the host after later ones.
func TestLateAttemptNeverRuns(t *testing.T) {
	start := func(attempt uint32) request { return request{kind: kindStart, attempt: attempt} }
	for name, test := range map[string]struct {
		earlier []request
		wait    time.Duration
		late    request
		runs    int
	}{
		"while the next runs":       {earlier: []request{start(2)}, late: start(1), runs: 1},
		"after the next has ended":  {earlier: []request{start(2), {kind: kindDone}}, wait: ResumeWindow, late: start(1), runs: 1},
		"after its cancel":          {earlier: []request{{kind: kindCancel, attempt: 2}}, wait: ResumeWindow, late: start(1)},
		"after the output has gone": {earlier: []request{start(1)}, wait: 2 * ResumeWindow, late: start(2), runs: 1},
		"past the end of the reply": {earlier: []request{start(1)}, late: request{kind: kindResume, attempt: 2, offset: 99}, runs: 1},
		"to resume an unknown call": {late: request{kind: kindResume, attempt: 2}},
	} {
		t.Run(name, func(t *testing.T) {
			simnet.Test(t, func(t *testing.T) {
				r := newRig(t, wan, answerAfter(0))
				send := func(requests ...request) (part, []byte) {
					stream, _, _ := r.open(t.Context(), "mac")
					defer stream.Close()
					for _, q := range requests {
						q.call.ID = "a"
						_ = q.write(stream)
						time.Sleep(time.Second)
					}
					var payload []byte
					_ = stream.SetReadDeadline(time.Now())
					answer, _ := readPart(stream, &payload)
					return answer, payload
				}
				send(test.earlier...)
				time.Sleep(test.wait)
				answer, payload := send(test.late)
				if answer.flags&flagFailed == 0 || string(payload) != string(encodeFailure(outcomeUnknown("its host no longer has the reply"))) {
					t.Errorf("got %+v, %s", answer, payload)
				}
				r.wantRuns("a", test.runs)
			})
		})
	}
}
