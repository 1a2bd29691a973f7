// Package devices decides which devices a host offers, readies one for each
// lease and cleans it afterwards. It is the only caller of simctl, devicectl,
// avdmanager, emulator and adb.
//
// A host either shares devices that its owner names, or creates a simulator or
// emulator for each lease. Whatever must be undone is written to disk before it
// is done, and nothing is undone that is not written there.
package devices

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/device-relay/device-relay/protocol"
)

// The defaults of [Config]'s durations.
const (
	// DefaultBootTimeout is a backstop: the relay ends a lease that takes too long to start.
	DefaultBootTimeout = 15 * time.Minute
	DefaultIdleTimeout = time.Hour
	DefaultRetryDelay  = 5 * time.Second
	DefaultPollPeriod  = 2 * time.Second
)

// maxRetryDelay ends the doubling of Config.RetryDelay.
const maxRetryDelay = 5 * time.Minute

// Config says what a [Manager] offers.
type Config struct {
	Logger *slog.Logger
	// StateDir is the host agent's. The manager uses the folder "devices" in it.
	StateDir string
	// Share holds serials, UDIDs and AVD names, or "all". If it is set, nothing is created.
	Share []string
	// Env is the whole environment of the device tools, and says where they are.
	Env []string
	// Capacity is the most simulators and emulators leased at once. Zero means as
	// many as the cores and memory allow, or no limit with Share.
	Capacity int
	// ResetCommand is run by the shell after each lease.
	ResetCommand string
	// List returns the devices that agent-device sees. It is called only with Share.
	List func(context.Context) ([]protocol.Device, error)

	BootTimeout time.Duration
	// IdleTimeout is how long a warm device waits for a lease before it is discarded.
	IdleTimeout time.Duration
	// RetryDelay is the first pause after a failed cleaning or a failed warm boot.
	RetryDelay time.Duration
	// PollPeriod is the least time between two looks for plugged devices.
	PollPeriod time.Duration
}

// Leased is a device that is ready for a lease's daemon.
type Leased struct {
	// Device has the real serial or UDID, and the name that it was offered under.
	Device protocol.Device
	// CreatedName is what the tools, and so the daemon, call a created device.
	CreatedName string
	// Env is added to the daemon's environment.
	Env []string
}

// Manager looks after a host's devices. It is safe for concurrent use.
type Manager struct {
	config  Config
	tools   tools
	journal journal
	changed chan struct{}
	wake    chan struct{}
	relist  chan struct{}
	// scanned is closed once the devices have been looked for.
	scanned chan struct{}
	// background counts the boots and cleanings that no caller waits for.
	background sync.WaitGroup

	// mu guards what follows, and the fields of every slot.
	mu       sync.Mutex
	slots    []*slot
	draining bool
	// scanProblem says why the last scan found nothing.
	scanProblem string
	// shared is the last listing. bootedAVDs are offered by name for good, since
	// the relay knew them so before they had a serial.
	shared     []sharedDevice
	bootedAVDs map[string]bool
	// sorts is what can be created, the best first; demand says when each was last wanted.
	sorts       []sort
	demand      map[string]time.Time
	warmBackoff backoff
}

// New reads what an earlier run left. It touches no device.
func New(config Config) (*Manager, error) {
	config.BootTimeout = cmp.Or(config.BootTimeout, DefaultBootTimeout)
	config.IdleTimeout = cmp.Or(config.IdleTimeout, DefaultIdleTimeout)
	config.RetryDelay = cmp.Or(config.RetryDelay, DefaultRetryDelay)
	config.PollPeriod = cmp.Or(config.PollPeriod, DefaultPollPeriod)
	if config.Capacity == 0 && len(config.Share) == 0 {
		config.Capacity = machineCapacity()
	}
	dir, err := filepath.Abs(filepath.Join(config.StateDir, "devices"))
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return nil, fmt.Errorf("make the folder for device records: %w", err)
	}
	m := &Manager{
		config: config, tools: newTools(config.Env, dir), journal: journal(dir),
		changed: make(chan struct{}, 1), wake: make(chan struct{}, 1), relist: make(chan struct{}, 1),
		scanned:     make(chan struct{}),
		scanProblem: "it is still looking for devices",
		bootedAVDs:  map[string]bool{}, demand: map[string]time.Time{},
	}
	records, err := m.journal.load(config.Logger)
	if err != nil {
		return nil, err
	}
	for _, r := range records {
		// No lease holds a warm device, so nobody will release it.
		r.Released = r.Released || r.Handle == ""
		m.slots = append(m.slots, &slot{record: r, inherited: true})
		if r.AVD == r.Offer.ID {
			m.bootedAVDs[r.AVD] = true
		}
	}
	return m, nil
}

// Run keeps the offers current, keeps devices warm and retries failed cleanings
// until ctx ends. It then discards the warm devices. Leased ones wait for Release.
func (m *Manager) Run(ctx context.Context) error {
	m.background.Go(func() { m.watch(ctx) })
	for ctx.Err() == nil {
		next := m.tend(ctx)
		select {
		case <-ctx.Done():
		case <-m.wake:
		case <-time.After(time.Until(next)):
		}
	}
	m.SetDraining(true)
	m.tend(ctx)
	m.background.Wait()
	return nil
}

// tend starts the background work that is due, and returns when more will be.
func (m *Manager) tend(ctx context.Context) time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	next := m.keepWarm(now)
	for _, s := range m.slots {
		switch {
		case !s.Released || s.retrying:
		case s.backoff.until.After(now):
			next = earlier(next, s.backoff.until)
		default:
			s.retrying = true
			work := ctx
			if s.created() { // a simulator left running would outlive the host agent
				work = context.WithoutCancel(ctx)
			}
			m.background.Go(func() { _ = m.clean(work, s) }) // clean logs and records a failure
		}
	}
	return next
}

// Offers returns the host's devices and how many virtual ones may be leased at
// once (0 is no limit). If it has none to give, problem says why and what to do.
// Until the first scan has ended, problem says that.
func (m *Manager) Offers() (devices []protocol.Device, capacity int, problem string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.sharing() {
		return m.sharedOffers(), m.config.Capacity, m.scanProblem
	}
	return m.createdOffers()
}

// Changed receives a value after Offers may have changed. It is for one reader.
func (m *Manager) Changed() <-chan struct{} { return m.changed }

// Scanned is closed once the devices have first been looked for.
func (m *Manager) Scanned() <-chan struct{} { return m.scanned }

// SetDraining says whether leases have stopped coming, so that none need be kept warm.
func (m *Manager) SetDraining(draining bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.draining && !draining {
		m.demandDefaults(time.Now())
	}
	m.draining = draining
	signal(m.wake)
}

// Claims returns the leases that an earlier run left unreleased. Their devices
// stay out of the pool until Release is called for each.
func (m *Manager) Claims() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	var handles []string
	for _, s := range m.slots {
		if s.inherited && !s.Released {
			handles = append(handles, s.Handle)
		}
	}
	return handles
}

// Acquire readies the offered device for a lease, which may take minutes.
// Release must follow once it has returned, whether or not it succeeded.
func (m *Manager) Acquire(ctx context.Context, handle, offerID string) (Leased, error) {
	select {
	case <-m.scanned:
	case <-ctx.Done():
		return Leased{}, context.Cause(ctx)
	}
	if handle == "" || m.slotOf(handle) != nil {
		return Leased{}, errors.New("the lease has no handle, or has a device already")
	}
	ctx, cancel := m.bootContext(ctx)
	defer cancel()
	if m.sharing() {
		return m.acquireShared(ctx, handle, offerID)
	}
	return m.acquireCreated(ctx, handle, offerID)
}

// Release cleans a lease's device, and does nothing if the lease has none. After
// a failure the device's offer has a Problem, and Run tries again.
func (m *Manager) Release(ctx context.Context, handle string) error {
	s := m.slotOf(handle)
	if s == nil {
		return nil
	}
	return m.clean(ctx, s)
}

// Reverse lets an Android lease's apps reach a port of the host's loopback as
// their own localhost, until Release. A simulator shares that loopback anyway.
func (m *Manager) Reverse(ctx context.Context, handle string, port int) error {
	s := m.slotOf(handle)
	if s == nil {
		return errors.New("the lease has no device")
	}
	r := m.read(s)
	if r.Offer.Platform != protocol.PlatformAndroid {
		return nil
	}
	if !slices.Contains(r.Ports, port) {
		if err := m.write(s, func(r *record) { r.Ports = append(r.Ports, port) }); err != nil {
			return err
		}
	}
	_, err := m.tools.adb(ctx, r.DeviceID, "reverse", tcp(port), tcp(port))
	return err
}

func (m *Manager) sharing() bool { return len(m.config.Share) > 0 }

func (m *Manager) bootContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, m.config.BootTimeout,
		fmt.Errorf("the device did not boot within %s", m.config.BootTimeout))
}

// announce tells the host agent and Run that something changed.
func (m *Manager) announce() {
	signal(m.changed)
	signal(m.wake)
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}

// backoff spaces out the attempts at something that keeps failing.
type backoff struct {
	delay time.Duration
	until time.Time
}

func (b *backoff) fail(first time.Duration) {
	b.delay = max(first, min(2*b.delay, maxRetryDelay))
	b.until = time.Now().Add(b.delay)
}
