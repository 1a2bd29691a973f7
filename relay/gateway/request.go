package gateway

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/refusal"
)

// The reasons of the reader's refusals.
const (
	reasonBadJSON       = "INVALID_JSON"
	reasonBadEnvelope   = "INVALID_ENVELOPE"
	reasonUnknownMethod = "UNKNOWN_METHOD"
	reasonBadParams     = "INVALID_PARAMS"
	reasonDenied        = "POLICY_DENIED"
	reasonHostInput     = "REMOTE_HOST_INPUT_DENIED"
)

const envelopeHint = `POST one JSON object: {"jsonrpc":"2.0","id":1,"method":"agent_device.command","params":{...}}.`

// request is a call as read: the fields that are policed, and the rest as it will
// be passed on. Every method's params are read alike, since they may come before
// the method does.
type request struct {
	scanner
	// rpcID is the envelope's id.
	rpcID value
	token string
	// refused is the first rule that the request breaks. It is kept until the
	// caller is known, whose token may come later in the text.
	refused *protocol.Error

	step
	// unscoped is set for the two methods that have no place for a tenant or lease.
	unscoped   bool
	session    string
	hasSession bool
	scope
	ttl, wait     time.Duration
	hasWait       bool
	retainOnClose bool

	// selector is all that the request and its steps say of the device.
	selector     leasing.Selector
	lockPlatform string
	// stripsConflicts is lockPolicy "strip", under which a selector gives way to the lock.
	stripsConflicts bool
	// runsTests is set if the command or one of its steps is "test".
	runsTests bool

	meta      members
	requestID string
	progress  bool
	upload    string
	source    value
	// sourceKind is the kind of source.
	sourceKind string
	// askedPaths is meta.clientArtifactPaths.
	askedPaths struct{ path, outPath, artifactsDir string }
}

// step is the part that a command has in common with a step of a batch.
type step struct {
	command protocol.Command
	// name is the command as stated.
	name string
	// args are the first positionals, of argCount.
	args     [3]string
	argCount int
	// opensFile is set if any positional is a file: URL.
	opensFile bool
	// params holds positionals, input and runtime.
	params, flags members
}

// emptied returns a blank request that keeps the buffers of r.
func (r *request) emptied() request {
	return request{
		scanner: scanner{decoder: r.decoder, buffer: r.buffer},
		step:    step{params: r.params[:0], flags: r.flags[:0]}, meta: r.meta[:0],
	}
}

// read fails for a body that is no call. A call that breaks a rule sets refused.
func (r *request) read(body []byte) error {
	r.start(body)
	var version, method string
	hasParams := false
	for name := range r.object("") {
		switch name.str() {
		case "jsonrpc":
			version = r.next().str()
		case "method":
			method = r.next().str()
		case "id":
			r.rpcID = r.next()
		case "params":
			hasParams = r.peek() == '{'
			r.readParams()
		default:
			r.next()
		}
	}
	if err := r.finish(); err != nil {
		r.rpcID = ""
		return refusal.Invalid(reasonBadJSON, fmt.Sprintf("Parse error: %.300s", strings.TrimPrefix(err.Error(), "jsontext: ")), envelopeHint)
	}
	if r.rpcID != "" && strings.IndexByte("{[tf", r.rpcID[0]) >= 0 {
		r.rpcID, version = "", ""
	}
	if version != "2.0" || method == "" {
		return refusal.Invalid(reasonBadEnvelope, "Invalid Request: the body is not one JSON-RPC 2.0 call", envelopeHint)
	}
	if err := r.adoptMethod(method); err != nil {
		return err
	}
	if !hasParams {
		return refusal.Invalid(reasonBadParams, "Invalid params: params must be an object", envelopeHint)
	}
	r.check(&r.step, r.upload != "")
	r.checkSource()
	r.session = cmp.Or(r.session, leasing.DefaultSession)
	return nil
}

// adoptMethod turns any method into the command that it stands for.
func (r *request) adoptMethod(method string) error {
	name, ok := strings.CutPrefix(method, "agent_device.")
	if !ok {
		name, ok = strings.CutPrefix(method, "agent-device.")
	}
	switch name {
	case "command":
	case "lease.allocate":
		r.name = protocol.CommandAllocate
	case "lease.heartbeat":
		r.name = protocol.CommandHeartbeat
	case "lease.release":
		r.name = protocol.CommandRelease
	case "install_from_source":
		r.name, r.unscoped = protocol.CommandInstallSource, true
	case "release_materialized_paths":
		r.name, r.unscoped = protocol.CommandReleasePaths, true
	default:
		ok = false
	}
	if ok {
		return nil
	}
	return &protocol.Error{
		Status: http.StatusNotFound, Code: protocol.CodeInvalidArgs, Reason: reasonUnknownMethod,
		Message: fmt.Sprintf("Method not found: %.128s", method),
		Hint:    "Use agent_device.command, or agent_device.lease.allocate, .heartbeat or .release.",
	}
}

func (r *request) readParams() {
	for name := range r.object("params") {
		key := name.str()
		if r.readStepMember(&r.step, key) {
			continue
		}
		switch key {
		case "meta":
			r.readMeta()
		case "token":
			r.token = r.string(key)
		case "session":
			r.session, r.hasSession = r.label(key), true
		case "requestId":
			r.requestID = r.label(key)
		case "backend":
			r.backend = r.word(key)
		case "ttlMs":
			r.readTTL(key)
		case "waitMs":
			r.adoptWait(r.next())
		case "retainOnClose":
			r.retainOnClose = r.next() == "true"
		case "hostLabels":
			r.readHostLabels()
		case "source":
			r.readSource()
		case "retainPaths":
			r.meta.add(`"retainMaterializedPaths"`, r.once("retainMaterializedPaths"))
		case "retentionMs":
			r.readRetention()
		case "materializationId":
			r.meta.add(`"materializationId"`, r.once(key))
		default:
			if !r.readScope(key) && !r.readSelector(key) {
				r.checkFlag(key, r.next())
			}
		}
	}
}

// readMeta keeps only what it knows: meta is where the daemon's own settings go.
func (r *request) readMeta() {
	for name := range r.object("meta") {
		switch key := name.str(); key {
		case "debug", "includeCost", "responseLevel", "sessionExplicit":
			r.meta.add(name, r.next())
		case "retainMaterializedPaths", "materializationId":
			r.meta.add(value(`"`+key+`"`), r.once(key))
		case "materializedPathRetentionMs":
			r.readRetention()
		case "lockPolicy":
			policy := r.next()
			r.stripsConflicts = policy.str() == "strip"
			r.meta.add(name, policy)
		case "lockPlatform":
			if r.lockPlatform = r.word(key); r.lockPlatform != "" {
				r.meta.addString(name, r.lockPlatform)
			}
		case "requestProgress":
			kind := r.next()
			r.progress = kind.str() == "command" || kind.str() == "replay-test"
			r.meta.add(name, kind)
		case "requestId":
			r.requestID = r.label(key)
		case "uploadedArtifactId":
			r.upload = r.string(key)
		case "installSource":
			r.readSource()
		case "clientArtifactPaths":
			r.readAskedPaths()
		case "leaseTtlMs":
			r.readTTL(key)
		case "leaseRetainOnClose":
			r.retainOnClose = r.next() == "true"
		default:
			if !r.readScope(key) {
				r.next()
			}
		}
	}
}

// once reads the value of a key of meta that params may state too.
func (r *request) once(key string) value {
	if strings.Contains(string(r.meta), `"`+key+`":`) {
		r.invalid(key, "stated once")
	}
	return r.next()
}

func (r *request) readRetention() {
	if retention, ok := r.duration("retentionMs", r.once("materializedPathRetentionMs")); ok {
		r.meta.add(`"materializedPathRetentionMs"`, value(strconv.FormatInt(min(retention, maxRetention).Milliseconds(), 10)))
	}
}

func (r *request) readAskedPaths() {
	for name := range r.object("meta.clientArtifactPaths") {
		if path := r.askedPath(name.str()); path != nil {
			*path = r.string("each of meta.clientArtifactPaths")
		} else {
			r.next()
		}
	}
}

func (r *request) askedPath(field string) *string {
	switch field {
	case "path":
		return &r.askedPaths.path
	case "outPath":
		return &r.askedPaths.outPath
	case "artifactsDir":
		return &r.askedPaths.artifactsDir
	}
	return nil
}

func (r *request) readSource() {
	start := -1
	for name := range r.object("the install source") {
		if start < 0 {
			start = r.offset() - len(name)
		}
		if member := r.next(); name.str() == "kind" {
			r.sourceKind = member.str()
		}
	}
	if start >= 0 {
		r.source = "{" + r.since(start)
	}
}

func (r *request) readTTL(key string) {
	if ttl, ok := r.duration(key, r.next()); ok {
		// To the pool zero means the default, whereas a stated zero is too short.
		r.ttl = cmp.Or(ttl, -1)
	}
}

func (r *request) adoptWait(v value) {
	if wait, ok := r.duration("waitMs", v); ok {
		if wait < 0 || wait > maxWait {
			r.invalid("waitMs", fmt.Sprintf("between 0 and %d", maxWait.Milliseconds()))
		}
		r.wait, r.hasWait = wait, true
	}
}

func (r *request) waitOr(usual time.Duration) time.Duration {
	if r.hasWait {
		return r.wait
	}
	return usual
}
