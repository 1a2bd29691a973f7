package main

import (
	"context"
	"fmt"
	"os/exec"

	"github.com/chromedp/chromedp"

	"github.com/device-relay/device-relay/test/chromium"
	"github.com/device-relay/device-relay/test/harness"
)

// whenShown gives the milliseconds from the start of the navigation until a selector
// matches and the browser has drawn that frame.
const whenShown = `new Promise((resolve) => {
	const look = () => document.querySelector(%q) ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(look);
	requestAnimationFrame(look);
})`

// timeDashboard loads pages from nothing, in a browser that is running and signed in.
func (b *bench) timeDashboard(t harness.T, server *harness.Relay, pool string) {
	program, err := exec.LookPath("chromium")
	if err != nil {
		t.Logf("The dashboard is left out: %v", err)
		return
	}
	tab, cancel := context.WithTimeout(chromium.Open(t, program), harness.Patience)
	defer cancel()
	url := plainClient(t, server, harness.DefaultTenant).URL
	visit := func(page, script string) float64 {
		// Without the blank page, a change of fragment would load nothing anew.
		harness.Check(t, chromedp.Do(tab, chromedp.Navigate("about:blank"), chromedp.Navigate(url+"/#/"+page)))
		result, err := chromedp.Run(tab, chromedp.Evaluate[float64](script, chromedp.EvalAwaitPromise))
		harness.Check(t, err)
		return result
	}
	visit("", fmt.Sprintf(`import('./ui/api.js').then((api) => api.send('POST', '/session', { token: %q })).then(() => 0)`, server.RoleToken(t, "viewer")))
	for round := range 1 + 3*b.rounds {
		for _, page := range []struct{ name, rows string }{{"overview", ".feed li"}, {"hosts", "tbody tr"}, {"devices", "tbody tr"}} {
			// The first round meets a browser that is still starting.
			if took := visit(page.name, fmt.Sprintf(whenShown, page.rows)); round > 0 {
				b.record(measure{name: pool + ": the dashboard's " + page.name + " in a browser, ms"}, ours, took)
			}
		}
	}
}
