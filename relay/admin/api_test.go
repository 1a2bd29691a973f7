package admin

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers/legacy"
	"github.com/google/go-cmp/cmp"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/test/harness"
)

func TestTheDescriptionMatchesTheServer(t *testing.T) {
	t.Parallel()
	p := newPool(t)
	makeBusy(t, p)[0].hangUp(errors.New("cut"))
	description, err := openapi3.NewLoader().LoadFromData([]byte(do(t, p.newRequest(t, "", "GET /openapi.yaml", "")).body))
	harness.Check(t, err)
	description.Servers[0].URL = p.URL + protocol.RouteAdmin
	router, err := legacy.NewRouter(description) // validates it too
	harness.Check(t, err)

	described, served, tried := map[string]bool{}, map[string]bool{}, map[string]bool{}
	for path, item := range description.Paths.Map() {
		for method := range item.Operations() {
			described[method+" "+path] = true
		}
	}
	for _, r := range New(p.Config).routes() {
		served[r.method+" "+r.path] = true
	}
	_, tokenID := p.issue(t, auth.Grant{AnyTenant: true})
	for _, c := range [][2]string{
		{"GET /openapi.yaml"}, {"POST /session", `{"token":"` + p.viewer + `"}`}, {"DELETE /session"}, {"GET /identity?tenant=search"},
		{"PATCH /hosts/mini-2", `{"drained":true,"reservedFor":"search"}`}, {"GET /hosts/mini-2"}, {"GET /status"},
		{"GET /hosts?limit=2&state=ready&q=mini"}, {"GET /devices"}, {"GET /leases?tenant=search"}, {"GET /queue"},
		{"PATCH /tenants/search", `{"maxLeases":9,"weight":3,"hosts":{"site":"berlin"},"longestLeaseMs":60000}`}, {"GET /tenants"},
		{"POST /tokens", `{"tenant":"acme","ttlMs":60000,"note":"a note"}`}, {"DELETE /tokens/" + tokenID}, {"GET /tokens"},
		{"DELETE /leases/" + p.Broker.Leases()[0].Handle}, {"DELETE /hosts/studio-1"},
		{"GET /events?limit=60&since=2020-01-01T00:00:00Z"}, {"GET /events/stream?after=3"}, {"GET /changes"},
		{"GET /usage?from=2020-01-01"}, {"GET /usage.csv"}, {"GET /activity?step=minute"}, {"GET /hosts/absent"},
	} {
		r := p.newRequest(t, p.admin, c[0], c[1])
		route, parameters, err := router.FindRoute(r)
		harness.Check(t, err)
		input := &openapi3filter.RequestValidationInput{Request: r, Route: route, PathParams: parameters, Options: &openapi3filter.Options{
			AuthenticationFunc: openapi3filter.NoopAuthenticationFunc, IncludeResponseStatus: true, SkipSettingDefaults: true,
		}}
		harness.Check(t, openapi3filter.ValidateRequest(p.ctx, input))
		got := do(t, r)
		if err := openapi3filter.ValidateResponse(p.ctx, &openapi3filter.ResponseValidationInput{
			RequestValidationInput: input, Status: got.status, Header: got.header, Body: io.NopCloser(strings.NewReader(got.body)), Options: input.Options,
		}); err != nil {
			t.Errorf("%s: %v", c[0], err)
		}
		if got.status < http.StatusMultipleChoices && !strings.Contains(got.body, `"items":[]`) {
			tried[r.Method+" "+route.Path] = true
		}
		for _, lease := range p.Broker.Leases() {
			if strings.Contains(got.body, lease.ID) {
				t.Errorf("%s shows a holder's lease id", c[0])
			}
		}
	}
	if diff := cmp.Diff(described, served) + cmp.Diff(described, tried); diff != "" {
		t.Errorf("the operations that are described, served and tried differ:\n%s", diff)
	}
}

func TestWhoMayDoWhat(t *testing.T) {
	t.Parallel()
	p := newPool(t)
	caller, _ := p.issue(t, auth.Grant{Tenant: "acme"})
	joiner, _ := p.issue(t, auth.Grant{Role: auth.RoleHost})
	lines := []string{"GET /metrics"}
	for _, r := range New(p.Config).routes() {
		if r.path != "/session" && r.path != "/openapi.yaml" {
			lines = append(lines, r.method+" "+strings.NewReplacer("{", "", "}", "").Replace(r.path))
		}
	}
	for _, line := range lines {
		for who, c := range map[string]struct {
			token string
			may   bool
		}{
			"nobody": {"", false}, "a host": {joiner, false}, "a tenant": {caller, line == "GET /identity"},
			"a viewer": {p.viewer, strings.HasPrefix(line, "GET")}, "an admin": {p.admin, true},
		} {
			status := do(t, p.newRequest(t, c.token, line, "{}")).status
			if refused := status == http.StatusUnauthorized || status == http.StatusForbidden; refused == c.may {
				t.Errorf("%s by %s: status %d", line, who, status)
			}
		}
	}
	harness.Eventually(t, "the history to name the viewer who was refused", func() bool {
		return len(list[protocol.EventInfo](t, p, "/events?kind=request.refused&q=viewer:+PATCH+"+auth.ReasonWrongRole)) > 0
	})
}

func TestTheCookieServesOnlyTheDashboardsOwnPage(t *testing.T) {
	t.Parallel()
	p := newPool(t)
	p.join(t, phones("a"), "mac")
	signIn := func(origin string) *http.Cookie {
		r := p.newRequest(t, "", "POST /session", `{"token":" `+p.admin+`\r\n"}`)
		r.Header.Set("Origin", origin)
		r.Header.Set("Sec-Fetch-Site", "same-origin")
		cookie, err := http.ParseSetCookie(do(t, r).header.Get("Set-Cookie"))
		harness.Check(t, err)
		return cookie
	}
	cookie := signIn("https://relay.example.com")
	if !cookie.HttpOnly || !cookie.Secure || cookie.SameSite != http.SameSiteStrictMode || signIn(p.URL).Secure {
		t.Errorf("the cookie's attributes are wrong: %+v", *cookie)
	}
	for _, c := range []struct {
		header, value string
		status        int
	}{
		{"Sec-Fetch-Site", "cross-site", http.StatusForbidden}, {"Sec-Fetch-Site", "same-site", http.StatusForbidden},
		{"Origin", "http://elsewhere.example", http.StatusForbidden}, {"Origin", p.URL, http.StatusOK},
	} {
		r := p.newRequest(t, "", "PATCH /hosts/mac", `{"drained":true}`)
		r.AddCookie(cookie)
		r.Header.Set(c.header, c.value)
		got := do(t, r)
		if host, _ := p.Broker.HostByName("mac"); got.status != c.status || host.Drained != (c.status == http.StatusOK) {
			t.Errorf("%s: %s got %d, and drained is %t", c.header, c.value, got.status, host.Drained)
		}
	}
}

func TestBadRequestsNameTheirFault(t *testing.T) {
	t.Parallel()
	p := newPool(t)
	p.join(t, phones("a"), "mac")
	for _, c := range [][3]string{
		{"GET /hosts?limit=1001", "", "from 1 to 1000"}, {"GET /hosts?state=asleep", "", "draining"},
		{"GET /hosts?cursor=!", "", "cursor"}, {"GET /events?cursor=YQ", "", "cursor"},
		{"GET /leases?q=" + strings.Repeat("a+", 17), "", "16 words"}, {"GET /devices?host=other", "", "no host named"},
		{"GET /events?since=today", "", "not a time"}, {"GET /events/stream?after=-1", "", "whole number"},
		{"GET /usage?from=1.2.2026", "", "not a day"}, {"GET /usage.csv?from=2026-02-02&to=2026-02-01", "", "after the last"},
		{"GET /activity?step=year", "", "minute, hour or day"}, {"PUT /hosts/mac", "", "no such operation"},
		{"DELETE /leases/0123", "", "no lease"}, {"DELETE /tokens/0123", "", "No token"},
		{"PATCH /hosts/mac", `{"drain":true}`, "/drain"}, {"PATCH /hosts/mac", `{"drained":true`, "not valid JSON"},
		{"PATCH /hosts/mac", `{"drained":true,"reservedFor":"a b"}`, "tenant"},
		{"PATCH /tenants/proxy", `{"weight":1}`, "proxy"}, {"PATCH /tenants/a", `{"weight":0}`, "weight"},
		{"PATCH /tenants/a", `{"maxLeases":-1}`, "most leases"}, {"PATCH /tenants/a", `{"hosts":{"a=b":"c"}}`, "label"},
		{"PATCH /tenants/a", `{"longestLeaseMs":9223372036854775807}`, "a year"},
		{"POST /tokens", `{"role":"replica"}`, "no role"}, {"POST /tokens", `{"role":"admin","ttlMs":18446744073710}`, "ten years"},
		{"POST /tokens", `{"note":"` + strings.Repeat("a", maxBody) + `"}`, "64 KiB"},
	} {
		got := do(t, p.newRequest(t, p.admin, c[0], c[1]))
		if got.status/100 != 4 || !strings.Contains(got.body, c[2]) || !strings.Contains(got.body, `"hint"`) {
			t.Errorf("%.50s %.50s: got %d %s, want a refusal with %q and a hint", c[0], c[1], got.status, got.body, c[2])
		}
	}
	if events := list[protocol.EventInfo](t, p, "/events?kind=host&q=admin:"); len(events) > 0 || len(p.Broker.Tenants()) > 0 {
		t.Errorf("a refused request changed something: %v %v", events, p.Broker.Tenants())
	}
}

// Whatever comes and goes between pages, an item that stays is listed exactly once.
func TestPagesMissAndRepeatNothing(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(7, 7))
	name := func() string { return fmt.Sprintf("%s%0*d", "mé-"[:random.IntN(5)], random.IntN(9), random.IntN(120)) }
	for range 200 {
		lasting, seen := map[string]bool{}, map[string]int{}
		for range 30 {
			lasting[name()] = true
		}
		for l := (listing{limit: 1 + random.IntN(9)}); ; {
			present := maps.Clone(lasting)
			present[name()], present[name()] = true, true
			page := pageOf(l, maps.Keys(present), func(name string) string { return sortKey(name) })
			for _, name := range page.Items {
				seen[name]++
			}
			if page.Next == "" {
				break
			}
			next, err := (&call{query: url.Values{"cursor": {page.Next}}}).listing()
			harness.Check(t, err)
			l.after = next.after
		}
		for name := range lasting {
			if seen[name] != 1 {
				t.Fatalf("%q was listed %d times", name, seen[name])
			}
		}
	}
	if sortKey("mac2") > sortKey("mac10") {
		t.Error("mac10 sorts before mac2")
	}
}

func TestDevicesAreCountedAndFolded(t *testing.T) {
	t.Parallel()
	p := newPool(t)
	macs := p.join(t, simulators(2, "iPhone", "iPad"), "mini-1", "mini-2", "mini-3")
	p.join(t, simulators(3, "iPhone", "iPad", "Watch"), "studio")
	shelf := phones("good", "held", "locked")
	shelf.Devices[2].Problem = "unauthorized"
	p.join(t, shelf, "shelf")
	p.lease(t, "acme", "one", leasing.Selector{ID: "held"})
	watch := p.lease(t, "acme", "two", leasing.Selector{Name: "Watch"})
	macs[2].hangUp(errors.New("frozen"))
	harness.Eventually(t, "mini-3 to be offline", func() bool { return len(list[protocol.HostInfo](t, p, "/hosts?state=offline")) == 1 })

	var got []string
	for _, d := range list[protocol.DeviceInfo](t, p, "/devices") {
		got = append(got, strings.Join(strings.Fields(fmt.Sprint(d.Host, " ", d.Hosts, " ", d.ID, " ", d.State, " ", d.Tenant, d.Reason)), " "))
	}
	if diff := cmp.Diff([]string{
		"shelf 1 good free", "shelf 1 held leased acme", "shelf 1 locked unavailable unauthorized", "studio 1 " + watch.DeviceID + " leased acme",
		"studio 1 sort-2 on-demand", "3 sort-1 on-demand", "3 sort-0 on-demand",
	}, got); diff != "" {
		t.Error(diff)
	}
	status := ask[protocol.PoolStatus](t, p, "GET /status", "")
	if want := (protocol.DeviceCounts{Free: 2 + 2 + 2 + 1, Leased: 2, Unavailable: 2 + 1}); status.Devices != want {
		t.Errorf("devices are %+v, want %+v", status.Devices, want)
	}
	if a := status.Attention; len(a) != 2 || a[0].Reason != "frozen" || a[1].Reason != "locked: unauthorized" {
		t.Errorf("these need attention: %+v", a)
	}
}

func TestUsageByDayAndForSpreadsheets(t *testing.T) {
	t.Parallel()
	p := newPool(t)
	day := time.Now().UTC().Truncate(store.Day).Add(-3 * store.Day)
	p.record(t,
		leasing.Event{At: day.Add(-time.Minute), Kind: leasing.EventLeaseGranted, Tenant: "-1.5", Waited: 2500 * time.Millisecond},
		leasing.Event{At: day.Add(30 * time.Second), Kind: leasing.EventLeaseEnded, Tenant: "-1.5", Held: 90 * time.Second})
	first, second := day.Add(-store.Day).Format(time.DateOnly), day.Format(time.DateOnly)
	want := "day,tenant,leases,device_minutes,wait_seconds,longest_wait_seconds,unserved\n" +
		first + ",'-1.5,1,1,2.5,2.5,0\n" + second + ",'-1.5,0,0.5,0,0,0\n"
	if got := do(t, p.newRequest(t, p.viewer, "GET /usage.csv", "")).body; got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
	if rows := list[protocol.UsageRow](t, p, "/usage?from="+second+"&to="+second); len(rows) != 1 || rows[0].DeviceMinutes != 0.5 {
		t.Errorf("one day's usage is %+v", rows)
	}
	p.join(t, phones("a"), "mac")
	p.lease(t, "acme", "running", leasing.Selector{})
	harness.Eventually(t, "the running lease to count", func() bool {
		rows := list[protocol.UsageRow](t, p, "/usage?tenant=acme")
		return len(rows) > 0 && rows[0].DeviceMinutes > 0
	})
}

// BenchmarkListings has hosts that each offer 100 sorts of device, and a lease on every fifth.
func BenchmarkListings(b *testing.B) {
	for _, size := range []int{10, 5000} {
		b.Run(fmt.Sprint(size, "-hosts"), func(b *testing.B) {
			p := newPool(b)
			p.join(b, simulators(4, numbered("iPhone ", 100)...), numbered("mac-", size)...)
			for i := range size / 5 {
				p.running.Go(func() {
					_, _, _ = p.Broker.Allocate(p.ctx, request("acme", fmt.Sprint(i), leasing.Selector{}), time.Hour)
				})
			}
			harness.Eventually(b, "the leases", func() bool { return ask[protocol.PoolStatus](b, p, "GET /status", "").Leases["active"] == size/5 })
			for _, path := range []string{"status", "hosts", "hosts?q=mac-49", "hosts?limit=1000", "devices", "leases", "activity?step=minute"} {
				b.Run(path, func(b *testing.B) {
					for b.Loop() {
						do(b, p.newRequest(b, p.viewer, "GET /"+path, ""))
					}
				})
			}
		})
	}
}
