package protocol

import (
	"net/http"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// Routes that host agents and replicas call.
const (
	RouteJoin  = "/api/host/join"
	RouteCalls = "/api/host/calls"
	RouteBulk  = "/api/host/bulk"
	// RoutePeer is the prefix of everything that one replica asks of another.
	RoutePeer = "/api/peer/"
)

// Headers of our own.
const (
	// HeaderRequestID is set on every response before its handler runs. It names
	// the request in its error and in the logs of the relay and the host.
	HeaderRequestID = "X-Request-Id"
	// HeaderVersion carries [Version] when a host joins or dials.
	HeaderVersion = "X-Device-Relay-Protocol"
	// HeaderInstance names one run of a host agent, so that the relay can tell a
	// reconnect from a second machine with a copied credential.
	HeaderInstance = "X-Device-Relay-Instance"
)

// WriteJSON answers a request with body.
func WriteJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	// An error here means that the caller has gone; there is nobody left to tell.
	_ = json.MarshalWrite(w, body, jsontext.AllowInvalidUTF8(true))
}
