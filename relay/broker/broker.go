// Package broker runs a [leasing.Pool] on a store. It is the only writer of lease
// and host state.
//
// Every replica keeps the whole pool in memory, twice. One goroutine owns the
// draft: under the store's lock it catches up with other replicas, applies the
// changes that are waiting, schedules, and commits them together. Only then does
// it copy them to the view, from which everything else reads and from which hosts
// are told. So no one acts on a grant that is not stored, and a command never
// waits for the database.
package broker

import (
	"context"
	"crypto/rand"
	"log/slog"
	mathrand "math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay/store"
)

// Config is what a [Broker] needs.
type Config struct {
	Logger *slog.Logger
	Store  *store.Store
	Limits leasing.Limits
	// URL is where other replicas reach this one.
	URL string
	// TokenRevoked ends the leases of revoked tokens. It must not block.
	TokenRevoked func(id string) bool
	// OnEvent hears of each event that happens on this replica. It must not block.
	OnEvent func(leasing.Event)
}

// Broker is safe for concurrent use. Its methods that change anything need [Broker.Run].
type Broker struct {
	config  Config
	self    store.Replica
	changes chan *change
	// stopped is closed when Run returns; noMoreWaiting, by StopWaiting.
	stopped, noMoreWaiting chan struct{}
	stopWaiting            func()
	health                 atomic.Pointer[health]
	cutOff                 atomic.Bool

	writer writer // for Run's goroutine only

	// mu guards the fields below.
	mu       sync.RWMutex
	view     *leasing.Pool
	replicas []store.Replica
	// activities has an entry for each active lease, by handle.
	activities map[string]*activity
	// awaited has an entry for each lease id that a caller here waits for.
	awaited map[string]*awaited
	// links are this replica's tunnels, by host id.
	links   map[string]*link
	changed chan struct{}

	refusals *refusalLog
	// Reads have turns of their own, so that they never wait for the store.
	readTurns, writeTurns *turns
}

// health is how the last transaction went.
type health struct {
	// storeTime was the store's time at syncedAt, the last transaction that worked.
	storeTime, syncedAt time.Time
	err                 error
}

// New loads the pool from the store.
func New(ctx context.Context, config Config) (*Broker, error) {
	if err := config.Limits.Validate(); err != nil {
		return nil, err
	}
	b := &Broker{
		config:  config,
		self:    store.Replica{ID: rand.Text(), URL: config.URL},
		changes: make(chan *change), stopped: make(chan struct{}), noMoreWaiting: make(chan struct{}),
		writer:     writer{draft: leasing.NewPool(config.Limits, rand.Reader)},
		view:       leasing.NewPool(config.Limits, rand.Reader),
		activities: map[string]*activity{}, awaited: map[string]*awaited{}, links: map[string]*link{},
		changed: make(chan struct{}), refusals: newRefusalLog(), readTurns: newTurns(), writeTurns: newTurns(),
	}
	b.stopWaiting = sync.OnceFunc(func() { close(b.noMoreWaiting) })
	b.health.Store(&health{})
	if err := b.commit(ctx, nil, true); err != nil {
		return nil, err
	}
	return b, nil
}

// Now is the pool's clock: the store's, carried forward.
func (b *Broker) Now() time.Time {
	h := b.health.Load()
	return h.storeTime.Add(time.Since(h.syncedAt))
}

// Ready returns nil while the store answers.
func (b *Broker) Ready() error {
	if b.health.Load().err != nil {
		return errStoreAway()
	}
	return nil
}

// Serving returns nil while live leases work here. Without the store they do for
// [OutageLimit], unless this replica alone is cut off from it.
func (b *Broker) Serving() error {
	if h := b.health.Load(); h.err != nil && (b.cutOff.Load() || time.Since(h.syncedAt) > OutageLimit) {
		return errStoreAway()
	}
	return nil
}

// SetCutOff says whether other replicas reach the store while this one does not.
// They will soon take it for dead, so it sends its hosts to them.
func (b *Broker) SetCutOff(cutOff bool) {
	if b.cutOff.Swap(cutOff) || !cutOff {
		return
	}
	b.config.Logger.Error("other replicas reach the database and this one does not; sending hosts and callers to them")
	b.mu.RLock()
	defer b.mu.RUnlock()
	for _, link := range b.links {
		link.wake()
	}
}

// ReplicaID names this run of this relay.
func (b *Broker) ReplicaID() string { return b.self.ID }

// Replicas returns the relays that were alive when the store last answered, this one too.
func (b *Broker) Replicas() []store.Replica {
	b.mu.RLock()
	defer b.mu.RUnlock()
	return b.replicas
}

// Locate returns the URL of another replica that holds the host's tunnel, or "".
// While the store is away a host's redial goes unrecorded, so half the answers are guesses.
func (b *Broker) Locate(hostID string) string {
	host, ok := b.Host(hostID)
	if !ok {
		return ""
	}
	replicas, holder := b.Replicas(), host.Replica
	if b.Ready() != nil && mathrand.IntN(2) == 0 { // no secret
		holder = replicas[mathrand.IntN(len(replicas))].ID // no secret
	}
	for _, replica := range replicas {
		if replica.ID == holder && holder != b.self.ID {
			return replica.URL
		}
	}
	return ""
}

// Changed is closed at the next change of state or history.
func (b *Broker) Changed() <-chan struct{} {
	b.mu.RLock()
	defer b.mu.RUnlock()
	return b.changed
}

// read answers a question from the view.
func read[T any](b *Broker, question func(*leasing.Pool) T) T {
	b.mu.RLock()
	defer b.mu.RUnlock()
	return question(b.view)
}

// scan is [read] for a tenant's question that may look at every host.
func scan[T any](b *Broker, tenant string, question func(*leasing.Pool) T) T {
	done, _ := b.readTurns.take(tenant)
	defer done()
	return read(b, question)
}
