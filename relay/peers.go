package relay

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/hub"
	"github.com/device-relay/device-relay/relay/store"
)

// routePeerStore answers whether a replica reaches the database.
const routePeerStore = protocol.RoutePeer + "store"

// peerRoutes are for other replicas only.
func (s *Server) peerRoutes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+hub.RoutePeerTunnel, s.hub.ServePeer)
	mux.HandleFunc("GET "+routePeerStore, func(w http.ResponseWriter, _ *http.Request) {
		if err := s.broker.Ready(); err != nil {
			protocol.WriteError(w, err)
		}
	})
	s.files.MountPeer(mux)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := s.auth.Require(r, auth.RoleReplica); err != nil {
			protocol.WriteError(w, err)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

// peerTransport signs requests as a replica's.
type peerTransport struct {
	base http.RoundTripper
	auth *auth.Authority
}

func newPeerClient(security *tls.Config, authority *auth.Authority) *http.Client {
	client := tunnel.NewClient(security)
	if transport, ok := client.Transport.(*http.Transport); ok {
		transport.Proxy = nil // replicas are neighbours
	}
	client.Transport = peerTransport{client.Transport, authority}
	return client
}

func (t peerTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	token, err := t.auth.PeerToken()
	if err != nil {
		return nil, err
	}
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+token)
	return t.base.RoundTrip(r)
}

// reachableURL replaces "all addresses" in a listening URL by one of this machine's own.
func reachableURL(listening string) string {
	parsed, err := url.Parse(listening)
	if err != nil || !net.ParseIP(parsed.Hostname()).IsUnspecified() {
		return listening
	}
	host := "127.0.0.1"
	addresses, _ := net.InterfaceAddrs() // without any, loopback is all there is
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
			host = prefix.Addr().String()
			break
		}
	}
	parsed.Host = net.JoinHostPort(host, parsed.Port())
	return parsed.String()
}

// watchForCutOff tells an outage of the database, which this replica rides out,
// from being cut off from it, when the others should take over.
func (s *Server) watchForCutOff(ctx context.Context) error {
	// One look is not enough: after an outage, another replica may just be back first.
	const interval, looks = time.Second, 3
	for inARow := 0; ; {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(interval):
		}
		reachesStore := func(replica store.Replica) bool {
			return replica.ID != s.broker.ReplicaID() && s.reachesStore(ctx, replica, interval)
		}
		if s.broker.Ready() != nil && slices.ContainsFunc(s.broker.Replicas(), reachesStore) {
			inARow++
		} else {
			inARow = 0
		}
		s.broker.SetCutOff(inARow >= looks)
	}
}

func (s *Server) reachesStore(ctx context.Context, replica store.Replica, timeout time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, replica.URL+routePeerStore, nil)
	if err != nil {
		return false
	}
	response, err := s.peerClient.Do(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}
