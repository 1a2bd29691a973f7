package hostagent

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/protocol/tunnel"
)

// requestTimeout bounds a join or a dial.
const requestTimeout = 15 * time.Second

// relay is the way to a host's relay.
type relay struct {
	// url has no trailing slash.
	url    string
	client *http.Client
	// instance names this run.
	instance string
}

func newRelay(config Config) (*relay, error) {
	client, err := RelayClient(config)
	return &relay{url: baseURL(config), client: client, instance: rand.Text()}, err
}

func baseURL(config Config) string { return strings.TrimRight(config.RelayURL, "/") }

// RelayClient checks the relay's URL, and returns the client that reaches it.
func RelayClient(config Config) (*http.Client, error) {
	parsed, err := url.Parse(config.RelayURL)
	if err != nil || parsed.Scheme != "http" && parsed.Scheme != "https" || parsed.Hostname() == "" ||
		parsed.User != nil || strings.ContainsAny(config.RelayURL, "?#") {
		return nil, &protocol.Error{
			Code: protocol.CodeInvalidArgs, Message: "--relay must be an http or https URL, with no user or query",
			Hint: "Give the URL that callers use, such as https://relay.example.com.",
		}
	}
	if parsed.Scheme == "http" && !isLoopback(parsed.Hostname()) && !config.AllowInsecure {
		return nil, &protocol.Error{
			Code: protocol.CodeInvalidArgs, Message: "plain http to " + parsed.Host + " would expose the token and all that is sent with it",
			Hint: "Use the relay's https URL, or add --allow-insecure if the network itself is encrypted.",
		}
	}
	tlsConfig := &tls.Config{MinVersion: tls.VersionTLS12}
	if config.CAFile != "" {
		pem, err := os.ReadFile(config.CAFile)
		if err != nil {
			return nil, fmt.Errorf("read --ca-file: %w", err)
		}
		tlsConfig.RootCAs = x509.NewCertPool()
		if !tlsConfig.RootCAs.AppendCertsFromPEM(bytes.TrimPrefix(pem, []byte("\uFEFF"))) {
			return nil, fmt.Errorf("--ca-file %s holds no PEM certificate", config.CAFile)
		}
	}
	return tunnel.NewClient(tlsConfig), nil
}

func isLoopback(host string) bool {
	address, _ := netip.ParseAddr(host)
	return address.IsLoopback() || strings.EqualFold(host, "localhost")
}

func (r *relay) header(token string) http.Header {
	return http.Header{
		"Authorization":         {"Bearer " + token},
		protocol.HeaderVersion:  {strconv.Itoa(protocol.Version)},
		protocol.HeaderInstance: {r.instance},
	}
}

func (r *relay) dial(ctx context.Context, route, credential string, config tunnel.DialConfig) (*tunnel.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	config.URL, config.Header, config.Client = r.url+route, r.header(credential), r.client
	session, err := tunnel.Dial(ctx, config)
	if err != nil {
		return nil, r.failure(err)
	}
	return session, nil
}

// send makes a plain request, and returns the body of a successful answer.
func (r *relay) send(ctx context.Context, method, route, token string, body []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, r.url+route, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header, request.Close = r.header(token), true
	request.Header.Set("Content-Type", "application/json")
	response, err := r.client.Do(request)
	if err != nil {
		return nil, r.failure(err)
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 {
		return nil, protocol.ReadError(response)
	}
	var answer bytes.Buffer
	if _, err := answer.ReadFrom(http.MaxBytesReader(nil, response.Body, protocol.MaxControlMessage)); err != nil {
		return nil, r.failure(err)
	}
	return answer.Bytes(), nil
}

// Reasons of the failures that come before any answer.
const (
	reasonUnreachable = "RELAY_UNREACHABLE"
	reasonCertificate = "RELAY_CERTIFICATE"
)

// failure gives an error of the network its next step. A refusal has one already.
func (r *relay) failure(err error) *protocol.Error {
	if refusal, ok := errors.AsType[*protocol.Error](err); ok {
		return refusal
	}
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		err = wrapped.Err
	}
	failure := &protocol.Error{
		Code: protocol.CodeCommandFailed, Reason: reasonUnreachable, Retriable: true,
		Message: fmt.Sprintf("cannot reach the relay at %s: %v", r.url, err),
		Hint:    "Check --relay, that the relay is running, and HTTPS_PROXY if this network needs one. 'device-relay hostagent doctor' tests each.",
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		failure.Reason = reasonCertificate
		failure.Hint = "If the relay's certificate is from a private authority, give --ca-file. Otherwise check the name in --relay and this machine's clock."
	}
	return failure
}
