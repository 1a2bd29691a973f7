package admin

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/test/harness"
)

var screenshots = flag.String("screenshots", "", "a directory for pictures of the dashboard")

// TestDashboardFitsTheScreen walks an empty, a busy and a failing pool at two widths.
func TestDashboardFitsTheScreen(t *testing.T) {
	t.Parallel()
	p, b := newPool(t), openBrowser(t)
	look := func(scene, page, shows string) {
		t.Helper()
		if page != "" {
			b.visit(t, page)
		}
		b.sees(t, "body", shows)
		for _, width := range []int64{390, 1360} {
			b.do(t, chromedp.EmulateViewport(width, 860))
			const overflowing = `[document.documentElement, ...document.querySelectorAll('.scroll')].filter(e => e.scrollWidth > e.clientWidth).length`
			if run(t, b, chromedp.Evaluate[int](overflowing)) > 0 {
				t.Errorf("%s %s scrolls sideways at a width of %d", scene, page, width)
			}
			b.photograph(t, fmt.Sprintf("%s-%s-%d", scene, page, width))
		}
	}
	b.do(t, chromedp.Navigate(p.URL))
	look("gate", "", "Sign in")
	b.signIn(t, p.URL, p.admin)
	look("empty", "overview", "device-relay hostagent run --relay "+p.URL)

	macs := makeBusy(t, p)
	look("busy", "overview", "Wait for a device")
	for _, page := range [][2]string{
		{"devices", "iPhone 16"}, {"leases", "snapshot"}, {"queue", "Every matching device is in use"},
		{"tenants", "checkout"}, {"usage", "checkout"}, {"tokens", "nightly builds"},
	} {
		look("busy", page[0], page[1])
	}

	macs[1].hangUp(errors.New("its tunnel went silent: the machine is frozen, asleep or cut off"))
	broken := simulators(4, "iPhone 16")
	broken.Problem = "agent-device's daemon is not answering: exit status 1"
	p.join(t, broken, "studio-3")
	benched := phones("4B211FDAP000RT")
	benched.Devices[0].Problem = "benched after failures in a row: its daemon did not start"
	p.join(t, benched, "desk-lab")
	ask[protocol.HostInfo](t, p, "PATCH /hosts/mini-1", `{"drained":true}`)
	look("failing", "overview", "An admin drained it")
	look("failing", "hosts", "frozen, asleep")
	look("failing", "events", "Host offline")
	b.visit(t, "leases")
	b.click(t, `button[aria-label^="Release"]`)
	look("confirm", "", "Release this lease?")
}

func (b browser) photograph(t *testing.T, name string) {
	t.Helper()
	if *screenshots == "" {
		return
	}
	for _, theme := range []string{"dark", "light"} {
		b.await(t, "document.documentElement.dataset.theme = %q", theme)
		picture := run(t, b, chromedp.FullScreenshot(100))
		harness.Check(t, os.WriteFile(filepath.Join(*screenshots, name+"-"+theme+".png"), picture, 0o600))
	}
}

// makeBusy gives the pool hosts, leases, a queue and an hour of history. It returns the first hosts.
func makeBusy(t *testing.T, p *testPool) []*standInHost {
	tenants, random := []string{"checkout", "search", "payments"}, rand.New(rand.NewPCG(1, 2))
	var history []leasing.Event
	for second := -3600; second < 0; second += 9 {
		load := 0.6 + 0.4*math.Sin(float64(second)/620)
		at, held := time.Now().Add(time.Duration(second)*time.Second), time.Duration(load*(90+60*random.Float64()))*time.Second
		tenant, waited := tenants[random.IntN(5)%3], time.Duration(400+math.Pow(load, 4)*random.ExpFloat64()*9000)*time.Millisecond
		history = append(history,
			leasing.Event{At: at.Add(-held), Kind: leasing.EventLeaseGranted, Tenant: tenant, Waited: waited},
			leasing.Event{At: at, Kind: leasing.EventLeaseEnded, Tenant: tenant, Reason: string(leasing.CauseReleased), Held: held})
	}
	p.record(t, history...)
	for _, tenant := range tenants {
		p.issue(t, auth.Grant{Tenant: tenant, Note: "nightly builds"})
	}
	ask[protocol.TenantInfo](t, p, "PATCH /tenants/search", `{"maxLeases":8,"weight":2,"longestLeaseMs":7200000}`)
	mini, studio := simulators(2, "iPhone 16", "iPad Air"), simulators(4, "iPhone 16", "iPad Air", "iPhone 16 Pro")
	mini.Labels, studio.Labels = map[string]string{"site": "berlin", "rack": "a"}, map[string]string{"site": "austin"}
	macs := p.join(t, mini, numbered("mini-", 4)...)
	p.join(t, studio, numbered("studio-", 2)...)
	p.join(t, phones("3A091FDJH00C4X", "3A091FDJH00D7K"), "phone-shelf")
	for i := range 11 {
		selector := leasing.Selector{Platform: "ios"}
		if i%5 == 1 {
			selector.Platform = "android"
		}
		lease := p.lease(t, tenants[i%3], fmt.Sprint("pr-", 4810+i*7), selector)
		_, done, err := p.Broker.Use(p.ctx, lease, []string{"snapshot", "press", "install", "screenshot"}[i%4])
		harness.Check(t, err)
		done()
	}
	p.enqueue(t, "search", "nightly-212", leasing.Selector{Platform: "android", Physical: true})
	p.enqueue(t, "payments", "pr-4902", leasing.Selector{Platform: "android", OS: ">=34"})
	return macs
}
