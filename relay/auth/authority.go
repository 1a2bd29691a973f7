// Package auth decides who a request is from: the pool's own tokens, their
// exchange for a workload's OIDC identity, and agent-device's auth hook.
//
// Tokens are JWTs signed with keys from the store. Each relay holds the keys and
// the revoked ids in memory and polls for changes, so judging a token reads no
// database and goes on while the database is away.
package auth

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store"
)

const (
	// pollInterval leaves most of the 2 s in which a revocation must hold for ending leases.
	pollInterval  = 400 * time.Millisecond
	pruneInterval = time.Hour
	// keepExpired is how long an expired token is still listed, to explain a refusal.
	keepExpired = 24 * time.Hour
)

// Config sets up an [Authority]. Its zero value serves the pool's own tokens.
type Config struct {
	Logger *slog.Logger
	// PublicURL is where callers reach the relay. If empty, each request tells.
	PublicURL string
	// TrustedProxies are the addresses whose forwarded headers count.
	TrustedProxies []netip.Prefix
	// RulesFile maps workloads' OIDC identities to tenants. It is read at each login.
	RulesFile string
	// Hook is the path of a JavaScript module, or the URL of a webhook.
	Hook string
	// HookExport is the module's function; "default" if empty.
	HookExport string
	// AllowInsecure permits a webhook over plain HTTP beyond loopback.
	AllowInsecure bool
	// Now replaces the clock.
	Now func() time.Time
}

// Authority issues and judges tokens. It is safe for concurrent use.
type Authority struct {
	config Config
	store  *store.Store
	// localToken never leaves this process's memory, so nothing else accepts it.
	localToken string

	trust    atomic.Pointer[trust]
	peer     atomic.Pointer[peerToken]
	reloads  *coalescer
	verified cache
	failures *failures
	// hook is nil if there is none.
	hook hook
	// client calls issuers and the webhook.
	client *http.Client
	// issuers holds an *issuer for each URL that a rule has named.
	issuers sync.Map

	// watchMu guards watches.
	watchMu sync.Mutex
	watches map[*watch]struct{}
}

// Open loads the pool's keys, and makes the first if there is none.
func Open(ctx context.Context, s *store.Store, config Config) (*Authority, error) {
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	if config.Now == nil {
		config.Now = time.Now
	}
	config.PublicURL = strings.TrimRight(config.PublicURL, "/")
	a := &Authority{
		config: config, store: s, localToken: rand.Text(),
		verified: cache{entries: map[string]*verified{}},
		failures: newFailures(),
		watches:  map[*watch]struct{}{},
	}
	a.trust.Store(&trust{})
	a.reloads = newCoalescer(reloadGap, reloadTimeout, a.readTrust)
	if err := a.setUpOutsiders(); err != nil {
		return nil, err
	}
	err := a.reload(ctx)
	if err == nil && len(a.trust.Load().keys) == 0 {
		err = a.addFirstKey(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("load the signing keys: %w", err)
	}
	return a, nil
}

// setUpOutsiders checks the settings that let others have a say: the rules and the hook.
func (a *Authority) setUpOutsiders() (err error) {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, MaxIdleConnsPerHost: 64, IdleConnTimeout: time.Minute}
	// A redirect could lead from HTTPS to plain HTTP, or carry callers' tokens elsewhere.
	a.client = &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	if a.config.RulesFile != "" {
		if _, err := a.readRules(); err != nil {
			return err
		}
	}
	a.hook, err = newHook(a.config, a.client)
	return err
}

// Run follows revocations and new keys, prunes old records and keeps the auth
// hook's process, until ctx ends.
func (a *Authority) Run(ctx context.Context) error {
	var background sync.WaitGroup
	defer background.Wait()
	background.Go(func() { a.keepPruning(ctx) })
	defer a.client.CloseIdleConnections()
	if module, ok := a.hook.(*moduleHook); ok {
		background.Go(func() { module.run(ctx) })
	}

	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	for away := false; ; {
		select {
		case <-ctx.Done():
			return nil
		case <-poll.C:
		}
		err := a.reload(ctx)
		if err != nil && !away && ctx.Err() == nil {
			a.config.Logger.Warn("cannot read revocations; judging tokens by the last ones read", "error", err)
		}
		away = err != nil
	}
}

func (a *Authority) prune(ctx context.Context) error {
	expired := a.config.Now().Add(-keepExpired)
	// Hosts' credentials have no records, so a key outlives the last that it may have signed.
	return a.store.Update(ctx, func(tx *store.Tx) error { return tx.PruneTokens(expired, expired.Add(-hostCredentialTTL)) })
}

func (a *Authority) keepPruning(ctx context.Context) {
	for {
		if err := a.prune(ctx); err != nil && ctx.Err() == nil {
			a.config.Logger.Warn("cannot prune expired tokens", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pruneInterval):
		}
	}
}

// Mount adds the routes with which a client sets itself up.
func (a *Authority) Mount(mux *http.ServeMux) {
	mux.HandleFunc("GET /api/control-plane/connection-profile", a.serveProfile)
	mux.HandleFunc("POST "+RouteLogin, a.serveLogin)
}

// storeError logs a failure of the database and words it for the requester.
func (a *Authority) storeError(operation string, err error) error {
	if _, worded := errors.AsType[*protocol.Error](err); worded || err == nil {
		return err
	}
	a.config.Logger.Error("cannot "+operation, "error", err)
	return storeAway(operation)
}

func storeAway(operation string) *protocol.Error {
	return &protocol.Error{
		Code: protocol.CodeCommandFailed, Reason: ReasonStoreAway, Retriable: true,
		Message: "The relay's database is unavailable, so it cannot " + operation,
		Hint:    "Try again shortly. If this lasts, the relay's log has the cause.",
	}
}
