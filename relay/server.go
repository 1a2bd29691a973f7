package relay

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"

	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/relay/admin"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/broker"
	"github.com/device-relay/device-relay/relay/certs"
	"github.com/device-relay/device-relay/relay/files"
	"github.com/device-relay/device-relay/relay/gateway"
	"github.com/device-relay/device-relay/relay/hub"
	"github.com/device-relay/device-relay/relay/metrics"
	"github.com/device-relay/device-relay/relay/metro"
	"github.com/device-relay/device-relay/relay/store"
)

// Server is one relay.
type Server struct {
	config Config
	// url is where the public listener is; local serves admins on this machine.
	url           string
	public, local net.Listener
	peerClient    *http.Client

	auth    *auth.Authority
	broker  *broker.Broker
	hub     *hub.Hub
	hosts   *hostDoor
	files   *files.Service
	gateway *gateway.Gateway
	metro   *metro.Service
	admin   *admin.Service

	stopping atomic.Bool
	// closers undo New, last first.
	closers []func() error
}

// New opens the store and listens. Nothing is answered before [Server.Run].
func New(ctx context.Context, config Config) (_ *Server, err error) {
	s := &Server{config: config}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	lock, err := lockDataDir(config.Store.DataDir)
	if err != nil {
		return nil, err
	}
	s.closers = append(s.closers, lock.Close)
	db, err := store.Open(ctx, config.Store)
	if err != nil {
		return nil, err
	}
	s.closers = append(s.closers, db.Close, db.Settle)

	config.Auth.Logger = config.Logger
	if s.auth, err = auth.Open(ctx, db, config.Auth); err != nil {
		return nil, err
	}
	if err := s.listen(ctx, db); err != nil {
		return nil, err
	}
	if err := s.assemble(ctx, db); err != nil {
		return nil, err
	}
	return s, s.admitLocalAdmins(ctx)
}

// URL is where the relay listens.
func (s *Server) URL() string { return s.url }

// PublicURL is where callers and hosts should be sent.
func (s *Server) PublicURL() string { return cmp.Or(s.config.Auth.PublicURL, s.url) }

func (s *Server) listen(ctx context.Context, db *store.Store) error {
	config := s.config.TLS
	config.Logger, config.Listen, config.Store = s.config.Logger, s.config.Listen, db
	security, err := certs.New(config)
	if err != nil {
		return err
	}
	listener, err := listenTCP(ctx, s.config.Listen)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	s.closers = append(s.closers, listener.Close)
	s.public, s.url = listener, "http://"+listener.Addr().String()
	if security.Listener != nil {
		s.public, s.url = tls.NewListener(tunnel.Listen(listener), security.Listener), "https://"+listener.Addr().String()
	}
	s.peerClient = newPeerClient(security.Peer, s.auth)
	return nil
}

// listenTCP leaves out what costs system calls on each of the CLI's many connections.
// Tunnels have heartbeats and idle connections time out, so TCP need not probe.
func listenTCP(ctx context.Context, address string) (net.Listener, error) {
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	return config.Listen(ctx, "tcp", address)
}

func (s *Server) assemble(ctx context.Context, db *store.Store) (err error) {
	config, logger, counters := s.config, s.config.Logger, metrics.New()
	s.broker, err = broker.New(ctx, broker.Config{
		Logger: logger, Store: db, Limits: config.Limits, URL: cmp.Or(config.AdvertiseURL, reachableURL(s.url)),
		TokenRevoked: s.auth.Revoked, OnEvent: counters.Event,
	})
	if err != nil {
		return fmt.Errorf("load the pool: %w", err)
	}
	s.hub = hub.New(hub.Config{Logger: logger, Locate: s.broker.Locate, PeerClient: s.peerClient})
	s.hosts = newHostDoor(logger, s.auth, s.broker, s.hub)
	s.files, err = files.New(files.Config{
		Logger: logger, Broker: s.broker, Hub: s.hub, Auth: s.auth, Metrics: counters, PeerClient: s.peerClient,
		Dir: filepath.Join(config.Store.DataDir, "uploads"), Space: config.UploadSpace, Retention: config.UploadRetention,
		Memory: config.Memory,
	})
	if err != nil {
		return err
	}
	s.gateway = gateway.New(gateway.Config{
		Logger: logger, Broker: s.broker, Hub: s.hub, Auth: s.auth, Files: s.files, Metrics: counters, Version: config.Version,
		Memory: config.Memory,
	})
	s.metro = metro.New(metro.Config{Logger: logger, Broker: s.broker, Hub: s.hub, Auth: s.auth})
	s.admin = admin.New(admin.Config{
		Logger: logger, Broker: s.broker, Auth: s.auth, Store: db, Metrics: counters,
		Version: config.Version, URL: s.PublicURL(), Retention: config.HistoryRetention,
	})
	return nil
}

func (s *Server) admitLocalAdmins(ctx context.Context) (err error) {
	if s.local, err = listenTCP(ctx, "127.0.0.1:0"); err != nil {
		return fmt.Errorf("listen for admins on this machine: %w", err)
	}
	dataDir := s.config.Store.DataDir
	s.closers = append(s.closers, s.local.Close, func() error { return os.Remove(localAdminPath(dataDir)) })
	token, err := s.auth.LocalAdminToken()
	if err != nil {
		return err
	}
	return localAdmin{URL: "http://" + s.local.Addr().String(), Token: token}.write(dataDir)
}

func (s *Server) close() {
	for _, closer := range slices.Backward(s.closers) {
		if err := closer(); err != nil && !errors.Is(err, net.ErrClosed) {
			s.config.Logger.Warn("could not clean up", "error", err)
		}
	}
}
