package protocol

import (
	"errors"
	"net/http"

	"github.com/go-json-experiment/json"
)

// Code is the class of an error, in agent-device's vocabulary.
type Code string

// The codes that the relay and the host agent answer with.
const (
	CodeInvalidArgs     Code = "INVALID_ARGS"
	CodeUnauthorized    Code = "UNAUTHORIZED"
	CodeDeviceInUse     Code = "DEVICE_IN_USE"
	CodeDeviceNotFound  Code = "DEVICE_NOT_FOUND"
	CodeSessionNotFound Code = "SESSION_NOT_FOUND"
	CodeUnsupported     Code = "UNSUPPORTED_OPERATION"
	CodeCommandFailed   Code = "COMMAND_FAILED"
)

// Error is a failure that is fit to show to whoever made the request. It holds
// no token, no host path and no other tenant's name.
type Error struct {
	// Status is the HTTP status. Zero means the usual one for Code.
	Status int  `json:"status,omitzero"`
	Code   Code `json:"code"`
	// Reason is a constant for programs to match, and a label in metrics.
	Reason  string `json:"reason,omitzero"`
	Message string `json:"message"`
	// Hint says what to do next.
	Hint      string `json:"hint,omitzero"`
	Retriable bool   `json:"retriable,omitzero"`
}

func (e *Error) Error() string { return e.Message }

// HTTPStatus is the status of a response that carries e.
func (e *Error) HTTPStatus() int {
	switch {
	case e.Status >= 400 && e.Status <= 599:
		return e.Status
	case e.Code == CodeInvalidArgs:
		return http.StatusBadRequest
	case e.Code == CodeUnauthorized:
		return http.StatusUnauthorized
	case e.Code == CodeSessionNotFound:
		return http.StatusNotFound
	case e.Retriable:
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError
}

// AsError returns the [Error] in err's chain. Any other error may hold private
// detail, so it becomes a general one; the caller logs the original.
func AsError(err error) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	return &Error{
		Code: CodeCommandFailed, Reason: "INTERNAL",
		Message: "The request failed inside device-relay",
		Hint:    "Ask the pool's admin to look at the logs of the relay and the host.",
	}
}

// ErrorBody is how every route but /rpc reports a failure.
type ErrorBody struct {
	OK        bool   `json:"ok"`
	Error     string `json:"error"`
	Code      Code   `json:"code"`
	Reason    string `json:"reason,omitzero"`
	Hint      string `json:"hint,omitzero"`
	Retriable bool   `json:"retriable,omitzero"`
	RequestID string `json:"requestId,omitzero"`
}

// WriteError answers a request outside /rpc with err.
func WriteError(w http.ResponseWriter, err error) {
	e := AsError(err)
	WriteJSON(w, e.HTTPStatus(), ErrorBody{
		Error: e.Message, Code: e.Code, Reason: e.Reason, Hint: e.Hint, Retriable: e.Retriable,
		RequestID: w.Header().Get(HeaderRequestID),
	})
}

// maxErrorBody bounds what is read of a refusal, which may come from a proxy.
const maxErrorBody = 64 << 10

// ReadError returns the failure that an unsuccessful response reports.
func ReadError(response *http.Response) *Error {
	var body ErrorBody
	err := json.UnmarshalRead(http.MaxBytesReader(nil, response.Body, maxErrorBody), &body)
	if err != nil || body.Error == "" {
		return &Error{
			Status: response.StatusCode, Code: CodeCommandFailed,
			Message:   "the server answered " + response.Status,
			Hint:      "Check that the URL is the relay's, and that any proxy in front passes requests and websockets on.",
			Retriable: response.StatusCode >= http.StatusInternalServerError,
		}
	}
	return &Error{
		Status: response.StatusCode, Code: body.Code, Reason: body.Reason,
		Message: body.Error, Hint: body.Hint, Retriable: body.Retriable,
	}
}
