package relay

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/broker"
	"github.com/device-relay/device-relay/relay/hub"
)

const (
	maxJoinRequest = 4 << 10
	maxHostName    = 100
	maxInstance    = 100
)

// hostDoor is where hosts join and dial.
type hostDoor struct {
	logger *slog.Logger
	auth   *auth.Authority
	broker *broker.Broker
	hub    *hub.Hub

	// open ends when the hosts are sent away. mu keeps a tunnel from being counted after that.
	open    context.Context
	shut    context.CancelFunc
	mu      sync.Mutex
	tunnels sync.WaitGroup
}

func newHostDoor(logger *slog.Logger, authority *auth.Authority, b *broker.Broker, h *hub.Hub) *hostDoor {
	d := &hostDoor{logger: logger, auth: authority, broker: b, hub: h}
	d.open, d.shut = context.WithCancel(context.Background())
	return d
}

func (d *hostDoor) mount(mux *http.ServeMux) {
	for pattern, handle := range map[string]func(http.ResponseWriter, *http.Request) error{
		"POST " + protocol.RouteJoin: d.join,
		"GET " + protocol.RouteCalls: d.dialCalls,
		"GET " + protocol.RouteBulk:  d.dialBulk,
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if err := handle(w, r); err != nil {
				d.logger.Debug("refused a host", "address", d.auth.ClientAddr(r), "error", err)
				protocol.WriteError(w, err)
			}
		})
	}
}

// close tells every host to dial again, and waits until that is recorded.
func (d *hostDoor) close() {
	d.mu.Lock()
	d.shut()
	d.mu.Unlock()
	d.tunnels.Wait()
}

func (d *hostDoor) join(w http.ResponseWriter, r *http.Request) error {
	principal, err := d.identify(r, auth.RoleHost)
	if err != nil {
		return err
	}
	var request protocol.JoinRequest
	if err := json.UnmarshalRead(http.MaxBytesReader(w, r.Body, maxJoinRequest), &request); err != nil {
		return &protocol.Error{Code: protocol.CodeInvalidArgs, Message: "the request to join is not the expected JSON", Hint: "Join with 'device-relay hostagent run'."}
	}
	name := strings.TrimSpace(request.Name)
	if name == "" || utf8.RuneCountInString(name) > maxHostName {
		return &protocol.Error{
			Code: protocol.CodeInvalidArgs, Message: fmt.Sprintf("a host's name must have 1 to %d characters", maxHostName), Hint: "Choose another with --name.",
		}
	}
	host, err := d.broker.Enrol(r.Context(), name, principal.Actor())
	if err != nil {
		return err
	}
	credential, err := d.auth.HostCredential(host.ID)
	if err != nil {
		return err
	}
	protocol.WriteJSON(w, http.StatusOK, protocol.JoinReply{HostID: host.ID, Name: host.Name, Credential: credential})
	return nil
}

func (d *hostDoor) dialCalls(w http.ResponseWriter, r *http.Request) error {
	hostID, instance, err := d.admit(r)
	if err != nil {
		return err
	}
	session, control, err := d.hub.AcceptCalls(w, r, hostID)
	if err != nil {
		return nil // the request has been answered
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.open.Err() != nil {
		go session.Close() // the host dials again either way
		return nil
	}
	// The handler returns, and takes the request's memory with it.
	d.tunnels.Go(func() {
		tunnel := &hostTunnel{Session: session, control: control}
		defer tunnel.renewCredential(func() (string, error) { return d.auth.HostCredential(hostID) })()
		d.broker.ServeHost(d.open, hostID, instance, tunnel)
	})
	return nil
}

func (d *hostDoor) dialBulk(w http.ResponseWriter, r *http.Request) error {
	hostID, _, err := d.admit(r)
	if err == nil {
		d.hub.ServeBulk(w, r, hostID)
	}
	return err
}

// admit checks a dial.
func (d *hostDoor) admit(r *http.Request) (hostID, instance string, err error) {
	principal, err := d.identify(r, auth.RoleEnrolled)
	if err != nil {
		return "", "", err
	}
	instance = protocol.Shorten(r.Header.Get(protocol.HeaderInstance), maxInstance)
	switch err = d.broker.AdmitHost(r.Context(), principal.HostID, instance); {
	case errors.Is(err, leasing.ErrNoHost):
		err = &protocol.Error{
			Code: protocol.CodeUnauthorized, Reason: protocol.ReasonHostRemoved, Message: "this host is no longer in the pool",
			Hint: "Join again with a new --join-token from 'device-relay tokens create --role host'.",
		}
	case errors.Is(err, leasing.ErrHostDuplicate):
		err = &protocol.Error{
			Status: http.StatusConflict, Code: protocol.CodeCommandFailed, Reason: protocol.ReasonHostDuplicate, Message: err.Error(),
			Hint: "If the state directory was copied from another machine, delete it here and join with a new token.",
		}
	case err == nil && d.open.Err() != nil:
		err = &protocol.Error{Code: protocol.CodeCommandFailed, Message: "the relay is restarting", Retriable: true}
	}
	return principal.HostID, instance, err
}

// identify checks a host's token, and that it speaks our protocol.
func (d *hostDoor) identify(r *http.Request, role auth.Role) (auth.Principal, error) {
	principal, err := d.auth.Require(r, role)
	theirs, _ := strconv.Atoi(r.Header.Get(protocol.HeaderVersion))
	if err != nil || theirs == protocol.Version {
		return principal, err
	}
	older := "this host"
	if theirs > protocol.Version {
		older = "the relay"
	}
	return principal, &protocol.Error{
		Status: http.StatusUpgradeRequired, Code: protocol.CodeUnsupported, Reason: protocol.ReasonVersionMismatch,
		Message: fmt.Sprintf("the host agent speaks protocol %d, and the relay speaks %d", theirs, protocol.Version),
		Hint:    "Upgrade device-relay on " + older + ".",
	}
}
