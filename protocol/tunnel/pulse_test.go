package tunnel_test

import (
	"io"
	"testing"
	"time"

	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/test/simnet"
)

func TestSilenceIsNoticedAtBothEnds(t *testing.T) {
	for offset := range 5 {
		simnet.Test(t, func(t *testing.T) {
			network, host, relay := simulated(t, simnet.Shape{Delay: 25 * time.Millisecond})
			time.Sleep(10*time.Minute + time.Duration(offset)*900*time.Millisecond)
			network.BlackHole()
			began := time.Now()
			for _, session := range []*tunnel.Session{host, relay} {
				if session.RTT() != 50*time.Millisecond {
					t.Errorf("the round trip is %v", session.RTT())
				}
				<-session.Done()
				wantError(t, "the reason", session.Err(), tunnel.ErrSilent)
				if took := time.Since(began); took < 6*time.Second || took > 12*time.Second {
					t.Errorf("gave up after %v", took)
				}
			}
		})
	}
}

// A megabit link whose queue holds 2 MiB delays everything by 16 s once a transfer starts.
func TestFullSlowLinkIsKept(t *testing.T) {
	for _, name := range []string{"upload", "download"} {
		simnet.Test(t, func(t *testing.T) {
			d := newDoor()
			network := simnet.Serve(t, simnet.Shape{Delay: 25 * time.Millisecond, BytesPerSecond: 125_000, Queue: 16 * time.Second}, d)
			hostCalls, relayCalls := d.dial(t, tunnel.DialConfig{URL: "http://relay", Client: network.Client})
			d.config.Beside = relayCalls
			hostBulk, relayBulk := d.dial(t, tunnel.DialConfig{URL: "http://relay", Client: network.Client, Lane: tunnel.Bulk, Beside: hostCalls})
			from, to := connect(t, relayBulk, hostBulk)
			if name == "download" {
				from, to = to, from
			}
			go func() {
				_, _ = from.Write(make([]byte, 20<<20))
				_ = from.Close()
			}()
			if n, err := io.Copy(io.Discard, to); n != 20<<20 || err != nil {
				t.Errorf("%s: %d bytes arrived: %v", name, n, err)
			}
			for _, session := range []*tunnel.Session{hostCalls, relayCalls, hostBulk, relayBulk} {
				wantError(t, name, session.Err(), nil)
			}
		})
	}
}

func TestBusyLaneDoesNotHideADeadOneForEver(t *testing.T) {
	simnet.Test(t, func(t *testing.T) {
		network, hostCalls, relayCalls := simulated(t, simnet.Shape{})
		d := newDoor()
		d.config.Beside = relayCalls
		other := simnet.Serve(t, simnet.Shape{BytesPerSecond: 20_000}, d)
		hostBulk, relayBulk := d.dial(t, tunnel.DialConfig{URL: "http://relay", Client: other.Client, Lane: tunnel.Bulk, Beside: hostCalls})
		from, to := connect(t, hostBulk, relayBulk)
		flood(from)
		drain(to)
		network.BlackHole()
		time.Sleep(50 * time.Second)
		wantError(t, "beside a transfer", relayCalls.Err(), nil)
		time.Sleep(15 * time.Second)
		wantError(t, "after a minute", relayCalls.Err(), tunnel.ErrSilent)
	})
}
