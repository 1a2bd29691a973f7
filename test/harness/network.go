package harness

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"sync/atomic"

	"github.com/device-relay/device-relay/test/badlink"
)

// StartLink opens a link to addr, a host:port, that works until it is told otherwise.
func StartLink(t T, addr string) *badlink.Link {
	t.Helper()
	link, err := badlink.Listen(addr, badlink.Shape{})
	Check(t, err)
	t.Cleanup(link.Close)
	return link
}

// StartBalancer returns the URL of a load balancer that gives each request,
// websockets included, to the next of addrs. Like a real one it passes over a
// backend that refuses the connection, and never repeats a request.
func StartBalancer(t T, addrs ...string) string {
	var turn atomic.Uint64
	dialNext := func(ctx context.Context, network, _ string) (conn net.Conn, err error) {
		first := turn.Add(1)
		for i := range uint64(len(addrs)) {
			if conn, err = new(net.Dialer).DialContext(ctx, network, addrs[(first+i)%uint64(len(addrs))]); err == nil {
				break
			}
		}
		return conn, err
	}
	return serve(t, &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", r.In.Host
			r.SetXForwarded()
		},
		Transport:     &http.Transport{DialContext: dialNext, DisableKeepAlives: true, DisableCompression: true},
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0),
	})
}

// ConnectProxy is an office's HTTP proxy, for HTTPS_PROXY.
type ConnectProxy struct {
	URL string

	tunnels atomic.Int64
}

// Tunnels counts the CONNECT requests that it has granted.
func (p *ConnectProxy) Tunnels() int { return int(p.tunnels.Load()) }

// StartConnectProxy starts a proxy that takes CONNECT alone, and only to the
// host:port keys of routes, each of which leads to its value. Go's clients use no
// proxy for loopback, so give the relay a name such as relay.test here.
func StartConnectProxy(t T, routes map[string]string) *ConnectProxy {
	p := &ConnectProxy{}
	p.URL = serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodConnect || routes[r.Host] == "" {
			http.Error(w, "this proxy does not allow that", http.StatusForbidden)
			return
		}
		target, err := net.Dial("tcp", routes[r.Host])
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer target.Close()
		client, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer client.Close()
		p.tunnels.Add(1)
		// Whichever direction ends first, however it ends, closes both.
		_, _ = io.WriteString(client, "HTTP/1.1 200 Connection established\r\n\r\n")
		go func() {
			_, _ = io.Copy(target, buffered)
			target.Close()
		}()
		_, _ = io.Copy(client, target)
	}))
	return p
}

func serve(t T, handler http.Handler) string {
	server := httptest.NewServer(handler)
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server.URL
}
