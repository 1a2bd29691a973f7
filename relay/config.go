// Package relay puts the relay's parts together, and starts and stops them in order.
package relay

import (
	"log/slog"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay/admin"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/certs"
	"github.com/device-relay/device-relay/relay/files"
	"github.com/device-relay/device-relay/relay/memory"
	"github.com/device-relay/device-relay/relay/store"
)

// Defaults of a [Config].
const (
	DefaultListen = "127.0.0.1:4310"
	// DefaultShutdownGrace fits in the 30 s that Kubernetes allows by default.
	DefaultShutdownGrace    = 25 * time.Second
	DefaultUploadSpace      = files.DefaultSpace
	DefaultUploadRetention  = files.DefaultRetention
	DefaultHistoryRetention = admin.DefaultRetention
)

// Config is everything that a relay can be told.
type Config struct {
	Logger  *slog.Logger
	Version string
	Listen  string
	// AdvertiseURL is where other replicas reach this one. If empty, it follows from Listen.
	AdvertiseURL string
	// Store.DataDir also holds uploads, whichever database is used.
	Store  store.Config
	Auth   auth.Config
	TLS    certs.Config
	Limits leasing.Limits
	// Memory shrinks the limits on requests and transfers in flight.
	Memory memory.Cap

	UploadSpace      int64
	UploadRetention  time.Duration
	HistoryRetention time.Duration
	// ShutdownGrace is how long commands in flight may take once the relay is told to stop.
	ShutdownGrace time.Duration
}
