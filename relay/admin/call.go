package admin

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
)

// Limits on a request, far above any real one.
const (
	maxBody        = 64 << 10
	maxSearchWords = 16
	maxSearchText  = 1024
)

const defaultPageSize = 100

// call is one request that has been admitted.
type call struct {
	w         http.ResponseWriter
	r         *http.Request
	ctx       context.Context
	query     url.Values
	principal auth.Principal
}

func (c *call) reply(body any) error {
	protocol.WriteJSON(c.w, http.StatusOK, body)
	return nil
}

func (c *call) replyEmpty() error {
	c.w.WriteHeader(http.StatusNoContent)
	return nil
}

// decode refuses unknown keys, so that a misspelt setting is not taken for done.
func (c *call) decode(into any) error {
	err := json.UnmarshalRead(http.MaxBytesReader(c.w, c.r.Body, maxBody), into, json.RejectUnknownMembers(true))
	if err == nil {
		return nil
	}
	// The decoder's own message may quote the body, which may hold a token.
	problem := "is not valid JSON"
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		problem = fmt.Sprintf("is larger than %d KiB", maxBody>>10)
	} else if semantic, ok := errors.AsType[*json.SemanticError](err); ok {
		problem = fmt.Sprintf("has an unknown key or a value of the wrong type at %q", semantic.JSONPointer)
	}
	return invalid("the request's body "+problem, describedHint)
}

const describedHint = "GET " + protocol.RouteAdmin + "/openapi.yaml describes each request."

// number reads a whole number from the query.
func (c *call) number(name string, fallback, least, most int64) (int64, error) {
	if c.query.Get(name) == "" {
		return fallback, nil
	}
	n, err := strconv.ParseInt(c.query.Get(name), 10, 64)
	if err != nil || n < least || n > most {
		return 0, invalid(fmt.Sprintf("%s must be a whole number from %d to %d", name, least, most), describedHint)
	}
	return n, nil
}

// listing is the part of a query that all listings share.
type listing struct {
	limit int
	// after is the sort key of the last item on the page before.
	after string
	words []string
	state string
}

// listing reads the query of a listing whose items have one of states.
func (c *call) listing(states ...string) (listing, error) {
	limit, err := c.number("limit", defaultPageSize, 1, protocol.MaxPageSize)
	if err != nil {
		return listing{}, err
	}
	after, err := base64.RawURLEncoding.DecodeString(c.query.Get("cursor"))
	if err != nil {
		return listing{}, errCursor()
	}
	search := c.query.Get("q")
	l := listing{limit: int(limit), after: string(after), words: strings.Fields(strings.ToLower(search)), state: c.query.Get("state")}
	if len(search) > maxSearchText || len(l.words) > maxSearchWords {
		return listing{}, invalid(fmt.Sprintf("a search takes at most %d words and %d bytes", maxSearchWords, maxSearchText), "Search for less.")
	}
	if l.state != "" && !slices.Contains(states, l.state) {
		return listing{}, invalid(fmt.Sprintf("this listing has no state %q", l.state), "Its states are: "+strings.Join(states, ", ")+".")
	}
	return l, nil
}

func errCursor() error {
	return invalid("the cursor is not one that the relay gave", `Pass the "next" of the page before, unchanged.`)
}

// matches reports whether an item with this state and these texts was asked for.
func (l listing) matches(state string, texts ...string) bool {
	if l.state != "" && l.state != state {
		return false
	}
	if len(l.words) == 0 {
		return true
	}
	text := strings.ToLower(state + " " + strings.Join(texts, " "))
	return !slices.ContainsFunc(l.words, func(word string) bool { return !strings.Contains(text, word) })
}

// allows reports whether value passes the query's exact filter of that name.
func (c *call) allows(filter, value string) bool {
	wanted := c.query.Get(filter)
	return wanted == "" || wanted == value
}

func invalid(message, hint string) error {
	return &protocol.Error{Code: protocol.CodeInvalidArgs, Reason: "BAD_REQUEST", Message: message, Hint: hint}
}

func notFound(message, hint string) error {
	return &protocol.Error{Status: http.StatusNotFound, Code: protocol.CodeInvalidArgs, Reason: "NOT_FOUND", Message: message, Hint: hint}
}
