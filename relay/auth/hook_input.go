package auth

import (
	"cmp"
	"net/http"
	"net/url"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
)

// daemonRequest is the form into which agent-device's daemon puts every request
// before it calls the hook. Hooks read it, so it is rebuilt here field for field.
type daemonRequest struct {
	Token       string `json:"token"`
	Session     string `json:"session"`
	Command     string `json:"command"`
	Positionals any    `json:"positionals"`
	Input       raw    `json:"input,omitzero"`
	Runtime     raw    `json:"runtime,omitzero"`
	Flags       fields `json:"flags,omitzero"`
	Meta        fields `json:"meta,omitzero"`
}

type raw = jsontext.Value

// fields is an object whose values pass through as the caller sent them.
type fields map[string]raw

func rawOf(value gjson.Result) raw {
	if !value.Exists() {
		return nil
	}
	return raw(value.Raw)
}

func fieldsOf(object gjson.Result) fields {
	if !object.IsObject() {
		return nil
	}
	all := fields{}
	for name, value := range object.Map() {
		all[name] = rawOf(value)
	}
	return all
}

// take sets name to the first of sources that params has.
func (f fields) take(params gjson.Result, name string, sources ...string) {
	for _, source := range sources {
		if value := params.Get(source); value.Type != gjson.Null {
			f[name] = rawOf(value)
			return
		}
	}
}

// hookInput is the hook's one argument, as a line of JSON.
func hookInput(r *http.Request, rpc *RPC, token string) ([]byte, error) {
	input := struct {
		Headers       map[string]string `json:"headers"`
		RPCRequest    raw               `json:"rpcRequest"`
		DaemonRequest daemonRequest     `json:"daemonRequest"`
	}{Headers: nodeHeaders(r)}
	if rpc != nil {
		input.RPCRequest, input.DaemonRequest = rpc.Body, describeRPC(gjson.ParseBytes(rpc.Body))
	} else {
		input.RPCRequest, input.DaemonRequest = raw(`{"jsonrpc":"2.0","id":null,"method":"agent_device.command"}`), describeRoute(r)
	}
	input.DaemonRequest.Token = token
	return json.Marshal(input, jsontext.AllowInvalidUTF8(true))
}

// nodeHeaders spells headers as Node's http module does.
func nodeHeaders(r *http.Request) map[string]string {
	headers := map[string]string{"host": r.Host}
	for name, values := range r.Header {
		separator := ", "
		if name == "Cookie" {
			separator = "; "
		}
		headers[strings.ToLower(name)] = strings.Join(values, separator)
	}
	return headers
}

func describeRPC(envelope gjson.Result) daemonRequest {
	params := envelope.Get("params")
	request := daemonRequest{Session: cmp.Or(params.Get("session").Str, "default"), Positionals: []string{}, Meta: fields{}}
	_, method, _ := strings.Cut(envelope.Get("method").Str, ".")
	request.Command = strings.ReplaceAll(method, ".", "_")
	switch method {
	case "command":
		request.Command = params.Get("command").Str
		request.Input, request.Runtime, request.Flags = rawOf(params.Get("input")), rawOf(params.Get("runtime")), fieldsOf(params.Get("flags"))
		if positionals := params.Get("positionals"); positionals.IsArray() {
			request.Positionals = rawOf(positionals)
		}
		if meta := fieldsOf(params.Get("meta")); meta != nil {
			request.Meta = meta
		}
	case "install_from_source":
		request.Command, request.Flags = "install_source", fields{}
		request.Flags.take(params, "platform", "platform")
		request.Meta.take(params, "requestId", "requestId")
		request.Meta.take(params, "installSource", "source")
		request.Meta.take(params, "retainMaterializedPaths", "retainPaths")
		request.Meta.take(params, "materializedPathRetentionMs", "retentionMs")
	case "release_materialized_paths":
		request.Meta.take(params, "requestId", "requestId")
		request.Meta.take(params, "materializationId", "materializationId")
	default:
		describeLeaseCall(&request, params)
	}
	if request.Meta["requestId"] == nil {
		request.Meta["requestId"] = quote("req:" + envelope.Get("id").String() + ":" + newID())
	}
	return request
}

func describeLeaseCall(request *daemonRequest, params gjson.Result) {
	request.Meta.take(params, "tenantId", "tenantId", "tenant")
	request.Meta.take(params, "leaseTtlMs", "ttlMs")
	request.Meta.take(params, "leaseRetainOnClose", "retainOnClose")
	request.Meta.take(params, "leaseBackend", "backend")
	request.Meta.take(params, "leaseProvider", "leaseProvider", "provider")
	for _, name := range []string{"runId", "leaseId", "deviceKey", "clientId"} {
		request.Meta.take(params, name, name)
	}
	if request.Command == "lease_allocate" {
		request.Flags = fields{}
		for _, name := range []string{"platform", "target", "device", "udid", "serial"} {
			request.Flags.take(params, name, name)
		}
	}
}

// describeRoute gives a route the command name that the daemon gives it. Routes
// that a daemon lacks go by their segment after /api/.
func describeRoute(r *http.Request) daemonRequest {
	path := strings.Split(strings.Trim(strings.TrimPrefix(r.URL.EscapedPath(), "/agent-device/"), "/"), "/")
	for i, segment := range path {
		path[i], _ = url.PathUnescape(segment) // EscapedPath is well formed
	}
	request := daemonRequest{Session: "default", Positionals: path[1:]}
	switch {
	case path[0] == "artifacts" && len(path) == 1:
		request.Command = "list_artifacts"
	case path[0] == "artifacts", path[0] == "upload" && r.Method == http.MethodGet:
		request.Command = "download_artifact"
	case path[0] == "sessions" && len(path) == 5:
		request.Command, request.Positionals = "request_diagnostics", []string{path[1], path[3]}
	case path[0] == "api" && len(path) > 1:
		request.Command, request.Positionals = path[1], path[2:]
	default:
		request.Command = path[0]
	}
	if tenant := r.Header.Get(headerTenant); tenant != "" {
		request.Meta = fields{"tenantId": quote(tenant)}
	}
	return request
}

func quote(text string) raw {
	quoted, _ := jsontext.AppendQuote(nil, text) // replaces bad UTF-8, which is all that it reports
	return quoted
}
