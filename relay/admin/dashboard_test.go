package admin

import (
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/test/harness"
)

// This relay is the real binary, under a base path, with a real host agent, daemon and client.
func TestAnAdminWatchesAndSteersARealJob(t *testing.T) {
	t.Parallel()
	address := harness.FreeAddr(t)
	base := "http://" + address + "/pool"
	relay := harness.StartRelay(t, harness.RelayConfig{Listen: address, Flags: []string{"--public-url", base}})
	b := openBrowser(t)
	b.signIn(t, base, "not-a-token")
	b.sees(t, ".problem", "token")
	b.signIn(t, base, relay.RoleToken(t, "admin"))
	b.sees(t, ".setup", "Add the first Mac", "--relay "+base)
	b.await(t, "document.cookie === '' && localStorage.length === 0")
	b.await(t, "window.neverReloaded = true")

	b.click(t, ".setup li button.primary")
	b.click(t, "dialog button.primary")
	b.sees(t, "dialog pre", "--join-token")
	command := strings.Fields(run(t, b, chromedp.Text(chromedp.CSS("dialog pre"))))
	b.do(t, chromedp.KeyEvent("\x1b"))
	relay.StartHost(t, harness.NewMac(t, harness.MacConfig{Android: 1}), harness.HostConfig{JoinToken: command[len(command)-1]})
	b.sees(t, ".tile", "Hosts", "of 1 ready")

	job := relay.NewJob(t, harness.JobConfig{})
	job.Connect(t, harness.Profile{Platform: "android"})
	job.Run(t, "open", "com.android.settings")
	b.sees(t, "tr", job.RunID, "acme", "mac1", "emulator-5554", "Active", "open")

	release := `button[aria-label="Release ` + job.RunID + `"]`
	b.do(t, chromedp.Focus(chromedp.CSS(release)), chromedp.KeyEvent("\r"))
	b.sees(t, "dialog", "Release this lease?", job.RunID)
	b.do(t, chromedp.KeyEvent("\r"))
	b.await(t, "!document.querySelector('dialog') && document.activeElement.matches(%q)", release)
	if len(relay.Leases(t)) != 1 {
		t.Fatal("Enter must cancel the confirmation")
	}
	b.click(t, release)
	b.click(t, "dialog button.danger")
	b.sees(t, "main", "No device is leased", "Lease ended")
	if failure := job.Try(t, "snapshot"); failure.Code == 0 || !strings.Contains(failure.Output(), "admin") {
		t.Errorf("the job was not told who ended its lease: %s", failure)
	}

	b.click(t, `.pages a[href="#/hosts"]`)
	b.click(t, `button[aria-label="Drain mac1"]`)
	b.sees(t, "tr", "mac1", "Draining", "0.21.36")
	relay.WaitHost(t, "mac1", "draining")

	relay.Stop(t)
	b.sees(t, ".banner", "does not answer")
	relay.Restart(t)
	relay.Admin(t, "hosts", "undrain", "mac1")
	b.sees(t, "tr", "mac1", "Ready")
	b.await(t, "window.neverReloaded && !document.querySelector('.banner')")

	b.click(t, `button[aria-label="Sign out"]`)
	b.sees(t, "h1", "Sign in")
	b.do(t, chromedp.Reload())
	b.sees(t, "h1", "Sign in")
}

func TestDashboardOnALargePool(t *testing.T) {
	t.Parallel()
	const markup = `<img src=x onerror=alert(1)>`
	p, b := newPool(t), openBrowser(t)
	p.join(t, simulators(2, "iPhone 16"), numbered("mac-", 1000)...)
	odd := phones("serial")
	odd.Labels, odd.Devices[0].Name = map[string]string{"owner": markup}, markup
	p.join(t, odd, markup)
	p.lease(t, "acme", markup, leasing.Selector{Platform: "android"})
	turnedAway := p.enqueue(t, "acme", "second", leasing.Selector{Platform: "android"})
	viewer, viewerID := p.issue(t, auth.Grant{Role: auth.RoleViewer, Note: markup})

	t.Run("a viewer sees names as text, and no controls", func(t *testing.T) {
		b.signIn(t, p.URL, viewer)
		for _, page := range []string{"overview", "hosts", "devices", "leases", "events", "tokens"} {
			b.visit(t, page)
			b.sees(t, "main", markup)
			b.await(t, "!document.querySelector('main img, main .actions, main .primary')")
		}
	})
	t.Run("search, filter and pages", func(t *testing.T) {
		b.visit(t, "hosts")
		b.sees(t, ".pager", "1–50 of 1,001")
		b.click(t, ".pager button:last-child")
		b.sees(t, "tbody", "mac-50", "mac-99")
		b.do(t, chromedp.KeyEvent("/"))
		b.await(t, "document.activeElement.select() ?? true") // the driver types the slash even though the page declines it
		b.do(t, chromedp.KeyEvent("mac-100"))
		b.await(t, "document.querySelectorAll('tbody tr').length === 2 && document.activeElement.value === 'mac-100'")
		ask[protocol.HostInfo](t, p, "PATCH /hosts/mac-1000", `{"drained":true}`)
		b.click(t, `.choices a[href*="draining"]`)
		b.await(t, "document.querySelector('tbody')?.innerText.trim().startsWith('mac-1000')")
	})
	t.Run("revoking the token signs the page out", func(t *testing.T) {
		ask[struct{}](t, p, "DELETE /tokens/"+viewerID, "")
		b.sees(t, ".gate", "Sign in", "revoked")
	})
	t.Run("an admin's forms", func(t *testing.T) {
		b.signIn(t, p.URL, p.admin)
		b.visit(t, "tenants")
		b.click(t, `button[aria-label="Edit acme"]`)
		b.do(t, chromedp.KeyEvent("3\t\t90\track\r"))
		b.sees(t, "dialog .problem", "key=value")
		b.do(t, chromedp.KeyEvent("=b\r"))
		b.sees(t, "tr", "acme", "3", "1h 30m", "rack=b")
		ask[protocol.TenantInfo](t, p, "PATCH /tenants/acme", `{"hosts":{}}`)

		b.visit(t, "tokens")
		b.click(t, ".title button")
		b.do(t, chromedp.KeyEvent("\tglobex\r"))
		b.sees(t, "dialog pre", "AGENT_DEVICE_DAEMON_AUTH_TOKEN=")
		b.click(t, "dialog button.primary")
		b.click(t, `button[aria-label="Revoke `+list[protocol.TokenInfo](t, p, "/tokens?q=globex")[0].ID+`"]`)
		b.click(t, "dialog button.danger")
		b.sees(t, "tr", "globex", "Revoked")
	})
	t.Run("ending a wait and removing a host", func(t *testing.T) {
		third := p.enqueue(t, "globex", "third", leasing.Selector{Platform: "android"})
		b.visit(t, "queue")
		b.click(t, `button[aria-label="End wait third"]`)
		b.click(t, "dialog button.danger")
		if err := <-third; err == nil {
			t.Error("the request was granted")
		}
		b.visit(t, "hosts?q=owner")
		b.sees(t, "tbody:has(> tr:only-child)", markup)
		b.click(t, `button[aria-label^="Remove"]`)
		b.sees(t, "dialog", markup, "ends 1 lease")
		b.click(t, "dialog button.danger")
		b.sees(t, "main", "Nothing matches")
		if err := <-turnedAway; err == nil {
			t.Error("a request for the removed host's device was granted")
		}
	})
}
