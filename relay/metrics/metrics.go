// Package metrics counts what one replica does, for Prometheus. No label holds a
// tenant, run, host or lease, so the number of series does not grow with the pool.
package metrics

import (
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/device-relay/device-relay/leasing"
)

// Direction says what kind of traffic [Metrics.Bytes] counts.
type Direction string

// The kinds of traffic.
const (
	Upload   Direction = "upload"
	Download Direction = "download"
	RPC      Direction = "rpc"
)

// Metrics holds a replica's counters. A nil *Metrics counts nothing.
type Metrics struct {
	registry *prometheus.Registry

	commands        *prometheus.HistogramVec
	commandFailures *prometheus.CounterVec
	commandNames    labelSet
	bytes           map[Direction]prometheus.Counter

	waits, holds                   prometheus.Histogram
	ends, refusals                 *prometheus.CounterVec
	refusalReasons                 labelSet
	connects, disconnects, benches prometheus.Counter
}

// New returns counters at zero, in a registry of their own.
func New() *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	auto := promauto.With(registry)
	counter := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Name: prefix + name, Help: help}
	}
	seconds := func(name, help string, buckets ...float64) prometheus.HistogramOpts {
		return prometheus.HistogramOpts{Name: prefix + name, Help: help, Buckets: buckets}
	}
	m := &Metrics{
		registry: registry,
		commands: auto.NewHistogramVec(seconds("command_duration_seconds", "Time from a command's arrival to its answer.",
			.005, .025, .1, .25, .5, 1, 2.5, 10, 30, 120), []string{"command"}),
		commandFailures: auto.NewCounterVec(counter("command_failures_total", "Commands that were answered with an error."), []string{"command"}),
		waits: auto.NewHistogram(seconds("lease_wait_seconds", "Time from a request to its grant.",
			.1, .5, 1, 2.5, 5, 15, 30, 60, 120, 300, 900)),
		holds: auto.NewHistogram(seconds("lease_held_seconds", "Time from a grant to the lease's end.",
			10, 60, 300, 900, 1800, 3600, 14400)),
		ends:        auto.NewCounterVec(counter("lease_ends_total", "Leases and waits that ended."), []string{"cause"}),
		refusals:    auto.NewCounterVec(counter("refusals_total", "Requests that the relay refused."), []string{"reason"}),
		connects:    auto.NewCounter(counter("host_connects_total", "Tunnels that hosts opened, first ones and reconnects.")),
		disconnects: auto.NewCounter(counter("host_disconnects_total", "Hosts that went offline.")),
		benches:     auto.NewCounter(counter("benches_total", "Hosts and devices taken out of the pool after failures in a row.")),
		bytes:       map[Direction]prometheus.Counter{},
	}
	bytes := auto.NewCounterVec(counter("bytes_total", "Bytes carried for callers."), []string{"direction"})
	for _, direction := range []Direction{Upload, Download, RPC} {
		m.bytes[direction] = bytes.WithLabelValues(string(direction))
	}
	// increase() misses the first step of a series that did not exist before it.
	for _, cause := range []leasing.Cause{leasing.CauseTimedOut, leasing.CauseHostLost, leasing.CauseHostFailed} {
		m.ends.WithLabelValues(string(cause))
	}
	return m
}

const prefix = "device_relay_"

// Command counts one answered command.
func (m *Metrics) Command(command string, took time.Duration, failed bool) {
	if m == nil {
		return
	}
	command = m.commandNames.admit(command)
	m.commands.WithLabelValues(command).Observe(took.Seconds())
	if failed {
		m.commandFailures.WithLabelValues(command).Inc()
	}
}

// Bytes counts n bytes of traffic.
func (m *Metrics) Bytes(direction Direction, n int64) {
	if m != nil && n > 0 {
		m.bytes[direction].Add(float64(n))
	}
}

// Event counts a line of history that this replica wrote.
func (m *Metrics) Event(event leasing.Event) {
	if m == nil {
		return
	}
	switch event.Kind {
	case leasing.EventLeaseGranted:
		m.waits.Observe(event.Waited.Seconds())
	case leasing.EventLeaseEnded:
		m.ends.WithLabelValues(event.Reason).Inc()
		if event.Held > 0 {
			m.holds.Observe(event.Held.Seconds())
		}
	case leasing.EventRefused:
		m.refusals.WithLabelValues(m.refusalReasons.admit(event.Reason)).Inc()
	case leasing.EventHostOnline:
		m.connects.Inc()
	case leasing.EventHostOffline:
		m.disconnects.Inc()
	case leasing.EventHostBenched:
		m.benches.Inc()
	default:
	}
}

// Handler serves the counters, and gauges of what pool returns at each scrape.
func (m *Metrics) Handler(pool func() Pool) http.Handler {
	gauges := prometheus.NewRegistry()
	gauges.MustRegister(poolCollector(pool))
	gatherers := prometheus.Gatherers{gauges}
	if m != nil {
		gatherers = append(gatherers, m.registry)
	}
	return promhttp.HandlerFor(gatherers, promhttp.HandlerOpts{})
}

// Limits of a labelSet, well above the commands and reasons that exist.
const (
	maxLabelValues = 200
	maxLabelLength = 64
)

// labelSet bounds the values of a label that a caller could influence.
type labelSet struct {
	mu   sync.Mutex
	seen map[string]string
}

// admit returns value, or "other" if the set has no room for it.
func (s *labelSet) admit(value string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if label, ok := s.seen[value]; ok {
		return label
	}
	if value == "" || len(value) > maxLabelLength || len(s.seen) >= maxLabelValues {
		return "other"
	}
	if s.seen == nil {
		s.seen = map[string]string{}
	}
	// The copy lets go of the request that value may be a slice of.
	value = strings.Clone(value)
	s.seen[value] = strings.ToValidUTF8(value, "?")
	return s.seen[value]
}
