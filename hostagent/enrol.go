package hostagent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/protocol"
)

// CredentialFile is the [Enrolment] in a state directory.
const CredentialFile = "credential.json"

const joinHint = "Run 'device-relay tokens create --role host' on the relay, and give the new token to --join-token."

// Enrolment is a host's identity at one relay.
type Enrolment struct {
	Relay      string `json:"relay"`
	HostID     string `json:"hostId"`
	Name       string `json:"name"`
	Credential string `json:"credential"`
}

// Enrolled reads the stored enrolment, and reports whether it is for this relay.
func Enrolled(config Config) (stored Enrolment, ok bool, err error) {
	path := filepath.Join(config.StateDir, CredentialFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return stored, false, nil
	}
	if err != nil {
		return stored, false, fmt.Errorf("read the host's credential: %w", err)
	}
	if json.Unmarshal(text, &stored) != nil {
		return stored, false, &protocol.Error{
			Code: protocol.CodeInvalidArgs, Message: path + " is damaged", Hint: "Delete it. " + joinHint,
		}
	}
	return stored, stored.Relay == baseURL(config) && stored.Credential != "", nil
}

// Join makes one attempt to give the state directory a credential. The join token
// is used only if there is none that the relay still accepts.
func Join(ctx context.Context, config Config) (Enrolment, error) {
	relay, err := newRelay(config)
	if err != nil {
		return Enrolment{}, err
	}
	return relay.enrol(ctx, config)
}

// CheckCredential asks the relay whether it still accepts the stored credential.
func CheckCredential(ctx context.Context, config Config) error {
	relay, err := newRelay(config)
	if err != nil {
		return err
	}
	config.JoinToken = ""
	stored, err := relay.enrol(ctx, config)
	if err != nil {
		return err
	}
	return relay.check(ctx, stored)
}

func (r *relay) enrol(ctx context.Context, config Config) (Enrolment, error) {
	stored, enrolled, err := Enrolled(config)
	switch {
	case err != nil:
		return Enrolment{}, err
	case config.JoinToken == "" && enrolled:
		return stored, nil
	case config.JoinToken == "":
		message := "this host has not joined " + r.url
		if stored.Relay != "" {
			message += "; its credential is for " + stored.Relay
		}
		return Enrolment{}, &protocol.Error{Code: protocol.CodeUnauthorized, Message: message, Hint: joinHint}
	case enrolled:
		if err := r.check(ctx, stored); !isRejection(err) {
			return stored, err
		}
	}
	return r.join(ctx, config)
}

// check asks for a tunnel without an upgrade, which only tests the credential.
func (r *relay) check(ctx context.Context, stored Enrolment) error {
	_, err := r.send(ctx, http.MethodGet, protocol.RouteCalls, stored.Credential, nil)
	switch refusal := protocol.AsError(err); {
	case isRejection(err):
		refusal.Message, refusal.Hint = "the relay refused this host's credential: "+refusal.Message, joinHint
		return refusal
	case refusal.Retriable, refusal.Reason == protocol.ReasonVersionMismatch:
		return refusal
	}
	return nil
}

// isRejection reports whether the relay will never take the token that was sent.
func isRejection(err error) bool {
	refusal := protocol.AsError(err)
	return refusal.Code == protocol.CodeUnauthorized && !refusal.Retriable || refusal.Reason == protocol.ReasonHostRemoved
}

func (r *relay) join(ctx context.Context, config Config) (Enrolment, error) {
	if strings.ContainsFunc(config.JoinToken, func(c rune) bool { return c <= ' ' || c > '~' }) {
		return Enrolment{}, &protocol.Error{
			Code: protocol.CodeUnauthorized, Message: "the join token holds characters that no token has", Hint: joinHint,
		}
	}
	request, err := json.Marshal(protocol.JoinRequest{Name: config.Name})
	if err != nil {
		return Enrolment{}, fmt.Errorf("--name: %w", err)
	}
	answer, err := r.send(ctx, http.MethodPost, protocol.RouteJoin, config.JoinToken, request)
	if err != nil {
		if refusal := protocol.AsError(err); isRejection(err) {
			refusal.Message, refusal.Hint = "the relay refused the join token: "+refusal.Message, joinHint
		}
		return Enrolment{}, err
	}
	var reply protocol.JoinReply
	if json.Unmarshal(answer, &reply) != nil || reply.Credential == "" {
		return Enrolment{}, &protocol.Error{
			Code: protocol.CodeCommandFailed, Message: r.url + " did not answer as a relay does", Hint: "Check --relay.",
		}
	}
	enrolment := Enrolment{Relay: r.url, HostID: reply.HostID, Name: reply.Name, Credential: reply.Credential}
	if err := enrolment.store(config.StateDir); err != nil {
		return Enrolment{}, fmt.Errorf("store the host's credential: %w", err)
	}
	return enrolment, nil
}

// store replaces the file whole, so that a crash leaves the old one or the new.
func (e Enrolment) store(stateDir string) error {
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(stateDir, CredentialFile+".*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	if err := errors.Join(json.MarshalWrite(file, e), file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), filepath.Join(stateDir, CredentialFile))
}
