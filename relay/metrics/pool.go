package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// Pool is the state of the whole pool, which every replica reports alike.
type Pool struct {
	// Hosts, Devices and Leases are counts by state.
	Hosts, Devices, Leases map[string]int
	Waiting                int
	LongestWait            time.Duration
	Replicas               int
	// StoreUp is this replica's own view.
	StoreUp bool
}

// poolCollector reads the pool at each scrape, so that no gauge can drift from it.
type poolCollector func() Pool

// Describe names nothing, which spares reading the pool at registration.
func (poolCollector) Describe(chan<- *prometheus.Desc) {}

func (read poolCollector) Collect(out chan<- prometheus.Metric) {
	gauge := func(name, help string, value float64) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc(prefix+name, help, nil, nil), prometheus.GaugeValue, value)
	}
	byState := func(name, help string, counts map[string]int) {
		desc := prometheus.NewDesc(prefix+name, help, []string{"state"}, nil)
		for state, count := range counts {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(count), state)
		}
	}
	pool := read()
	byState("hosts", "Enrolled hosts.", pool.Hosts)
	byState("devices", "Devices that could be leased at once.", pool.Devices)
	byState("leases", "Leases that occupy a device.", pool.Leases)
	gauge("queue_length", "Requests that wait for a device.", float64(pool.Waiting))
	gauge("queue_longest_wait_seconds", "How long the oldest request in the queue has waited.", pool.LongestWait.Seconds())
	gauge("replicas", "Live replicas of the relay.", float64(pool.Replicas))
	up := 0.0
	if pool.StoreUp {
		up = 1
	}
	gauge("store_up", "Whether this replica's database answers.", up)
}
