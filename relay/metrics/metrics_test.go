package metrics

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/test/harness"
)

func scrape(t *testing.T, m *Metrics) string {
	t.Helper()
	response := httptest.NewRecorder()
	m.Handler(func() Pool {
		return Pool{Hosts: map[string]int{"ready": 3}, Waiting: 2, LongestWait: time.Minute, StoreUp: true}
	}).ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/metrics", nil))
	if response.Code != http.StatusOK {
		t.Fatalf("the scrape failed: %s", response.Body)
	}
	return response.Body.String()
}

func exercise(m *Metrics) *Metrics {
	m.Command("press", time.Second, false)
	m.Command("press", 2*time.Second, true)
	m.Bytes(Upload, 512)
	for _, event := range []leasing.Event{
		{Kind: leasing.EventLeaseGranted, Waited: 4 * time.Second},
		{Kind: leasing.EventLeaseEnded, Reason: "expired", Held: time.Minute},
		{Kind: leasing.EventRefused, Reason: "TOKEN_EXPIRED"},
		{Kind: leasing.EventHostOnline},
	} {
		m.Event(event)
	}
	return m
}

func TestCounts(t *testing.T) {
	text := scrape(t, exercise(New()))
	for _, line := range []string{
		`command_duration_seconds_sum{command="press"} 3`, `command_failures_total{command="press"} 1`,
		`bytes_total{direction="upload"} 512`, `lease_wait_seconds_sum 4`, `lease_held_seconds_sum 60`,
		`lease_ends_total{cause="expired"} 1`, `refusals_total{reason="TOKEN_EXPIRED"} 1`, `host_connects_total 1`,
		`hosts{state="ready"} 3`, `queue_length 2`, `queue_longest_wait_seconds 60`, `store_up 1`,
	} {
		if !strings.Contains(text, prefix+line+"\n") {
			t.Errorf("the scrape lacks %s", line)
		}
	}
	if text := scrape(t, exercise(nil)); strings.Contains(text, "press") {
		t.Errorf("nil metrics counted:\n%s", text)
	}
}

func TestLabelsAreBounded(t *testing.T) {
	m := New()
	m.Command("\xff", 0, false)
	for i := range 5 * maxLabelValues {
		m.Command(fmt.Sprint("command-", i), 0, false)
	}
	if series := strings.Count(scrape(t, m), "command_duration_seconds_count{"); series != maxLabelValues+1 {
		t.Errorf(`%d series, want %d and "other"`, series, maxLabelValues)
	}
}

func TestAlertRules(t *testing.T) {
	text := scrape(t, exercise(New()))
	rules, err := os.ReadFile("../../deploy/alerts.yaml")
	harness.Check(t, err)
	for _, name := range regexp.MustCompile(prefix+`\w+`).FindAllString(string(rules), -1) {
		if !strings.Contains(text, "# TYPE "+name+" ") {
			t.Errorf("a rule reads %s, which the relay does not export", name)
		}
	}
	for _, args := range [][]string{{"check", "metrics"}, {"check", "rules", "alerts.yaml"}, {"test", "rules", "alerts_test.yaml"}} {
		promtool := exec.CommandContext(t.Context(), harness.Need(t, "promtool"), args...)
		promtool.Dir, promtool.Stdin = "../../deploy", strings.NewReader(text)
		if output, err := promtool.CombinedOutput(); err != nil {
			t.Errorf("promtool %v: %v\n%s", args, err, output)
		}
	}
}
