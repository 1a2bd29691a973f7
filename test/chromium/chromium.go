// Package chromium starts the browser in which the dashboard is tested and timed.
package chromium

import (
	"context"
	"os"

	"github.com/chromedp/chromedp"

	"github.com/device-relay/device-relay/test/harness"
)

// Open returns a headless tab, which reaches nothing but loopback. The browser ends with t.
func Open(t harness.T, program string) context.Context {
	t.Helper()
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(program), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-background-networking", true),
		chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-sync", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0))
	allocator, stopAllocator := chromedp.NewExecAllocator(context.Background(), options...)
	t.Cleanup(stopAllocator)
	tab, stop := chromedp.NewContext(allocator)
	t.Cleanup(stop)
	harness.Check(t, chromedp.Do(tab))
	return tab
}
