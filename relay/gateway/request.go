package gateway

import (
	"cmp"
	"fmt"
	"math"
	"net/http"
	"slices"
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

// scope is whose the request says it is, wherever it says so.
type scope struct {
	// tenants can differ and still be right: the CLI's placeholder is one.
	tenants                              [2]string
	run, leaseID                         string
	provider, backend, client, deviceKey string
	isolated                             bool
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

// readScope reads key if it says whose the request is. None of this is passed on.
func (r *request) readScope(key string) bool {
	switch key {
	case "tenant", "tenantId":
		r.stateTenant(r.word(key))
	case "runId":
		r.agree(&r.run, r.word(key), "run")
	case "leaseId":
		r.agree(&r.leaseID, strings.ToLower(r.word(key)), "lease")
	case "sessionIsolation":
		r.isolated = strings.EqualFold(r.word(key), "tenant") || r.isolated
	case "leaseProvider", "provider":
		r.provider = cmp.Or(r.provider, r.word(key))
	case "leaseBackend":
		r.backend = cmp.Or(r.backend, r.word(key))
	case "clientId":
		r.client = cmp.Or(r.client, r.word(key))
	case "deviceKey":
		r.deviceKey = cmp.Or(r.deviceKey, r.word(key))
	default:
		return false
	}
	return true
}

func (r *request) stateTenant(tenant string) {
	switch {
	case slices.Contains(r.tenants[:], tenant):
	case r.tenants[0] == "":
		r.tenants[0] = tenant
	default:
		r.agree(&r.tenants[1], tenant, "tenant")
	}
}

func (r *request) agree(known *string, stated, what string) {
	if *known == "" {
		*known = stated
	} else if stated != "" && stated != *known {
		r.refuse(&protocol.Error{
			Code: protocol.CodeUnauthorized, Reason: refusal.ReasonScopeMismatch,
			Message: "The request names more than one " + what, Hint: "State the same " + what + " in params, meta, flags and every step.",
		})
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

// object yields the names in the next value, each of whose values must be read.
// Null counts as an empty object.
func (r *request) object(what string) func(yield func(value) bool) {
	return func(yield func(value) bool) {
		if !r.enter('{') {
			if !r.next().absent() {
				r.invalid(what, "an object")
			}
			return
		}
		for r.more() && yield(r.next()) {
		}
	}
}

// string reads a string, or null as an empty one.
func (r *request) string(what string) string {
	v := r.next()
	if !v.isString() && !v.absent() {
		r.invalid(what, "a string")
	}
	return v.str()
}

// word reads a string without the space around it.
func (r *request) word(what string) string { return strings.TrimSpace(r.string(what)) }

func (r *request) label(what string) string {
	label := r.string(what)
	if len(label) > maxLabel {
		r.invalid(what, fmt.Sprintf("at most %d bytes long", maxLabel))
	}
	return label
}

// duration converts a number of milliseconds, and reports whether v is one.
func (r *request) duration(what string, v value) (time.Duration, bool) {
	if v.absent() {
		return 0, false
	}
	ms, err := strconv.ParseFloat(string(v), 64)
	if err != nil || ms != math.Trunc(ms) {
		r.invalid(what, "a whole number of milliseconds")
		return 0, false
	}
	const farthest = 1e12 // beyond every limit, and within a Duration
	return time.Duration(max(-farthest, min(ms, farthest))) * time.Millisecond, true
}

func (r *request) refuse(reason *protocol.Error) { r.refused = cmp.Or(r.refused, reason) }

func (r *request) invalid(what, want string) {
	if r.refused == nil {
		r.refused = refusal.Invalid(reasonBadParams, "Invalid params: "+what+" must be "+want, "Correct the request and send it again.")
	}
}
