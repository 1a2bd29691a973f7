package devices

import (
	"context"
	"sync"
	"time"

	"github.com/tidwall/gjson"
)

const (
	// rescanPeriods is how many poll periods pass between scans that no probe asked for.
	rescanPeriods = 60
	// restFactor times a probe's duration is its rest, up to maxRestPeriods, so
	// that a costly tool is run less often than adb.
	restFactor     = 30
	maxRestPeriods = 5
)

// probe is a cheap question whose answer changes when the devices do.
type probe struct {
	ask func(context.Context) (string, error)

	// mu makes the looks take turns, and guards last.
	mu   sync.Mutex
	last string
}

// watch scans for devices until ctx ends. A listing by agent-device costs several
// calls for each device, so it is made only when a probe sees a change.
func (m *Manager) watch(ctx context.Context) {
	scan := m.scanSorts
	if m.sharing() {
		probes := []*probe{{ask: m.tools.probeADB}, {ask: m.tools.probeAVDs}, {ask: m.tools.probeSimulators}, {ask: m.tools.probeIPhones}}
		for _, p := range probes {
			m.background.Go(func() {
				for rest := m.config.PollPeriod; pause(ctx, rest); {
					rest = m.look(ctx, p)
				}
			})
		}
		scan = func(ctx context.Context) bool {
			m.catchUp(ctx, probes)
			return m.scanShared(ctx)
		}
	}
	scanned := sync.OnceFunc(func() { close(m.scanned) })
	retry := m.config.PollPeriod
	for ctx.Err() == nil {
		wait := rescanPeriods * m.config.PollPeriod
		if scan(ctx) {
			retry = m.config.PollPeriod
		} else {
			wait, retry = retry, min(retry*3/2, wait)
		}
		scanned()
		select {
		case <-ctx.Done():
		case <-m.relist:
		case <-time.After(wait):
		}
	}
}

// catchUp has every probe see what the coming listing will. Else a device that is
// listed and then removed between two looks would stay on offer. A probe that
// takes too long is not waited for, and asks for another listing if it must.
func (m *Manager) catchUp(ctx context.Context, probes []*probe) {
	done := make(chan struct{}, len(probes))
	for _, p := range probes {
		m.background.Go(func() {
			m.look(ctx, p)
			signal(done)
		})
	}
	patience, cancel := context.WithTimeout(ctx, m.config.PollPeriod)
	defer cancel()
	for range probes {
		select {
		case <-done:
		case <-patience.Done():
		}
	}
	select {
	case <-m.relist:
	default:
	}
}

// look asks for a scan if the probe's answer has changed, and returns how long it should rest.
func (m *Manager) look(ctx context.Context, p *probe) (rest time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, factsTimeout)
	defer cancel()
	p.mu.Lock()
	defer p.mu.Unlock()
	began, longest := time.Now(), maxRestPeriods*m.config.PollPeriod
	answer, err := p.ask(ctx)
	if answer != p.last {
		p.last = answer
		signal(m.relist)
	}
	if err != nil {
		return longest
	}
	return min(max(m.config.PollPeriod, restFactor*time.Since(began)), longest)
}

func (t tools) probeADB(ctx context.Context) (string, error) {
	return t.run(ctx, invocation{tool: "adb", args: []string{"devices"}})
}

func (t tools) probeAVDs(context.Context) (string, error) { return t.avdNames(), nil }

// probeSimulators leaves out the sizes and dates, which change all the time.
func (t tools) probeSimulators(ctx context.Context) (string, error) {
	output, err := t.simctl(ctx, "list", "devices", "-j")
	return gjson.Get(output, "devices.@values.@flatten.#.[udid,name,state,isAvailable]").Raw, err
}

func (t tools) probeIPhones(ctx context.Context) (string, error) {
	output, err := t.devicectl(ctx, "list", "devices")
	return gjson.Get(output, "result.devices.#.[identifier,connectionProperties.transportType,connectionProperties.pairingState]").Raw, err
}
