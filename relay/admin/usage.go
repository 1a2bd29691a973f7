package admin

import (
	"math"
	"net/http"
	"slices"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store"
)

const defaultUsageDays = 30

func (s *Service) readUsage(c *call, step time.Duration, from, to time.Time) ([]store.Usage, error) {
	return s.config.Store.Usage(c.ctx, store.UsageQuery{Step: step, From: from, To: to, Leases: s.broker.Leases(), Now: s.broker.Now()})
}

func (c *call) day(name string, fallback time.Time) (time.Time, error) {
	if c.query.Get(name) == "" {
		return fallback, nil
	}
	day, err := time.Parse(time.DateOnly, c.query.Get(name))
	if err != nil {
		return day, invalid(name+" is not a day", "Write it like 2026-03-01.")
	}
	return day, nil
}

func (s *Service) usageRows(c *call) ([]protocol.UsageRow, error) {
	last, err := c.day("to", s.broker.Now().Truncate(store.Day))
	if err != nil {
		return nil, err
	}
	first, err := c.day("from", last.Add(-(defaultUsageDays-1)*store.Day))
	if err != nil {
		return nil, err
	}
	if first.After(last) {
		return nil, invalid("the first day is after the last", "Name a from that is not after to, which is today unless given.")
	}
	sums, err := s.readUsage(c, store.Day, first, last.Add(store.Day))
	var rows []protocol.UsageRow
	for _, u := range sums {
		if c.allows("tenant", u.Tenant) {
			rows = append(rows, protocol.UsageRow{
				Day: u.Start.Format(time.DateOnly), Tenant: u.Tenant, Leases: u.Leases, Unserved: u.Unserved,
				DeviceMinutes: rounded(u.Held.Minutes()), WaitSeconds: rounded(u.Waited.Seconds()),
				LongestWaitSeconds: rounded(u.LongestWait.Seconds()),
			})
		}
	}
	return rows, err
}

func rounded(figure float64) float64 { return math.Round(figure*1000) / 1000 }

func (s *Service) listUsage(c *call) error {
	l, err := c.listing()
	if err != nil {
		return err
	}
	rows, err := s.usageRows(c)
	if err != nil {
		return err
	}
	return c.reply(pageOf(l, slices.Values(rows), func(row protocol.UsageRow) string { return row.Day + row.Tenant }))
}

func (s *Service) usageCSV(c *call) error {
	rows, err := s.usageRows(c)
	if err != nil {
		return err
	}
	c.w.Header().Set("Content-Type", "text/csv; charset=utf-8")
	c.w.Header().Set("Content-Disposition", `attachment; filename="usage.csv"`)
	c.w.WriteHeader(http.StatusOK)
	_ = writeUsageCSV(c.w, rows) // fails only if the caller has gone
	return nil
}

func (s *Service) listActivity(c *call) error {
	var step time.Duration
	var points int
	switch c.query.Get("step") {
	case "minute":
		step, points = time.Minute, 60
	case "hour", "":
		step, points = time.Hour, 48
	case "day":
		step, points = store.Day, defaultUsageDays
	default:
		return invalid("step must be minute, hour or day", describedHint)
	}
	now := s.broker.Now().UTC()
	from := now.Truncate(step).Add(-time.Duration(points-1) * step)
	sums, err := s.readUsage(c, step, from, from.Add(time.Duration(points)*step))
	if err != nil {
		return err
	}
	totals := make([]store.Usage, points)
	for _, u := range sums {
		totals[u.Start.Sub(from)/step].Add(u)
	}
	page := protocol.Page[protocol.ActivityPoint]{Total: points}
	for i, u := range totals {
		start := from.Add(time.Duration(i) * step)
		page.Items = append(page.Items, protocol.ActivityPoint{
			Start: start, Leases: u.Leases, LongestWaitSeconds: rounded(u.LongestWait.Seconds()),
			DevicesInUse:    rounded(u.Held.Seconds() / max(min(step, now.Sub(start)).Seconds(), 1)),
			MeanWaitSeconds: rounded(u.Waited.Seconds() / float64(max(u.Leases+u.Unserved, 1))),
		})
	}
	return c.reply(page)
}
