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

// watch scans for devices until ctx ends. A listing by agent-device costs several
// calls for each device, so it is made only when a cheap probe sees a change.
func (m *Manager) watch(ctx context.Context) {
	scan := m.scanSorts
	if m.sharing() {
		scan = m.scanShared
		var baselines sync.WaitGroup
		for _, probe := range []func(context.Context) (string, error){
			m.tools.probeADB, m.tools.probeAVDs, m.tools.probeSimulators, m.tools.probeIPhones,
		} {
			baselines.Add(1)
			m.background.Go(func() { m.poll(ctx, probe, baselines.Done) })
		}
		baselines.Wait()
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

// poll asks for a scan whenever probe's answer changes. It calls started once it has the first.
func (m *Manager) poll(ctx context.Context, probe func(context.Context) (string, error), started func()) {
	look := func() (string, time.Duration) {
		ctx, cancel := context.WithTimeout(ctx, factsTimeout)
		defer cancel()
		began, longest := time.Now(), maxRestPeriods*m.config.PollPeriod
		answer, err := probe(ctx)
		if err != nil {
			return "", longest
		}
		return answer, min(max(m.config.PollPeriod, restFactor*time.Since(began)), longest)
	}
	last, rest := look()
	started()
	for pause(ctx, rest) {
		var answer string
		if answer, rest = look(); answer != last {
			last = answer
			signal(m.relist)
		}
	}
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
