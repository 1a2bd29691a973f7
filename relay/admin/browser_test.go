package admin

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/device-relay/device-relay/test/chromium"
	"github.com/device-relay/device-relay/test/harness"
)

// browser is a tab of headless Chromium.
type browser struct{ ctx context.Context }

func openBrowser(t *testing.T) browser {
	t.Helper()
	var watching sync.WaitGroup
	t.Cleanup(watching.Wait) // runs once the browser has ended
	ctx := chromium.Open(t, harness.Need(t, "chromium"))
	console := chromedp.Console(ctx)
	watching.Go(func() {
		for message, err := range console {
			// Refused requests are logged too, and tests make some.
			if err == nil && message.Type != chromedp.ConsoleLog && !strings.HasPrefix(message.Text, "Failed to load resource") {
				t.Errorf("the page complains: %s", message.Text)
			}
		}
	})
	return browser{ctx}
}

func run[T any](t *testing.T, b browser, action chromedp.Action[T]) T {
	t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, harness.Patience)
	defer cancel()
	result, err := chromedp.Run(ctx, action)
	harness.Check(t, err)
	return result
}

func (b browser) do(t *testing.T, steps ...chromedp.Action[chromedp.Void]) {
	t.Helper()
	run(t, b, chromedp.Steps(steps...))
}

// await waits until a JavaScript condition holds.
func (b browser) await(t *testing.T, format string, args ...any) {
	t.Helper()
	condition := fmt.Sprintf(format, args...)
	for deadline := time.Now().Add(harness.Patience); !run(t, b, chromedp.Evaluate[bool]("!!("+condition+")")); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never true: %s\nThe page reads:\n%s", condition, b.text(t))
		}
	}
}

func (b browser) text(t *testing.T) string {
	t.Helper()
	return run(t, b, chromedp.Evaluate[string]("document.body.innerText"))
}

// sees waits until one element that the selector matches shows all of texts.
func (b browser) sees(t *testing.T, selector string, texts ...string) {
	t.Helper()
	condition := "true"
	for _, text := range texts {
		condition += " && e.innerText.includes(" + strconv.Quote(text) + ")"
	}
	b.await(t, "[...document.querySelectorAll(%q)].some(e => %s)", selector, condition)
}

func (b browser) click(t *testing.T, selector string) {
	t.Helper()
	b.sees(t, selector)
	b.do(t, chromedp.Click(chromedp.CSS(selector)))
}

// visit goes to a page of the dashboard without loading it anew.
func (b browser) visit(t *testing.T, page string) {
	t.Helper()
	b.await(t, "location.hash = %q", "#/"+page)
	name, _, _ := strings.Cut(page, "?")
	b.sees(t, fmt.Sprintf(`main[data-key=%s][aria-busy=false]`, name))
}

func (b browser) signIn(t *testing.T, url, token string) {
	t.Helper()
	b.do(t, chromedp.Navigate(url))
	b.click(t, "input[name=token]")
	b.await(t, "document.execCommand('insertText', false, %q)", token)
	b.do(t, chromedp.KeyEvent("\r"))
}
