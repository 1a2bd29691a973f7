package relay

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
)

const (
	// controlTimeout drops a host that keeps its tunnel alive and reads nothing.
	controlTimeout = time.Minute
	goodbyeTimeout = time.Second
	// renewEvery is far within a host credential's life.
	renewEvery = 24 * time.Hour
)

// hostTunnel is a host's calls tunnel, as the broker sees it.
type hostTunnel struct {
	*tunnel.Session
	control *tunnel.Stream
	sending sync.Mutex
}

func (t *hostTunnel) Receive() (message protocol.HostMessage, err error) {
	err = t.control.Receive(&message)
	switch {
	case err == nil:
	case errors.Is(err, tunnel.ErrBadMessage):
		t.Close(&protocol.Goodbye{Reason: protocol.GoodbyeRefused, Message: err.Error()})
	case errors.Is(t.Err(), tunnel.ErrSilent):
		err = errors.New("its tunnel went silent: the machine is frozen, asleep or cut off")
	case t.Err() == nil || errors.Is(t.Err(), tunnel.ErrPeerClosed):
		err = errors.New("its tunnel was closed: the host agent has exited, or a proxy hung up")
	default:
		err = fmt.Errorf("its tunnel ended: %w", t.Err())
	}
	return message, err
}

func (t *hostTunnel) Send(message protocol.RelayMessage) error {
	t.sending.Lock()
	defer t.sending.Unlock()
	_ = t.control.SetWriteDeadline(time.Now().Add(controlTimeout))
	return t.control.Send(message)
}

func (t *hostTunnel) Close(goodbye *protocol.Goodbye) {
	if goodbye != nil {
		defer time.AfterFunc(goodbyeTimeout, func() { _ = t.Session.Close() }).Stop()
		_ = t.Send(protocol.RelayMessage{Goodbye: goodbye})
	}
	_ = t.Session.Close()
}

// renewCredential sends the host a fresh credential now and daily, until stop is called.
func (t *hostTunnel) renewCredential(issue func() (string, error)) (stop func() bool) {
	var timer *time.Timer
	timer = time.AfterFunc(renewEvery, func() {
		if credential, err := issue(); err == nil {
			_ = t.Send(protocol.RelayMessage{Credential: credential})
		}
		if t.Err() == nil {
			timer.Reset(renewEvery)
		}
	})
	timer.Reset(0)
	return timer.Stop
}
