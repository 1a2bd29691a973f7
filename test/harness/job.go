package harness

import (
	"cmp"
	"crypto/rand"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/go-json-experiment/json"
)

// DefaultTenant is whose jobs they are unless a test says otherwise.
const DefaultTenant = "acme"

// JobConfig says how a [Job] reaches its pool.
type JobConfig struct {
	Version Version
	// URL is the base URL; [Relay.NewJob] defaults it to the relay's.
	URL string
	// Tenant defaults to [DefaultTenant].
	Tenant string
	// Token is the caller's; [Relay.NewJob] defaults it to the tenant's usual one.
	Token string
	// Session is AGENT_DEVICE_SESSION. It defaults to "job"; [NoSession] leaves it unset.
	Session string
	// Env is added to the environment.
	Env []string
}

// NoSession is the [JobConfig] session of a caller that names none.
const NoSession = "-"

// Job is a sandbox with the real agent-device CLI and a fresh HOME. It starts
// with only the base URL, the token and the session name in its environment.
type Job struct {
	// Dir is its HOME and its working directory.
	Dir string
	// RunID is unique to the job, and the default for its profiles.
	RunID string
	// Env is the whole environment of its next command.
	Env []string

	config JobConfig
}

// NewJob makes a job that calls this relay.
func (r *Relay) NewJob(t T, config JobConfig) *Job {
	t.Helper()
	config.URL = cmp.Or(config.URL, r.URL)
	if config.Token == "" {
		config.Token = r.Token(t, cmp.Or(config.Tenant, DefaultTenant))
	}
	return NewJob(t, config)
}

// NewJob makes a job that calls config.URL, which may be a daemon's. t fails if
// the CLI starts a local daemon instead.
func NewJob(t T, config JobConfig) *Job {
	t.Helper()
	config.Tenant = cmp.Or(config.Tenant, DefaultTenant)
	j := &Job{Dir: TempDir(t), RunID: newRunID(), config: config}
	j.Env = append(Env(t, j.Dir), "AGENT_DEVICE_DAEMON_BASE_URL="+config.URL, "AGENT_DEVICE_DAEMON_AUTH_TOKEN="+config.Token)
	if config.Session != NoSession {
		j.Env = append(j.Env, "AGENT_DEVICE_SESSION="+cmp.Or(config.Session, "job"))
	}
	j.Env = slices.Concat(j.Env, config.Env)
	t.Cleanup(func() { j.forbidLocalDaemon(t) })
	return j
}

func newRunID() string { return "run-" + strings.ToLower(rand.Text()[:8]) }

func (j *Job) forbidLocalDaemon(t T) {
	info, err := os.ReadFile(j.Path(".agent-device/daemon.json"))
	if err != nil {
		return
	}
	t.Errorf("agent-device started a local daemon instead of calling %s", j.config.URL)
	var daemon struct {
		PID int `json:"pid"`
	}
	if json.Unmarshal(info, &daemon) == nil && daemon.PID > 0 {
		_ = syscall.Kill(daemon.PID, syscall.SIGKILL)
	}
}

// Command is one agent-device command line of this job.
func (j *Job) Command(t T, args ...string) Command {
	t.Helper()
	return Command{
		Name: "agent-device " + strings.Join(args[:min(len(args), 2)], " "),
		Args: append([]string{Node(t), AgentDevice(t, j.config.Version)}, args...),
		Env:  j.Env, Dir: j.Dir,
	}
}

// Run runs a command that must succeed, and returns stdout.
func (j *Job) Run(t T, args ...string) string {
	t.Helper()
	return succeeded(t, j.Command(t, args...).Name, j.Try(t, args...))
}

// Try runs a command that may fail.
func (j *Job) Try(t T, args ...string) Result { t.Helper(); return Exec(t, j.Command(t, args...)) }

// Start starts a command and does not wait for it.
func (j *Job) Start(t T, args ...string) *Process { t.Helper(); return Start(t, j.Command(t, args...)) }

// Fail runs a command with --json, and returns the error that it must report.
func (j *Job) Fail(t T, args ...string) Failure {
	t.Helper()
	result := j.Try(t, append(args, "--json")...)
	var report struct {
		Error *Failure `json:"error"`
	}
	if json.Unmarshal([]byte(result.Stdout), &report) != nil || report.Error == nil || result.Code == 0 {
		t.Fatalf("agent-device %v reported no error: %v", args, result)
	}
	return *report.Error
}

// Path is where a file of the job is.
func (j *Job) Path(name string) string { return filepath.Join(j.Dir, name) }

// Read returns a file of the job.
func (j *Job) Read(t T, name string) []byte {
	t.Helper()
	content, err := os.ReadFile(j.Path(name))
	Check(t, err)
	return content
}

// Write gives the job a file, and returns its path.
func (j *Job) Write(t T, name, content string) string {
	t.Helper()
	Check(t, os.WriteFile(j.Path(name), []byte(content), 0o644))
	return j.Path(name)
}

// Profile is a --remote-config file. The first four fields default to the job's
// own and to tenant isolation.
type Profile struct {
	DaemonBaseURL    string `json:"daemonBaseUrl"`
	Tenant           string `json:"tenant"`
	RunID            string `json:"runId"`
	SessionIsolation string `json:"sessionIsolation"`
	Platform         string `json:"platform,omitzero"`
	// More has any other keys.
	More map[string]any `json:",embed"`
}

// WriteProfile writes agent-device.remote.json and returns its path.
func (j *Job) WriteProfile(t T, p Profile) string {
	t.Helper()
	p.DaemonBaseURL = cmp.Or(p.DaemonBaseURL, j.config.URL)
	p.Tenant = cmp.Or(p.Tenant, j.config.Tenant)
	p.RunID = cmp.Or(p.RunID, j.RunID)
	p.SessionIsolation = cmp.Or(p.SessionIsolation, "tenant")
	text, err := json.Marshal(p)
	Check(t, err)
	return j.Write(t, "agent-device.remote.json", string(text))
}

// Connect runs "connect --remote-config". The first device command takes the lease.
func (j *Job) Connect(t T, p Profile) {
	t.Helper()
	j.Run(t, "connect", "--remote-config", j.WriteProfile(t, p))
}

// ConnectProxy runs "connect proxy". The first open or install takes the lease.
func (j *Job) ConnectProxy(t T) {
	t.Helper()
	j.Run(t, "connect", "proxy", "--daemon-base-url", j.config.URL+"/agent-device")
}
