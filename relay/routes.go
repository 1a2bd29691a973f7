package relay

import (
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"net/http"
	"net/url"
	"runtime/debug"
	"strings"

	"github.com/device-relay/device-relay/protocol"
)

// clientPrefix is where "agent-device connect" expects a proxy's routes.
const clientPrefix = "/agent-device"

func (s *Server) routes() http.Handler {
	root, client := http.NewServeMux(), http.NewServeMux()
	// Client routes are in both, so that a command is routed once.
	for _, mux := range []*http.ServeMux{root, client} {
		s.gateway.Mount(mux)
		s.files.Mount(mux)
		s.metro.Mount(mux)
		s.auth.Mount(mux)
		mux.HandleFunc("/", notFound)
	}
	root.Handle(clientPrefix+"/", http.StripPrefix(clientPrefix, client))
	root.Handle(protocol.RoutePeer, s.peerRoutes())
	s.hosts.mount(root)
	s.admin.Mount(root)
	return s.framed(underBasePath(s.config.Auth.PublicURL, root))
}

// underBasePath serves under the public URL's path, and without it too, since a
// proxy in front may or may not strip it.
func underBasePath(publicURL string, handler http.Handler) http.Handler {
	parsed, err := url.Parse(publicURL)
	if err != nil || parsed.Path == "" {
		return handler
	}
	stripped := http.StripPrefix(parsed.Path, handler)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch rest, ok := strings.CutPrefix(r.URL.Path, parsed.Path); {
		case ok && rest == "":
			http.Redirect(w, r, parsed.EscapedPath()+"/", http.StatusFound)
		case ok && rest[0] == '/':
			stripped.ServeHTTP(w, r)
		default:
			handler.ServeHTTP(w, r)
		}
	})
}

// framed does what every request needs.
func (s *Server) framed(handler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		id := newRequestID()
		w.Header()[protocol.HeaderRequestID] = []string{id}
		if s.stopping.Load() {
			w.Header().Set("Connection", "close")
		}
		defer func() {
			failure := recover()
			if failure == nil {
				return
			}
			if failure != http.ErrAbortHandler { //nolint:errorlint // net/http compares it in the same way
				s.config.Logger.Error("a request panicked", "request", id, "panic", failure, "stack", string(debug.Stack()))
			}
			panic(http.ErrAbortHandler)
		}()
		handler.ServeHTTP(w, r)
	})
}

// newRequestID must not repeat across replicas and restarts, but need not be secret.
func newRequestID() string {
	var id [12]byte
	binary.LittleEndian.PutUint64(id[:], rand.Uint64())
	binary.LittleEndian.PutUint32(id[8:], rand.Uint32())
	return hex.EncodeToString(id[:])
}

func notFound(w http.ResponseWriter, r *http.Request) {
	protocol.WriteError(w, &protocol.Error{
		Status: http.StatusNotFound, Code: protocol.CodeInvalidArgs, Reason: "ROUTE_NOT_FOUND",
		Message: "The relay has no such route for " + r.Method,
		Hint:    "Check the base URL. Commands are posted to /rpc below it.",
	})
}
