package chaos

import (
	"flag"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/device-relay/device-relay/test/harness"
)

var (
	soakLeases   = flag.Int("leases", 12, "leases in the soak")
	soakCommands = flag.Int("commands", 1200, "commands in the soak")
)

// TestSoakLeavesResourcesFlat compares a pool after the first quarter of its work
// with the same pool after all of it.
func TestSoakLeavesResourcesFlat(t *testing.T) {
	t.Parallel()
	if _, err := os.Stat("/proc/self/fd"); err != nil {
		harness.Unavailable(t, "the soak reads processes from /proc")
	}
	p := harness.StartPool(t, harness.MacConfig{Android: 3})
	work(t, p, *soakLeases/4)
	early := measure(t, p)
	work(t, p, *soakLeases-*soakLeases/4)

	// Pooled streams and the bulk tunnel close some time after their last use.
	var late map[string]gauge
	var grown []string
	for deadline := time.Now().Add(harness.Patience); late == nil || (len(grown) > 0 && time.Now().Before(deadline)); time.Sleep(time.Second) {
		late, grown = measure(t, p), nil
		for name, g := range late {
			if g.value > early[name].value+g.slack {
				grown = append(grown, name)
			}
		}
	}
	for name, g := range late {
		t.Logf("%s: %d, then %d", name, early[name].value, g.value)
	}
	if len(grown) > 0 {
		t.Errorf("these grew: %v", grown)
	}
}

func work(t *testing.T, p *harness.Pool, leases int) {
	t.Helper()
	client, jobs := p.Client(t, harness.DefaultTenant), make(chan struct{}, leases)
	for range leases {
		jobs <- struct{}{}
	}
	close(jobs)
	var callers sync.WaitGroup
	for range p.Hosts[0].Android {
		callers.Go(func() {
			for range jobs {
				lease := client.Allocate(t, nil)
				lease.Command(t, "clipboard", "write", "soak").OK(t)
				// This one reaches the daemon and stops there, so that the run is about our code.
				for range *soakCommands / *soakLeases - 1 {
					lease.Command(t, "session_list").OK(t)
				}
				lease.Release(t).OK(t)
			}
		})
	}
	callers.Wait()
	p.WaitIdle(t)
}

// gauge is a reading, and how much it may rise without that being a leak.
type gauge struct{ value, slack int64 }

func measure(t *testing.T, p *harness.Pool) map[string]gauge {
	t.Helper()
	host, viewer := p.Hosts[0], p.Client(t, harness.DefaultTenant)
	viewer.Token = p.RoleToken(t, "viewer")
	metrics := string(viewer.Do(t, http.MethodGet, "/metrics", "").OK(t).Body)
	gauges := map[string]gauge{
		"relay goroutines": {number(t, metrics, `(?m)^go_goroutines (\d+)`), 4},
		"daemons":          {int64(len(host.Daemons())), 0},
		// The daemons' logs are kept on purpose, within a bound of their own.
		"host files, besides logs": {countFiles(t, host.StateDir), 0},
		"relay files":              {countFiles(t, p.DataDir), 0},
	}
	for name, pid := range map[string]int{"relay": p.PID(), "host agent": host.PID()} {
		descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
		harness.Check(t, err)
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		harness.Check(t, err)
		resident := number(t, string(status), `RssAnon:\s+(\d+) kB`)
		gauges[name+" descriptors"] = gauge{int64(len(descriptors)), 6}
		// The collector lets a heap double between its runs.
		gauges[name+" memory in KiB"] = gauge{resident, resident / 2}
	}
	return gauges
}

func number(t *testing.T, text, pattern string) int64 {
	t.Helper()
	found := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if found == nil {
		t.Fatalf("no %s in:\n%s", pattern, text)
	}
	value, err := strconv.ParseInt(found[1], 10, 64)
	harness.Check(t, err)
	return value
}

func countFiles(t *testing.T, dir string) (count int64) {
	t.Helper()
	harness.Check(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		if !strings.HasPrefix(path, filepath.Join(dir, "logs")) {
			count++
		}
		return nil
	}))
	return count
}
