package chaos

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/harness"
)

type span struct{ from, to time.Time }

func (s span) overlaps(other span) bool { return !s.from.After(other.to) && !other.from.After(s.to) }

type outcome string

const (
	answered outcome = "answered"
	// turnedAway is a refused connection or a retriable error, which promises that nothing ran.
	turnedAway outcome = "turned away"
	unknown    outcome = "unknown"
)

type command struct {
	span
	text, answer string
	outcome      outcome
}

// job is one lease as its caller saw it.
type job struct {
	run               string
	lease             harness.Lease
	allocate, release span
	commands          []command
	lost              bool
	// host and cause are from the relay's history.
	host, cause string
}

func (j *job) device() string {
	return j.host + "/" + j.lease.DeviceKey[strings.LastIndex(j.lease.DeviceKey, ":")+1:]
}

type injected struct {
	fault
	host string
	span
}

type history struct {
	faults   []injected // for the test's own goroutine
	answered atomic.Int64
	mu       sync.Mutex
	jobs     []*job
}

func (h *history) commandsAnswered() int { return int(h.answered.Load()) }

func (h *history) add(j *job) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.jobs = append(h.jobs, j)
}

// excused reports whether a fault that may do this much harm hit the job in a span.
func (h *history) excused(j *job, during span, least harm) bool {
	return slices.ContainsFunc(h.faults, func(f injected) bool {
		if f.harm == lostLease {
			// The job may notice only later.
			return f.host == j.host && f.overlaps(span{j.allocate.from, during.to})
		}
		return f.harm >= least && f.overlaps(during)
	})
}

func (p *pool) check(t *testing.T) {
	t.Helper()
	h := &p.history
	p.readEvents(t)
	ranOn := p.readDevices()
	outcomes, kinds, lost := map[outcome]int{}, map[string]int{}, 0
	for _, j := range h.jobs {
		if j.lost || j.cause != "released" {
			lost++
			if !h.excused(j, j.release, lostLease) {
				t.Errorf("%s lost its lease on %s (%s), though nothing died there", j.run, j.device(), j.cause)
			}
		}
		for _, c := range j.commands {
			outcomes[c.outcome]++
			if problem := h.judge(j, c, ranOn[c.text]); problem != "" {
				t.Errorf("%s %s; it ran on %v, and its caller got %s", c.text, problem, ranOn[c.text], c.answer)
			}
		}
	}
	if porcupine.CheckOperationsTimeout(oneHolderAtATime(), h.operations(), harness.Patience) != porcupine.Ok {
		t.Error("two leases held one device at once")
	}
	for _, f := range h.faults {
		kinds[f.name]++
	}
	t.Logf("seed %d: %d faults %v; %d leases, %d of them ended by a death on their host; commands %v", *seed, len(h.faults), kinds, len(h.jobs), lost, outcomes)
}

func (h *history) judge(j *job, c command, ranOn []string) string {
	switch {
	case len(ranOn) > 1:
		return "ran twice"
	case len(ranOn) == 1 && ranOn[0] != j.device():
		return "ran on another device than " + j.device()
	case c.outcome == answered && len(ranOn) == 0:
		return "was answered and never ran"
	case c.outcome == turnedAway && len(ranOn) > 0:
		return "ran, and its caller was told to repeat it"
	case c.outcome == unknown && !h.excused(j, c.span, lostReply):
		return "lost its answer, though no process died"
	}
	return ""
}

// readEvents finds each job's host, and why its lease ended.
func (p *pool) readEvents(t *testing.T) {
	t.Helper()
	granted, causes := map[string]protocol.EventInfo{}, map[string]string{}
	for _, event := range harness.AdminJSON[[]protocol.EventInfo](t, p.relays[0], "events", "--limit", "0") {
		switch event.Kind {
		case "lease.granted":
			if event.ID > granted[event.Run].ID {
				granted[event.Run] = event
			}
		case "lease.ended":
			causes[event.Lease] = event.Reason
		}
	}
	for _, j := range p.history.jobs {
		j.host, j.cause = granted[j.run].Host, causes[granted[j.run].Lease]
	}
}

// readDevices returns, for each command's text, every device that was sent it.
func (p *pool) readDevices() map[string][]string {
	written, ranOn := regexp.MustCompile(`-s (\S+) .*(c\d+-job\d+-command\d+\.)`), map[string][]string{}
	for _, host := range p.hosts {
		for _, call := range host.Calls("clipboard set") {
			if found := written.FindStringSubmatch(call); found != nil {
				ranOn[found[2]] = append(ranOn[found[2]], host.Name+"/"+found[1])
			}
		}
	}
	return ranOn
}

// step is one thing that a job did to a device.
type step struct{ verb, device, run string }

func (h *history) operations() (operations []porcupine.Operation) {
	for _, j := range h.jobs {
		add := func(verb string, s span) {
			operations = append(operations, porcupine.Operation{Input: step{verb, j.device(), j.run}, Call: s.from.UnixNano(), Return: s.to.UnixNano()})
		}
		add("take", j.allocate)
		lastHeld := j.allocate.from
		for _, c := range j.commands {
			if c.outcome == answered {
				add("use", c.span)
				lastHeld = c.from
			}
		}
		if j.cause == "released" {
			lastHeld = j.release.from
		}
		add("give", span{lastHeld, j.release.to})
	}
	return operations
}

// oneHolderAtATime models each device by the run that holds it.
func oneHolderAtATime() porcupine.Model {
	return porcupine.Model{
		Partition: func(operations []porcupine.Operation) [][]porcupine.Operation {
			byDevice := map[string][]porcupine.Operation{}
			for _, operation := range operations {
				s, _ := operation.Input.(step)
				byDevice[s.device] = append(byDevice[s.device], operation)
			}
			return slices.Collect(maps.Values(byDevice))
		},
		Init: func() any { return "" },
		Step: func(holder, input, _ any) (bool, any) {
			switch s, _ := input.(step); s.verb {
			case "take":
				return holder == "", s.run
			case "use":
				return holder == s.run, holder
			default:
				return holder == s.run, ""
			}
		},
	}
}

func TestTheCheckerCatchesADoubleGrant(t *testing.T) {
	at := func(from, to int64) span { return span{time.Unix(from, 0), time.Unix(to, 0)} }
	for secondGrant, wantLegal := range map[int64]bool{3: false, 5: true} {
		var h history
		for i, times := range [][2]span{{at(1, 2), at(5, 6)}, {at(2, secondGrant), at(7, 8)}} {
			h.add(&job{run: fmt.Sprint(i), host: "mac", cause: "released", lease: harness.Lease{DeviceKey: "android:mobile:e1"}, allocate: times[0], release: times[1]})
		}
		if legal := porcupine.CheckOperations(oneHolderAtATime(), h.operations()); legal != wantLegal {
			t.Errorf("a second grant at %d, with the first released at 5: legal is %v", secondGrant, legal)
		}
	}
}
