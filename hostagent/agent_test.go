package hostagent

import (
	"bytes"
	"context"
	"encoding/pem"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
	"github.com/device-relay/device-relay/test/harness"
)

// scriptedRelay lets a test send what the real relay sends only in rare races.
type scriptedRelay struct {
	*httptest.Server
	tunnels chan *conversation
	joins   atomic.Int32
	bulk    atomic.Int32
	// refusal, if set, answers every dial.
	refusal atomic.Pointer[protocol.Error]
}

type conversation struct {
	session    *tunnel.Session
	control    *tunnel.Stream
	credential string
	state      protocol.HostMessage
}

func newScriptedRelay(t *testing.T) (*scriptedRelay, Config) {
	r := &scriptedRelay{tunnels: make(chan *conversation, 8)}
	r.Server = httptest.NewTLSServer(r)
	t.Cleanup(r.Close)
	dir := harness.TempDir(t)
	authority := filepath.Join(dir, "ca.pem")
	harness.Check(t, os.WriteFile(authority, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: r.Certificate().Raw}), 0o600))
	return r, Config{
		Logger: slog.New(slog.DiscardHandler), RelayURL: r.URL + "/", JoinToken: "good", CAFile: authority, StateDir: filepath.Join(dir, "state"),
	}
}

func (r *scriptedRelay) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	token := strings.TrimPrefix(request.Header.Get("Authorization"), "Bearer ")
	switch refusal := r.refusal.Load(); {
	case request.URL.Path == protocol.RouteJoin && token == "good":
		r.joins.Add(1)
		protocol.WriteJSON(w, http.StatusOK, protocol.JoinReply{HostID: "h1", Name: "mac", Credential: "first"})
	case request.URL.Path == protocol.RouteJoin:
		protocol.WriteError(w, &protocol.Error{Code: protocol.CodeUnauthorized, Message: "The token has expired"})
	case refusal != nil:
		protocol.WriteError(w, refusal)
	case request.URL.Path == protocol.RouteBulk:
		if session, err := tunnel.Accept(w, request, tunnel.AcceptConfig{Lane: tunnel.Bulk}); err == nil {
			r.bulk.Add(1)
			session.AfterEnd(func() { r.bulk.Add(-1) })
		}
	default:
		if session, err := tunnel.Accept(w, request, tunnel.AcceptConfig{Lane: tunnel.Calls, Inbound: 1}); err == nil {
			control, _ := session.Accept()
			r.tunnels <- &conversation{session: session, control: control, credential: token}
		}
	}
}

func (r *scriptedRelay) next(t *testing.T) *conversation {
	t.Helper()
	harness.Eventually(t, "the host to dial", func() bool { return len(r.tunnels) > 0 || t.Failed() })
	if t.Failed() {
		t.FailNow()
	}
	return <-r.tunnels
}

func (c *conversation) assign(t *testing.T, leases ...protocol.Assignment) {
	t.Helper()
	harness.Check(t, c.control.Send(protocol.RelayMessage{Assigned: &protocol.Assignments{Leases: leases}}))
}

// await reads until the host reports exactly these phases, in the order of the handles.
func (c *conversation) await(t *testing.T, phases ...protocol.LeasePhase) []protocol.LeaseReport {
	t.Helper()
	_ = c.control.SetReadDeadline(time.Now().Add(harness.Patience))
	for {
		var message protocol.HostMessage
		if err := c.control.Receive(&message); err != nil {
			t.Fatalf("waiting for %v after %+v: %v", phases, c.state, err)
		}
		if c.state.Leases = message.Leases; message.Inventory != nil {
			c.state.Inventory = message.Inventory
		}
		if slices.EqualFunc(c.state.Leases, phases, func(r protocol.LeaseReport, phase protocol.LeasePhase) bool { return r.Phase == phase }) {
			return c.state.Leases
		}
	}
}

func assignment(digit string, wish protocol.Wish, offerID string) protocol.Assignment {
	return protocol.Assignment{Handle: strings.Repeat(digit, protocol.HandleLength), Wish: wish, OfferID: offerID}
}

func TestTheHostFollowsWhatTheRelayLastSaid(t *testing.T) {
	mac := harness.NewMac(t, harness.MacConfig{Android: 1})
	t.Setenv("PATH", filepath.Dir(harness.Node(t)))
	relay, config := newScriptedRelay(t)
	config.Share, config.AgentDevice, config.DaemonEnv = []string{"all"}, mac.AgentDevice(), mac.DaemonEnv()
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	var outcome error
	running.Go(func() {
		if outcome = Run(ctx, config); relay.joins.Load() == 0 {
			t.Errorf("the agent did not start: %v", outcome)
		}
	})
	defer running.Wait()
	defer stop()

	c := relay.next(t)
	if c.await(t); c.state.Inventory.AgentDeviceVersion == "" {
		t.Errorf("the first inventory is %+v", c.state.Inventory)
	}
	if err := Run(ctx, config); !strings.Contains(err.Error(), "another host agent") {
		t.Errorf("a second agent on the directory gave %v", err)
	}

	// Leases that it does not know are never started, and bad ones fail by themselves.
	start := assignment("1", protocol.WishStart, "emulator-5554")
	c.assign(t, start, assignment("2", protocol.WishKeep, "emulator-5554"), assignment("3", protocol.WishClean, "emulator-5554"),
		assignment("4", protocol.WishStart, "unplugged"), protocol.Assignment{Handle: "../escape", Wish: protocol.WishStart})
	reports := c.await(t, protocol.PhaseReady, protocol.PhaseDone, protocol.PhaseDone, protocol.PhaseDone)
	if reports[0].DeviceID != "emulator-5554" || reports[1].Failure == "" || reports[2].Failure != "" || reports[3].Failure == "" {
		t.Errorf("the reports are %+v", reports)
	}
	harness.Eventually(t, "the bulk tunnel", func() bool { return relay.bulk.Load() == 1 })

	// A lease and a renewed credential both outlast the tunnel.
	daemons := mac.Daemons()
	harness.Check(t, c.control.Send(protocol.RelayMessage{Credential: "renewed"}))
	_ = c.session.Close()
	c = relay.next(t)
	c.await(t, protocol.PhaseReady, protocol.PhaseDone, protocol.PhaseDone, protocol.PhaseDone)
	c.assign(t, start)
	c.await(t, protocol.PhaseReady)
	if stored, _, _ := Enrolled(config); c.credential != "renewed" || stored.Credential != "renewed" || !slices.Equal(mac.Daemons(), daemons) {
		t.Errorf("dialled with %q, stored %q; daemons %v became %v", c.credential, stored.Credential, daemons, mac.Daemons())
	}

	// A lease that is no longer listed is cleaned and forgotten.
	c.assign(t)
	if c.await(t); len(mac.Daemons()) != 1 {
		t.Errorf("the daemons are %v", mac.Daemons())
	}
	harness.Eventually(t, "the bulk tunnel to close", func() bool { return relay.bulk.Load() == 0 })

	c.assign(t, assignment("5", protocol.WishStart, "emulator-5554"))
	c.await(t, protocol.PhaseReady)
	harness.Check(t, c.control.Send(protocol.RelayMessage{Goodbye: &protocol.Goodbye{Reason: protocol.GoodbyeRemoved}}))
	running.Wait()
	if e := protocol.AsError(outcome); e.Code != protocol.CodeUnauthorized || e.Hint != joinHint || len(mac.Daemons()) > 0 {
		t.Errorf("a removed host ended with %v, and left %v", outcome, mac.Daemons())
	}
}

func TestAJoinTokenIsUsedOnlyWhenThereIsNoOtherWayIn(t *testing.T) {
	relay, config := newScriptedRelay(t)
	join := func(config Config, wantJoins int32, wantError string) {
		t.Helper()
		_, err := Join(t.Context(), config)
		if relay.joins.Load() != wantJoins || (err == nil) != (wantError == "") {
			t.Fatalf("%d joins and error %v; want %d and %q", relay.joins.Load(), err, wantJoins, wantError)
		}
		if e := protocol.AsError(err); err != nil && (!strings.Contains(e.Message+e.Hint, wantError) || e.Hint == "") {
			t.Fatalf("got %+v, want %q", e, wantError)
		}
	}
	with := func(change func(*Config)) Config {
		changed := config
		change(&changed)
		return changed
	}
	noToken, badToken := with(func(c *Config) { c.JoinToken = "" }), with(func(c *Config) { c.JoinToken = "bad" })
	join(noToken, 0, "has not joined")
	join(badToken, 0, "refused the join token: The token has expired")
	join(with(func(c *Config) { c.JoinToken = "go\nod" }), 0, "characters")
	join(with(func(c *Config) { c.CAFile = "" }), 0, "--ca-file")
	join(config, 1, "")
	if info, err := os.Stat(filepath.Join(config.StateDir, CredentialFile)); err != nil || info.Mode() != 0o600 {
		t.Fatalf("the credential's file is %v, %v", info, err)
	}
	join(config, 1, "")
	join(badToken, 1, "")
	join(noToken, 1, "")

	relay.refusal.Store(&protocol.Error{Code: protocol.CodeCommandFailed, Retriable: true, Message: "The database is away", Hint: "Wait."})
	join(config, 1, "database is away")
	relay.refusal.Store(&protocol.Error{Code: protocol.CodeUnauthorized, Reason: protocol.ReasonHostRemoved, Message: "removed"})
	if err := CheckCredential(t.Context(), config); !isRejection(err) {
		t.Errorf("a removed host's credential gave %v", err)
	}
	join(config, 2, "")

	// One relay's credential is never shown to another.
	elsewhere := "http://" + harness.FreeAddr(t)
	join(with(func(c *Config) { c.RelayURL, c.JoinToken = elsewhere, "" }), 2, "its credential is for "+relay.URL)
	join(with(func(c *Config) { c.RelayURL = elsewhere }), 2, "cannot reach the relay")
}

func TestPlainHTTPIsForLoopback(t *testing.T) {
	for url, allowed := range map[string]bool{
		"http://localhost:4310": true, "http://127.0.0.1": true, "http://[::1]:4310/base": true, "https://relay.example.com": true,
		"http://relay.example.com": false, "http://localhost.example.com": false, "relay.example.com": false,
		"wss://relay.example.com": false, "https://user:secret@relay.example.com": false, "https://": false,
	} {
		if _, err := RelayClient(Config{RelayURL: url}); (err == nil) != allowed || err != nil && strings.Contains(err.Error(), "secret") {
			t.Errorf("%s gave %v", url, err)
		}
	}
	if _, err := RelayClient(Config{RelayURL: "http://relay.example.com", AllowInsecure: true}); err != nil {
		t.Errorf("--allow-insecure gave %v", err)
	}
}

func TestRetriesAreQuickSpreadAndLoggedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		retry := retrier{logger: slog.New(slog.NewTextHandler(&log, nil))}
		pause := func(failure *protocol.Error) time.Duration {
			began := time.Now()
			retry.wait(t.Context(), failure)
			return time.Since(began)
		}
		var quick, slow []time.Duration
		for range 300 {
			quick = append(quick, pause(new(relay).failure(errors.New("connection refused"))))
		}
		if lines := strings.Count(log.String(), "\n"); lines != 1 || !strings.Contains(log.String(), "hostagent doctor") {
			t.Errorf("the log is:\n%s", &log)
		}
		for range 20 {
			slow = append(slow, pause(&protocol.Error{Reason: protocol.ReasonHostDuplicate}), pause(&protocol.Error{Reason: protocol.ReasonVersionMismatch}))
		}
		if slices.Max(quick) > time.Second || slices.Max(quick)-slices.Min(quick) < time.Second/2 || slices.Min(slow) < 3*time.Second {
			t.Errorf("the pauses are %v to %v, and after refusals at least %v", slices.Min(quick), slices.Max(quick), slices.Min(slow))
		}
	})
}

func TestAHoldersFailureNamesNoPath(t *testing.T) {
	got := failureOf(errors.New(`xcrun simctl boot: open "/Users/kim/Library/Developer/x.plist": denied, see ~/Library/Logs/a.log`))
	if want := `xcrun simctl boot: open "<path>": denied, see <path>`; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
