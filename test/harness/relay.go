package harness

import (
	"cmp"
	"net/http"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/go-json-experiment/json"
)

// RelayConfig says how to run a relay. The zero value is the default relay on a free port.
type RelayConfig struct {
	// Name labels its logs.
	Name string
	// Flags are added to "serve".
	Flags []string
	// Env is added to the environment of the relay and of admin commands.
	Env []string
	// Listen is the address, for flags that must name it. See [FreeAddr].
	Listen string
	// DataDir defaults to a new directory.
	DataDir string
	// DatabaseURL selects PostgreSQL.
	DatabaseURL string
	// HTTP is the client for a relay that serves TLS.
	HTTP *http.Client
	// Wrap is a command that is given the relay's command line to run.
	Wrap []string
}

// Relay is a running "device-relay serve". It has the methods of [Process], and
// a Command that [Relay.Restart] uses.
type Relay struct {
	service
	// URL and Addr stay the same through restarts.
	URL, Addr string
	DataDir   string

	http     *http.Client
	adminEnv []string

	mu     sync.Mutex
	tokens map[string]string // by the flags that made them
}

// StartRelay starts a relay and waits until it is ready.
func StartRelay(t T, config RelayConfig) *Relay {
	t.Helper()
	home := TempDir(t)
	r := &Relay{
		DataDir: cmp.Or(config.DataDir, filepath.Join(home, "data")),
		http:    cmp.Or(config.HTTP, newHTTPClient(t)),
		tokens:  map[string]string{},
	}
	r.adminEnv = append(Env(t, home), "DEVICE_RELAY_DATA_DIR="+r.DataDir)
	if config.DatabaseURL != "" {
		r.adminEnv = append(r.adminEnv, "DEVICE_RELAY_DATABASE_URL="+config.DatabaseURL)
	}
	r.adminEnv = slices.Concat(r.adminEnv, config.Env)
	r.Command = Command{
		Name: cmp.Or(config.Name, "relay"),
		Args: slices.Concat(config.Wrap, []string{Binary(t), "serve"}, config.Flags),
		Env:  append(slices.Clone(r.adminEnv), "DEVICE_RELAY_LISTEN="+cmp.Or(config.Listen, "127.0.0.1:0")),
	}
	r.begin(t)
	r.URL = r.WaitFor(t, `Relay listening on (\S+)\n`)
	address, err := url.Parse(r.URL)
	Check(t, err)
	r.Addr = address.Host
	r.Command.Env = append(r.Command.Env, "DEVICE_RELAY_LISTEN="+r.Addr)
	r.waitReady(t)
	return r
}

// Restart stops the relay, if it is running, and starts it again on the same
// address and data.
func (r *Relay) Restart(t T) {
	t.Helper()
	r.rerun(t)
	r.waitReady(t)
}

func (r *Relay) waitReady(t T) {
	t.Helper()
	r.await(t, "become ready", func() bool {
		response, err := r.http.Get(r.URL + "/readyz")
		if err != nil {
			return false
		}
		defer response.Body.Close()
		return response.StatusCode == http.StatusOK
	})
}

// TryAdmin runs a device-relay command on the relay's own machine.
func (r *Relay) TryAdmin(t T, args ...string) Result {
	t.Helper()
	return Exec(t, r.AdminCommand(t, args...))
}

// AdminCommand is such a command, for [Start].
func (r *Relay) AdminCommand(t T, args ...string) Command {
	t.Helper()
	return Command{Args: append([]string{Binary(t)}, args...), Env: slices.Clone(r.adminEnv)}
}

// Admin is [Relay.TryAdmin] for a command that must succeed. It returns stdout.
func (r *Relay) Admin(t T, args ...string) string {
	t.Helper()
	return succeeded(t, "device-relay "+strings.Join(args, " "), r.TryAdmin(t, args...))
}

// AdminJSON runs an admin command with --json and decodes what it prints.
func AdminJSON[Reply any](t T, r *Relay, args ...string) (reply Reply) {
	t.Helper()
	Check(t, json.Unmarshal([]byte(r.Admin(t, append(args, "--json")...)), &reply))
	return reply
}

// NewToken runs "tokens create" with flags.
func (r *Relay) NewToken(t T, flags ...string) string {
	t.Helper()
	return strings.TrimSpace(r.Admin(t, append([]string{"tokens", "create"}, flags...)...))
}

// Token returns a tenant's token, the same one each time.
func (r *Relay) Token(t T, tenant string) string { t.Helper(); return r.kept(t, "--tenant="+tenant) }

// RoleToken returns a token of the role host, admin or viewer, the same one each time.
func (r *Relay) RoleToken(t T, role string) string { t.Helper(); return r.kept(t, "--role="+role) }

func (r *Relay) kept(t T, flag string) string {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.tokens[flag] == "" {
		r.tokens[flag] = r.NewToken(t, flag)
	}
	return r.tokens[flag]
}

// ListedHost is the part of a row of "hosts list" that most tests need.
type ListedHost struct {
	Name  string `json:"name"`
	State string `json:"state"`
}

// ListedLease is the part of a row of "leases list" that most tests need.
type ListedLease struct {
	// ID is the handle that "leases release" takes.
	ID     string `json:"id"`
	Tenant string `json:"tenant"`
	Run    string `json:"run"`
	Host   string `json:"host"`
	Device string `json:"device"`
}

// Leases returns the unfinished leases.
func (r *Relay) Leases(t T) []ListedLease {
	t.Helper()
	return AdminJSON[[]ListedLease](t, r, "leases", "list")
}

// WaitIdle waits until every lease has ended and its device is clean.
func (r *Relay) WaitIdle(t T) {
	t.Helper()
	Eventually(t, "every lease to finish", func() bool { return len(r.Leases(t)) == 0 })
}

// WaitHost waits until a host is ready, draining, unhealthy or offline.
func (r *Relay) WaitHost(t T, name, state string) {
	t.Helper()
	Eventually(t, name+" to be "+state, func() bool { return r.hostIs(t, name, state) })
}

func (r *Relay) hostIs(t T, name, state string) bool {
	t.Helper()
	return slices.Contains(AdminJSON[[]ListedHost](t, r, "hosts", "list"), ListedHost{Name: name, State: state})
}
