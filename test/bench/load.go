package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/device-relay/device-relay/test/harness"
)

// load is a closed loop: each caller repeats its exchanges until a limit is reached.
type load struct {
	exchanges []exchange
	callers   int
	// fresh makes a new connection for each repeat, as each run of the CLI does.
	fresh bool
	// count limits each caller's repeats, and length their time. Either may be zero.
	count  int
	length time.Duration
	// pause comes before each repeat, and is not timed.
	pause time.Duration
}

// timings are sorted.
type timings []time.Duration

func (s timings) percentile(p float64) time.Duration { return s[int(p/100*float64(len(s)-1)+0.5)] }

type outcome struct {
	timings
	perSecond float64
	// cpu is the server's and the agent's, for one repeat.
	cpu time.Duration
}

func (r *rig) run(t harness.T, l load) outcome {
	callers := make([]client, cmp.Or(l.callers, 1))
	results, failures := make([]timings, len(callers)), make([]error, len(callers))
	each := func(f func(int, *client)) {
		var group sync.WaitGroup
		for i := range callers {
			group.Go(func() { f(i, &callers[i]) })
		}
		group.Wait()
	}
	defer each(func(_ int, c *client) { c.close() })
	each(func(i int, c *client) {
		if *c = r.client(); !l.fresh {
			failures[i] = c.do(r.tap())
		}
	})
	cpu, began := r.cpuTime(), time.Now()
	each(func(i int, c *client) {
		for failures[i] == nil && l.continues(len(results[i]), began) {
			time.Sleep(l.pause)
			results[i] = append(results[i], timed(func() { failures[i] = l.once(c) }))
		}
	})
	took, cpu := time.Since(began), r.cpuTime()-cpu
	if err := cmp.Or(failures...); err != nil {
		t.Fatalf("%s: %v", r.name, err)
	}
	all := slices.Concat(results...)
	slices.Sort(all)
	return outcome{all, float64(len(all)) / took.Seconds(), cpu / time.Duration(len(all))}
}

func (l load) continues(done int, began time.Time) bool {
	return done == 0 || (l.count == 0 || done < l.count) && (l.length == 0 || time.Since(began) < l.length)
}

func (l load) once(c *client) (err error) {
	for _, e := range l.exchanges {
		err = errors.Join(err, c.do(e))
	}
	if l.fresh {
		c.close()
	}
	return err
}

func only(e exchange) []exchange { return []exchange{e} }

// transfer records the speed of an install and of a download. where starts each row's name.
func (b *bench) transfer(t harness.T, r *rig, where string, size int64, goal string) {
	size = scaled(b, size)
	upload := newBuild(size)
	for _, way := range []struct {
		name string
		move func() error
	}{
		{"upload", func() error { return r.install(upload) }},
		{"download", func() error { return r.download(size, io.Discard) }},
	} {
		cpu, began := r.cpuTime(), time.Now()
		if err := way.move(); err != nil {
			t.Fatalf("%s, %s: %v", r.name, way.name, err)
		}
		name := fmt.Sprintf("%s: %s", where, way.name)
		b.record(measure{name + ", MB/s", true, goal}, r.name, float64(size)/1e6/time.Since(began).Seconds())
		if r.name != direct && r.link == nil {
			b.record(measure{name: name + ", CPU ms per GB"}, r.name, millis(r.cpuTime()-cpu)*1e9/float64(size))
		}
	}
}
