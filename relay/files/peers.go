package files

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"sync"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
)

// What one replica asks of another about a build, whose id follows the route.
// A build stays on the replica that got its first bytes; the others send further
// parts there, and have it pushed from there.
const (
	routeBuilds   = protocol.RoutePeer + "uploads/builds/"
	routePromises = protocol.RoutePeer + "uploads/promises/"
	routeParts    = protocol.RoutePeer + "uploads/parts/"
	routeHandOver = protocol.RoutePeer + "uploads/handover/"
	routeDeliver  = protocol.RoutePeer + "uploads/deliver/"
)

// askTimeout bounds a question to a replica, which may have died a moment ago.
const askTimeout = 3 * time.Second

// holding is every answer on the peer routes: how much of the build the replica has.
type holding struct {
	Received int64 `json:"received"`
	// Stopping replicas are the last choice.
	Stopping bool `json:"stopping,omitzero"`
}

// holder is the replica that has the most of a build.
type holder struct {
	// url is empty for this replica.
	url      string
	received int64
}

func (h holder) remote() bool { return h.url != "" }

// locate asks the live replicas rather than the database, so the answer is never
// stale, and installs go on while the database is away.
func (s *Service) locate(ctx context.Context, id buildID) holder {
	best := holder{received: s.cache.received(id)}
	peers := s.peers()
	if best.received == id.size || len(peers) == 0 {
		return best
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	var asking sync.WaitGroup
	var mu sync.Mutex
	bestStops := s.stopping.Load()
	for _, peer := range peers {
		asking.Go(func() {
			has, err := s.ask(ctx, http.MethodGet, peer+routeBuilds+id.String(), nil)
			mu.Lock()
			defer mu.Unlock()
			if err == nil && (has.Received > best.received || has.Received > 0 && has.Received == best.received && bestStops) {
				best, bestStops = holder{peer, has.Received}, has.Stopping
			}
			if best.received == id.size && !bestStops {
				cancel()
			}
		})
	}
	asking.Wait()
	return best
}

func (s *Service) peers() []string {
	var urls []string
	for _, replica := range s.config.Broker.Replicas() {
		if replica.ID != s.config.Broker.ReplicaID() {
			urls = append(urls, replica.URL)
		}
	}
	return urls
}

// promise keeps a build for some more installs, wherever it is. It reports
// whether a live replica has all of it.
func (s *Service) promise(ctx context.Context, id buildID, installs int) bool {
	at := s.locate(ctx, id)
	if !at.remote() {
		return s.promiseHere(ctx, id, installs)
	}
	if at.received < id.size {
		return false
	}
	has, err := s.ask(ctx, http.MethodPost, at.url+routePromises+id.String()+"?installs="+strconv.Itoa(installs), nil)
	return err == nil && has.Received == id.size
}

func (s *Service) promiseHere(ctx context.Context, id buildID, installs int) bool {
	if !s.cache.promise(id, installs) {
		return false
	}
	s.handOverIfStopping(ctx, id)
	return true
}

// sendPart gives a part to another replica.
func (s *Service) sendPart(ctx context.Context, peer string, p part, route string) (int64, error) {
	query := url.Values{"start": {strconv.FormatInt(p.start, 10)}, "request": {p.requestID}}
	if p.lease != nil {
		query.Set("lease", p.lease.Handle)
	}
	ctx, stop := s.whileAnswering(ctx, peer, p.build)
	defer stop()
	// net/http may read a body after it has returned the answer. The pipe keeps it
	// away from a body that ends with our own handler.
	reader, writer := io.Pipe()
	var has holding
	asked := make(chan error, 1)
	go func() {
		var err error
		has, err = s.ask(ctx, http.MethodPut, peer+route+p.build.String()+"?"+query.Encode(), reader)
		_ = reader.Close() // never fails
		asked <- err
	}()
	_, readErr := io.CopyBuffer(writer, p.body, newBuffer(p.build.size))
	writer.CloseWithError(readErr)
	err := <-asked
	if err != nil && isFinal(readErr) {
		err = readErr
	}
	return has.Received, err
}

func (s *Service) deliverThere(ctx context.Context, peer string, lease *leasing.Lease, id buildID, requestID string) error {
	query := url.Values{"lease": {lease.Handle}, "request": {requestID}}
	ctx, stop := s.whileAnswering(ctx, peer, id)
	defer stop()
	_, err := s.ask(ctx, http.MethodPost, peer+routeDeliver+id.String()+"?"+query.Encode(), nil)
	return err
}

// whileAnswering ends ctx once a replica has answered nothing for stallTimeout. A
// transfer may take any time, and a frozen or vanished replica closes no connection.
func (s *Service) whileAnswering(ctx context.Context, peer string, id buildID) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		silence := time.AfterFunc(stallTimeout, func() { cancel(errPeerLost()) })
		defer silence.Stop()
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(stallTimeout / 6):
			}
			if _, err := s.ask(ctx, http.MethodGet, peer+routeBuilds+id.String(), nil); err == nil {
				silence.Reset(stallTimeout)
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

func (s *Service) ask(ctx context.Context, method, address string, body io.Reader) (has holding, err error) {
	question, err := http.NewRequestWithContext(ctx, method, address, body)
	if err != nil {
		return has, err
	}
	answer, err := s.config.PeerClient.Do(question)
	if err == nil {
		defer answer.Body.Close()
		if answer.StatusCode != http.StatusOK {
			return has, protocol.ReadError(answer)
		}
		err = json.UnmarshalRead(answer.Body, &has)
	}
	if err != nil {
		s.config.Logger.Debug("a replica did not answer about a build", "replica", question.URL.Host, "error", err)
		return has, cmp.Or(context.Cause(ctx), errPeerLost())
	}
	return has, nil
}

// HandOver gives another replica the builds that clients are still to finish or
// to install. From then on each upload is handed over before it is acknowledged.
// It may be called again, and does nothing where there is one replica.
func (s *Service) HandOver(ctx context.Context) {
	s.stopping.Store(true)
	for _, id := range s.cache.pending() {
		s.handOverIfStopping(ctx, id)
	}
}

func (s *Service) handOverIfStopping(ctx context.Context, id buildID) {
	if !s.stopping.Load() {
		return
	}
	file, err := s.cache.open(id)
	if err != nil {
		return
	}
	defer file.close()
	received := file.received.Load()
	if file.handedOver.Load() == received {
		return
	}
	for _, peer := range s.peers() {
		if _, err = s.sendPart(ctx, peer, part{build: id, body: io.NewSectionReader(file.file, 0, received)}, routeHandOver); err == nil {
			file.handedOver.Store(received)
			return
		}
	}
	if err != nil {
		s.config.Logger.Warn("no replica took over an upload; its client must send it again", "error", err)
	}
}

// MountPeer adds the routes for other replicas. The mux must have authenticated them.
func (s *Service) MountPeer(mux *http.ServeMux) {
	for pattern, serve := range map[string]peerHandler{
		"GET " + routeBuilds:    s.serveBuild,
		"POST " + routePromises: s.servePromise,
		"PUT " + routeParts:     s.servePart,
		"PUT " + routeHandOver:  s.serveHandOver,
		"POST " + routeDeliver:  s.serveDeliver,
	} {
		mux.HandleFunc(pattern+"{build}", func(w http.ResponseWriter, r *http.Request) {
			id, ok := parseBuildID(r.PathValue("build"))
			if !ok {
				s.fail(w, r, errNoUpload())
				return
			}
			received, err := serve(w, r, id)
			if err != nil {
				s.fail(w, r, err)
				return
			}
			protocol.WriteJSON(w, http.StatusOK, holding{received, s.stopping.Load()})
		})
	}
}

// peerHandler returns how much of the build is here afterwards.
type peerHandler func(http.ResponseWriter, *http.Request, buildID) (int64, error)

func (s *Service) serveBuild(_ http.ResponseWriter, _ *http.Request, id buildID) (int64, error) {
	return s.cache.received(id), nil
}

func (s *Service) servePromise(_ http.ResponseWriter, r *http.Request, id buildID) (int64, error) {
	installs, _ := strconv.Atoi(r.URL.Query().Get("installs")) // absent is 0
	if !s.promiseHere(r.Context(), id, installs) {
		return 0, errNoUpload()
	}
	return id.size, nil
}

func (s *Service) servePart(w http.ResponseWriter, r *http.Request, id buildID) (int64, error) {
	query := r.URL.Query()
	start, _ := strconv.ParseUint(query.Get("start"), 10, 63) // absent is 0
	body := watchBody(w, r)
	defer body.stop()
	p := part{build: id, start: int64(start), body: body, requestID: query.Get("request")}
	if handle := query.Get("lease"); handle != "" {
		p.lease, _ = s.config.Broker.LeaseByHandle(r.Context(), handle) // without it the install pushes the build
	}
	return s.receive(r.Context(), holder{}, p)
}

func (s *Service) serveHandOver(w http.ResponseWriter, r *http.Request, id buildID) (int64, error) {
	if s.stopping.Load() {
		return 0, temporary(http.StatusConflict, reasonPeerLost, "This replica is stopping too", "Try another.")
	}
	return s.servePart(w, r, id)
}

func (s *Service) serveDeliver(_ http.ResponseWriter, r *http.Request, id buildID) (int64, error) {
	lease, err := s.config.Broker.LeaseByHandle(r.Context(), r.URL.Query().Get("lease"))
	if err != nil {
		return 0, err
	}
	return id.size, s.deliverHere(r.Context(), lease, id, r.URL.Query().Get("request"))
}
