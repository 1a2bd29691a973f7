package harness

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
)

// Params are the params of a JSON-RPC request. They are untyped, so that a test
// can send what no client of ours would.
type Params = map[string]any

// Failure is an error as agent-device reports it.
type Failure struct {
	Code      string `json:"code"`
	Message   string `json:"message"`
	Hint      string `json:"hint"`
	Retriable bool   `json:"retriable"`
	Details   struct {
		Reason string `json:"reason"`
	} `json:"details"`
}

// Reply is an HTTP response, with the JSON-RPC envelope decoded if it has one.
type Reply struct {
	Status int
	Header http.Header
	Body   []byte
	// Data is result.data.
	Data jsontext.Value
	// Error is error.data, or at least its message. It is nil after a success.
	Error *Failure
	// RPCCode is error.code.
	RPCCode int
}

// Get reads a value of Data by a gjson path, such as "lease.leaseId".
func (r Reply) Get(path string) gjson.Result { return gjson.GetBytes(r.Data, path) }

func (r Reply) String() string {
	return fmt.Sprintf("status %d: %s", r.Status, tail(string(bytes.TrimSpace(r.Body))))
}

// OK fails t unless the request succeeded.
func (r Reply) OK(t T) Reply {
	t.Helper()
	if r.Error != nil || r.Status >= http.StatusBadRequest {
		t.Fatalf("want success, got %v", r)
	}
	return r
}

// Refused fails t unless the request failed with this code and, if one is given, this reason.
func (r Reply) Refused(t T, code, reason string) Failure {
	t.Helper()
	if r.Error == nil || r.Error.Code != code || reason != "" && r.Error.Details.Reason != reason {
		t.Fatalf("want %s %s, got %v", code, reason, r)
	}
	return *r.Error
}

func (r *Reply) decode() {
	envelope := gjson.ParseBytes(r.Body)
	if strings.Contains(r.Header.Get("Content-Type"), "ndjson") {
		envelope = gjson.GetBytes(r.Body, `..#(type=="response").response`)
	}
	r.Data = jsontext.Value(envelope.Get("result.data").Raw)
	if failure := envelope.Get("error"); failure.IsObject() {
		r.RPCCode = int(failure.Get("code").Int())
		r.Error = &Failure{Message: failure.Get("message").String()}
		_ = json.Unmarshal([]byte(failure.Get("data").Raw), r.Error) // some errors have no data
	}
}

// Client calls a relay or a daemon over plain HTTP, as curl would. It costs far
// less than a [Job]. Copy it to change a field.
type Client struct {
	URL string
	// Token is sent as a Bearer token, if it is set.
	Token string
	// Tenant is whose leases [Client.Allocate] asks for.
	Tenant string
	Header http.Header
	// HTTP defaults to [http.DefaultClient].
	HTTP *http.Client
}

// Client returns a client with a tenant's usual token.
func (r *Relay) Client(t T, tenant string) Client {
	t.Helper()
	return Client{URL: r.URL, Token: r.Token(t, tenant), Tenant: tenant, HTTP: r.http}
}

func newHTTPClient(t T) *http.Client {
	const concurrentCallers = 256
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: concurrentCallers}}
	t.Cleanup(client.CloseIdleConnections)
	return client
}

// Open sends a request and leaves the response's body to the caller.
func (c Client) Open(ctx context.Context, method, path string, body io.Reader) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.URL+path, body)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	if c.Token != "" {
		request.Header.Set("Authorization", "Bearer "+c.Token)
	}
	for name, values := range c.Header {
		request.Header[http.CanonicalHeaderKey(name)] = values
	}
	return cmp.Or(c.HTTP, http.DefaultClient).Do(request)
}

// Send sends a request and reads the whole reply. Like the other methods that
// return an error, it is for goroutines and for requests that may be cut off.
func (c Client) Send(ctx context.Context, method, path string, body io.Reader) (Reply, error) {
	response, err := c.Open(ctx, method, path, body)
	if err != nil {
		return Reply{}, err
	}
	defer response.Body.Close()
	reply := Reply{Status: response.StatusCode, Header: response.Header}
	reply.Body, err = io.ReadAll(response.Body)
	if strings.HasSuffix(path, "/rpc") {
		reply.decode()
	}
	return reply, err
}

// Do is [Client.Send] for a request that must be answered.
func (c Client) Do(t T, method, path, body string) Reply {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	reply, err := c.Send(ctx, method, path, strings.NewReader(body))
	Check(t, err)
	return reply
}

// Envelope is the body of a JSON-RPC request. method follows "agent_device.".
func Envelope(method string, params Params) string {
	body, err := json.Marshal(Params{"jsonrpc": "2.0", "id": "1", "method": "agent_device." + method, "params": params})
	if err != nil {
		panic(err) // params that are not JSON are a mistake in the test
	}
	return string(body)
}

// Call calls a method such as "command" or "lease.allocate".
func (c Client) Call(t T, method string, params Params) Reply {
	t.Helper()
	return c.Do(t, http.MethodPost, "/rpc", Envelope(method, params))
}

// TryCall is [Client.Call] that returns its error.
func (c Client) TryCall(ctx context.Context, method string, params Params) (Reply, error) {
	return c.Send(ctx, http.MethodPost, "/rpc", strings.NewReader(Envelope(method, params)))
}

// Lease is a granted lease and the client that holds it.
type Lease struct {
	Client    Client `json:"-"`
	ID        string `json:"leaseId"`
	Tenant    string `json:"tenantId"`
	Run       string `json:"runId"`
	Backend   string `json:"backend"`
	DeviceKey string `json:"deviceKey"`
	ExpiresAt int64  `json:"expiresAt"`
}

// Allocation completes the params of an allocate with the client's tenant and a new run.
func (c Client) Allocation(params Params) Params {
	all := Params{"tenantId": c.Tenant, "runId": newRunID()}
	for key, value := range params {
		all[key] = value
	}
	return all
}

// Allocate takes a lease. params, which may be nil, add to [Client.Allocation]'s.
func (c Client) Allocate(t T, params Params) Lease {
	t.Helper()
	return c.LeaseIn(t, c.Call(t, "lease.allocate", c.Allocation(params)))
}

// LeaseIn returns the lease that a reply grants.
func (c Client) LeaseIn(t T, reply Reply) Lease {
	t.Helper()
	lease := Lease{Client: c}
	Check(t, json.Unmarshal([]byte(reply.OK(t).Get("lease").Raw), &lease))
	return lease
}

// Params are those of a command under the lease, in the session "job". Add to
// them, or to their "flags" and "meta", for [Client.Call].
func (l Lease) Params(command string, positionals ...string) Params {
	return Params{
		"session": "job", "command": command, "positionals": positionals, "flags": Params{},
		"meta": Params{"tenantId": l.Tenant, "runId": l.Run, "leaseId": l.ID, "sessionIsolation": "tenant"},
	}
}

// Command sends a command under the lease.
func (l Lease) Command(t T, command string, positionals ...string) Reply {
	t.Helper()
	return l.Client.Call(t, "command", l.Params(command, positionals...))
}

// Heartbeat renews the lease.
func (l Lease) Heartbeat(t T) Reply {
	t.Helper()
	return l.Client.Call(t, "lease.heartbeat", Params{"leaseId": l.ID})
}

// Release gives the lease up.
func (l Lease) Release(t T) Reply {
	t.Helper()
	return l.Client.Call(t, "lease.release", Params{"leaseId": l.ID})
}
