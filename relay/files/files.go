// Package files moves builds from callers to hosts, and artifacts back.
//
// A build lands in the relay's cache under its owner and its hash, and is pushed
// to the host that is to install it. Nothing that a host sends is stored here.
package files

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/broker"
	"github.com/device-relay/device-relay/relay/hub"
	"github.com/device-relay/device-relay/relay/memory"
	"github.com/device-relay/device-relay/relay/metrics"
	"github.com/device-relay/device-relay/relay/refusal"
)

// Defaults for [Config].
const (
	DefaultSpace     = 20 << 30
	DefaultRetention = 24 * time.Hour
)

const (
	// stallTimeout ends a transfer whose client neither sends nor reads.
	stallTimeout = 60 * time.Second
	// slotWait is how long a transfer queues. The CLI allows a download 90 s.
	slotWait   = 30 * time.Second
	sweepEvery = time.Minute

	headerLease = "X-Agent-Device-Lease-Id"
)

// Config describes a [Service].
type Config struct {
	Logger  *slog.Logger
	Broker  *broker.Broker
	Hub     *hub.Hub
	Auth    *auth.Authority
	Metrics *metrics.Metrics
	// PeerClient reaches the other replicas and authenticates itself to them.
	PeerClient *http.Client
	// Dir holds the cache of builds.
	Dir string
	// Space bounds the cache, in bytes. One owner may take half of it.
	Space int64
	// Retention is how long a build is kept after its last use.
	Retention time.Duration
	// Memory shrinks the numbers of transfers that run at once.
	Memory memory.Cap
}

// Service serves uploads and downloads.
type Service struct {
	config  Config
	cache   *cache
	dirLock *flock.Flock
	sizes   announcedSizes

	uploads, downloads, largeDownloads *slots
	// pushes lets one push of a build to a host run at a time; the host would drop the older.
	pushes *slots
	// stopping is set by [Service.HandOver].
	stopping atomic.Bool

	// background lasts until Run ends, for pushes that outlive their upload.
	background context.Context
	stop       context.CancelFunc
	// starting keeps work from starting while Run begins to wait for it.
	starting sync.Mutex
	running  sync.WaitGroup
}

// New opens the cache, with the builds that an earlier run left in it.
func New(config Config) (*Service, error) {
	dir, lock, err := claimDirectory(config.Dir)
	if err != nil {
		return nil, fmt.Errorf("prepare the upload directory: %w", err)
	}
	builds, err := openCache(dir, cmp.Or(config.Space, DefaultSpace), cmp.Or(config.Retention, DefaultRetention), time.Now)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("read the upload directory: %w", err), lock.Close())
	}
	s := &Service{
		config: config, cache: builds, dirLock: lock,
		uploads:        quarteredSlots(maxUploads, config.Memory),
		downloads:      quarteredSlots(maxDownloads, config.Memory),
		largeDownloads: quarteredSlots(maxLargeDownloads, config.Memory),
		pushes:         newSlots(int64(config.Memory.Fit(maxPushes, 1)), 1),
	}
	s.background, s.stop = context.WithCancel(context.Background())
	return s, nil
}

// claimDirectory takes the first numbered directory that no running relay has,
// since replicas on one machine may share a data directory.
func claimDirectory(parent string) (string, *flock.Flock, error) {
	for n := 0; ; n++ {
		dir := filepath.Join(parent, strconv.Itoa(n))
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return "", nil, err
		}
		lock := flock.New(dir + ".lock")
		if locked, err := lock.TryLock(); locked || err != nil {
			return dir, lock, err
		}
	}
}

// Run expires builds until ctx ends, and then stops the pushes in the background.
func (s *Service) Run(ctx context.Context) error {
	sweeps := time.NewTicker(min(sweepEvery, max(s.cache.retention, time.Second)))
	defer sweeps.Stop()
	for ctx.Err() == nil {
		s.cache.sweep()
		select {
		case <-sweeps.C:
		case <-ctx.Done():
		}
	}
	s.starting.Lock()
	s.stop()
	s.starting.Unlock()
	s.running.Wait()
	return s.dirLock.Close()
}

// Mount adds the routes that callers use.
func (s *Service) Mount(mux *http.ServeMux) {
	for pattern, handler := range map[string]handler{
		"POST /upload/preflight":  s.preflight,
		"PUT /upload/direct/{id}": s.putDirect,
		"POST /upload/finalize":   s.finalize,
		"POST /upload":            s.postWhole,
		"GET /artifacts":          s.listArtifacts,
		"GET /artifacts/{id}":     s.getArtifact,
		"GET /upload/{id}":        s.getArtifact,
		"GET /sessions/{session}/requests/{request}/diagnostics": s.getDiagnostics,
	} {
		mux.Handle(pattern, s.admit(handler))
	}
}

// request is an admitted request. Its context also ends when the token is revoked.
type request struct {
	*http.Request
	caller auth.Principal
	id     string
}

func (r *request) owner() string { return ownerOf(r.caller.UploadOwner()) }

// handler answers a request, or returns why not before it has written anything.
type handler func(http.ResponseWriter, *request) error

func (s *Service) admit(serve handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength != 0 {
			// On a connection that may be reused, net/http reads on in the body before
			// it answers, and a refusal would wait for that.
			w.Header().Set("Connection", "close")
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(stallTimeout))
		}
		caller, err := s.config.Auth.Caller(r, nil)
		if err == nil {
			ctx, cancel := s.config.Auth.Watch(r.Context(), caller)
			defer cancel()
			err = serve(w, &request{r.WithContext(ctx), caller, w.Header().Get(protocol.HeaderRequestID)})
		}
		if err == nil || r.Context().Err() != nil && errors.Is(err, context.Canceled) {
			return
		}
		s.fail(w, r, err)
		s.config.Broker.Record(refusal.Event(caller, err, w.Header().Get(protocol.HeaderRequestID)))
	}
}

// fail answers with err, and logs what only an admin can put right.
func (s *Service) fail(w http.ResponseWriter, r *http.Request, err error) {
	refused := refusal.Of(err)
	if refused.HTTPStatus() >= http.StatusInternalServerError {
		s.config.Logger.Warn("a transfer failed", "route", r.Pattern, "request", w.Header().Get(protocol.HeaderRequestID), "error", err)
	}
	protocol.WriteError(w, refused)
}

// namedLease returns the lease in the request's header, or nil if it names none.
func (s *Service) namedLease(r *request) (*leasing.Lease, error) {
	id := r.Header.Get(headerLease)
	if id == "" {
		return nil, nil
	}
	return refusal.Lease(r.Context(), s.config.Broker, r.caller, id, "")
}

// reachableLeases returns the active leases of the caller's tenant that it may touch.
func (s *Service) reachableLeases(r *request) []*leasing.Lease {
	return slices.DeleteFunc(s.config.Broker.LeasesOf(r.caller.Tenant), func(lease *leasing.Lease) bool {
		return lease.State != leasing.Active || !r.caller.Reaches(lease.Tenant, lease.TokenID)
	})
}

// queue takes one of the slots, and waits a while for it if need be.
func queue(ctx context.Context, from *slots, owner, transfers string) (release func(), err error) {
	waiting, cancel := context.WithTimeout(ctx, slotWait)
	defer cancel()
	release, ok := from.take(waiting, owner)
	if !ok {
		return nil, cmp.Or(context.Cause(ctx), errBusy(transfers))
	}
	return release, nil
}
