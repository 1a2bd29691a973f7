// Package simnet is a network in memory, for tests on a simulated clock, where real
// sockets cannot go. Minutes of a slow or dead link then take milliseconds.
package simnet

import (
	"context"
	"net"
	"net/http"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// Shape is how each direction carries the bytes of all connections together.
type Shape struct {
	Delay time.Duration
	// BytesPerSecond of zero is no cap.
	BytesPerSecond int
	// Queue is how long a connection's bytes may wait for the cap before its sender blocks.
	Queue time.Duration
}

// Network leads to one HTTP server.
type Network struct {
	// Client reaches the server at any http URL.
	Client *http.Client

	shape    Shape
	accepted chan net.Conn
	closed   chan struct{}

	mu    sync.Mutex // guards the following
	paths []*path
	// free is when each direction's queue will be empty.
	free [2]time.Time
	// budget is how many more bytes pass before a cut, if it is positive.
	budget int
}

// path is one connection.
type path struct {
	ends [2]net.Conn
	// dead drops everything, and tells neither end.
	dead bool
}

// Test runs f on a simulated clock. It fails if f leaves a goroutine behind.
func Test(t *testing.T, f func(*testing.T)) {
	t.Helper()
	// yamux pools timers, and one clock's are no use to the next. Two collections empty a pool.
	emptyPools := func() {
		runtime.GC()
		runtime.GC()
	}
	emptyPools()
	defer emptyPools()
	synctest.Test(t, func(t *testing.T) {
		// The clock stops with the test, so let closed tunnels finish lingering.
		t.Cleanup(func() { time.Sleep(time.Minute) })
		f(t)
	})
}

// Serve starts a network that lasts until the test ends.
func Serve(t *testing.T, shape Shape, handler http.Handler) *Network {
	t.Helper()
	n := &Network{shape: shape, accepted: make(chan net.Conn), closed: make(chan struct{})}
	n.Client = &http.Client{Transport: &http.Transport{DialContext: n.dial}}
	server := &http.Server{Handler: handler, ReadHeaderTimeout: time.Minute}
	go func() { _ = server.Serve(listener{n}) }()
	t.Cleanup(func() {
		_ = server.Close()
		n.Cut()
	})
	return n
}

// Cut closes every connection at both ends, and loses what was on its way.
func (n *Network) Cut() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cut()
}

func (n *Network) cut() {
	for _, p := range n.paths {
		_, _ = p.ends[0].Close(), p.ends[1].Close()
	}
	n.paths = nil
}

// CutAfter plans a [Network.Cut] for when so many more bytes have been delivered.
func (n *Network) CutAfter(bytes int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.budget = bytes
}

// BlackHole silences the open connections for good. New ones work.
func (n *Network) BlackHole() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, p := range n.paths {
		p.dead = true
	}
}

func (n *Network) dial(context.Context, string, string) (net.Conn, error) {
	client, near := net.Pipe()
	far, server := net.Pipe()
	select {
	case n.accepted <- server:
	case <-n.closed:
		return nil, net.ErrClosed
	}
	p := &path{ends: [2]net.Conn{near, far}}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.paths = append(n.paths, p)
	go n.carry(p, 0)
	go n.carry(p, 1)
	return client, nil
}

type packet struct {
	data []byte
	due  time.Time
}

func (n *Network) carry(p *path, direction int) {
	packets := make(chan packet, 1024)
	go n.deliver(p, p.ends[1-direction], packets)
	defer close(packets)
	buffer := make([]byte, 16<<10)
	for {
		size, err := p.ends[direction].Read(buffer)
		if err != nil {
			return
		}
		sent := n.enqueue(direction, size)
		packets <- packet{append([]byte(nil), buffer[:size]...), sent.Add(n.shape.Delay)}
		time.Sleep(time.Until(sent) - n.shape.Queue)
	}
}

// enqueue returns when a packet will have left the queue.
func (n *Network) enqueue(direction, size int) time.Time {
	if n.shape.BytesPerSecond == 0 {
		return time.Now()
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	wait := max(0, time.Until(n.free[direction]))
	n.free[direction] = time.Now().Add(wait + time.Duration(size)*time.Second/time.Duration(n.shape.BytesPerSecond))
	return n.free[direction]
}

func (n *Network) deliver(p *path, to net.Conn, packets <-chan packet) {
	for next := range packets {
		time.Sleep(time.Until(next.due))
		size, cut := n.pass(p, len(next.data))
		if size > 0 {
			_, _ = to.Write(next.data[:size])
		}
		if cut {
			n.Cut()
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if !p.dead {
		_ = to.Close()
	}
}

// pass returns how much of a packet arrives, and whether a cut follows.
func (n *Network) pass(p *path, size int) (arrives int, cut bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if p.dead {
		return 0, false
	}
	if n.budget <= 0 {
		return size, false
	}
	arrives = min(size, n.budget)
	n.budget -= arrives
	return arrives, n.budget == 0
}

type listener struct{ *Network }

func (l listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.accepted:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l listener) Close() error {
	close(l.closed)
	return nil
}

func (listener) Addr() net.Addr { return &net.TCPAddr{} }
