package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-json-experiment/json"
	"golang.org/x/sync/errgroup"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/test/harness"
)

// fleet is more hosts than a machine could run agents for. Each joins, dials by
// TLS and talks on its control stream as an agent does, and has an iOS simulator
// and an Android emulator that are ready and clean at once.
type fleet struct {
	relay     *tlsRelay
	joinToken string
	client    *http.Client
	ctx       context.Context
	group     sync.WaitGroup
	size      int
	online    atomic.Int64
}

func newFleet(t harness.T, relay *tlsRelay) *fleet {
	roots := relay.certificate.HTTP.Transport.(*http.Transport).TLSClientConfig
	f := &fleet{relay: relay, joinToken: relay.RoleToken(t, "host"), client: tunnel.NewClient(roots)}
	ctx, stop := context.WithCancel(context.Background())
	f.ctx = ctx
	t.Cleanup(func() {
		// Thousands of goodbyes would only take time.
		relay.Kill()
		stop()
		f.group.Wait()
	})
	return f
}

// grow adds hosts until there are size, and waits for all to be online.
func (f *fleet) grow(t harness.T, size int) {
	var joining errgroup.Group
	joining.SetLimit(16)
	for ; f.size < size; f.size++ {
		name := fmt.Sprintf("mac-%04d", f.size)
		joining.Go(func() error {
			joiner := harness.Client{URL: f.relay.URL, Token: f.joinToken, HTTP: f.client, Header: hostHeader(f.joinToken)}
			reply, err := joiner.Send(f.ctx, http.MethodPost, protocol.RouteJoin, strings.NewReader(`{"name":"`+name+`"}`))
			var joined protocol.JoinReply
			if err := cmp.Or(err, json.Unmarshal(reply.Body, &joined)); err != nil || joined.Credential == "" {
				return fmt.Errorf("join: %v: %w", reply, err)
			}
			f.group.Go(func() { f.host(joined.Credential) })
			return nil
		})
	}
	harness.Check(t, joining.Wait())
	f.await(t, size)
}

func (f *fleet) await(t harness.T, online int) {
	for began := time.Now(); f.online.Load() != int64(online); time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > harness.Patience {
			t.Fatalf("%d hosts are online, and not %d", f.online.Load(), online)
		}
	}
}

// handshake opens and closes a TLS connection for each host, and says nothing on it.
func (f *fleet) handshake(t harness.T) {
	dialer := tls.Dialer{Config: f.client.Transport.(*http.Transport).TLSClientConfig}
	var dialling errgroup.Group
	dialling.SetLimit(64)
	for range f.size {
		dialling.Go(func() error {
			conn, err := dialer.DialContext(f.ctx, "tcp", f.relay.Addr)
			if err != nil {
				return err
			}
			return conn.Close()
		})
	}
	harness.Check(t, dialling.Wait())
}

func hostHeader(token string) http.Header {
	return http.Header{
		"Authorization": {"Bearer " + token}, protocol.HeaderVersion: {strconv.Itoa(protocol.Version)}, protocol.HeaderInstance: {"bench"},
	}
}

func (f *fleet) host(credential string) {
	for f.ctx.Err() == nil {
		ctx, cancel := context.WithTimeout(f.ctx, 15*time.Second)
		session, err := tunnel.Dial(ctx, tunnel.DialConfig{URL: f.relay.URL + protocol.RouteCalls, Header: hostHeader(credential), Client: f.client})
		if cancel(); err == nil {
			f.converse(session)
		}
		time.Sleep(100*time.Millisecond + rand.N(900*time.Millisecond))
	}
}

func (f *fleet) converse(session *tunnel.Session) {
	defer session.Close()
	control, err := session.Open(f.ctx)
	if err != nil {
		return
	}
	state := protocol.HostMessage{Inventory: &protocol.Inventory{
		OS: "darwin", Arch: "arm64", Version: "bench", AgentDeviceVersion: "0.21.36", MixedTenants: true,
		Devices: []protocol.Device{
			{ID: "iphone", Name: "iPhone 16", Platform: protocol.PlatformIOS, Target: "mobile", Kind: protocol.KindSimulator, Booted: true},
			{ID: "emulator-5554", Name: "Pixel 8", Platform: protocol.PlatformAndroid, Target: "mobile", Kind: protocol.KindEmulator, Booted: true},
		},
	}}
	var message protocol.RelayMessage
	for err = control.Send(state); err == nil && message.Assigned == nil; {
		err = control.Receive(&message)
	}
	if err != nil {
		return
	}
	f.online.Add(1)
	defer f.online.Add(-1)
	for err == nil {
		if message.Assigned != nil {
			if reports := obey(message.Assigned); !slices.Equal(reports, state.Leases) {
				state = protocol.HostMessage{Leases: reports}
				_ = control.Send(state)
			}
		}
		message = protocol.RelayMessage{}
		err = control.Receive(&message)
	}
}

func obey(assigned *protocol.Assignments) (reports []protocol.LeaseReport) {
	for _, lease := range assigned.Leases {
		report := protocol.LeaseReport{Handle: lease.Handle, Phase: protocol.PhaseReady, DeviceID: lease.OfferID}
		if lease.Wish == protocol.WishClean {
			report.Phase = protocol.PhaseDone
		}
		reports = append(reports, report)
	}
	return reports
}
