package gateway

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/refusal"
)

// readStepMember reads key if a command and a step of a batch both have it.
func (r *request) readStepMember(s *step, key string) bool {
	switch key {
	case "command":
		s.name = r.string(key)
	case "positionals":
		r.readPositionals(s)
	case "flags":
		r.readOptions(&s.flags, key)
	case "input", "runtime":
		if r.peek() == 'n' {
			r.next()
			break
		}
		s.params = append(appendQuoted(s.params, key), ":{"...)
		r.readOptions(&s.params, key)
		s.params.end('}')
	default:
		return false
	}
	return true
}

func (r *request) readPositionals(s *step) {
	if !r.enter('[') {
		if !r.next().absent() {
			r.invalid("positionals", "an array of strings")
		}
		return
	}
	start := r.offset() - 1
	for ; r.more(); s.argCount++ {
		arg := r.next()
		if !arg.isString() {
			r.invalid("positionals", "an array of strings")
		}
		text := arg.str()
		s.opensFile = s.opensFile || isFileURL(text)
		if s.argCount < len(s.args) {
			s.args[s.argCount] = text
		}
	}
	s.params.add(`"positionals"`, r.since(start))
}

// readOptions passes on the members of flags, input or runtime, known or not,
// except those that name an owner, a device or something on the host.
func (r *request) readOptions(to *members, place string) {
	for name := range r.object(place) {
		key := name.str()
		switch {
		case key == "batchSteps":
			r.readSteps(to)
			continue
		// Here these are what to press, and whom the hints are for.
		case place == "input" && key == "target", place == "runtime" && key == "platform":
		case r.readScope(key), r.readSelector(key):
			continue
		}
		v := r.next()
		if key == "waitMs" && to == &r.flags {
			r.adoptWait(v)
		}
		if r.checkFlag(key, v) {
			to.add(name, v)
		}
	}
}

// checkFlag reports whether an option is passed on, and refuses one that is not allowed.
func (r *request) checkFlag(key string, v value) bool {
	switch key {
	// The client's own settings and secrets. Older clients send all that they have.
	case "token", "stateDir", "config", "remoteConfig", "androidDeviceAllowlist", "__proto__",
		"metroBearerToken", "metroProjectRoot", "metroRuntimeFile":
		return false
	case "saveScript", "sessionSaveScript", "launchConsole", "baseline", "stepsFile", "searchPath",
		"iosXctestrunFile", "iosXctestDerivedDataPath", "iosXctestEnvDir", "iosSimulatorDeviceSet":
		if v.on() {
			r.refuseHostInput(key, "Leave it out: it names a path on the device's host. Files come back as artifacts.")
		}
		return false
	case "shardAll", "shardSplit":
		if v.on() {
			r.deny("Tests cannot be sharded under one lease, which has one device", "Run one job for each shard; each gets its own device.")
		}
		return false
	case "shutdown":
		if v.on() {
			r.deny("A tenant cannot shut a device down", "Close without --shutdown. The host cleans the device when the lease ends.")
		}
		return false
	case "surface":
		if v.on() && v.str() != "app" {
			r.deny("Only an app's surface can be opened, not the host's", "Leave --surface out.")
		}
	case "launchUrl", "bundleUrl", "url":
		if isFileURL(v.str()) {
			r.denyFileURL()
		}
	}
	return !strings.HasPrefix(key, "daemon") && !strings.HasPrefix(key, "provider") && !strings.HasPrefix(key, "aws")
}

// readSteps holds each step of a batch to the rules of a command.
func (r *request) readSteps(to *members) {
	if !r.enter('[') {
		if !r.next().absent() {
			r.invalid("batchSteps", "an array")
		}
		return
	}
	*to = append(*to, `"batchSteps":[`...)
	s := new(step)
	for r.more() {
		*s = step{params: s.params[:0], flags: s.flags[:0]}
		for name := range r.object("a step of a batch") {
			if !r.readStepMember(s, name.str()) {
				r.invalid("a step of a batch", "made of command, positionals, input, flags and runtime")
				r.next()
			}
		}
		s.name = strings.ToLower(strings.TrimSpace(s.name))
		if r.check(s, false); s.command.Is(protocol.AtRelay) {
			r.deny(s.name+" cannot be a step of a batch", "Send it as a call of its own.")
		}
		*to = append(*to, '{')
		s.writeTo(to)
		to.end('}')
	}
	to.end(']')
}

func (s *step) writeTo(m *members) {
	m.addString(`"command"`, s.command.Name)
	*m = append(*m, s.params...)
	m.addObject(`"flags"`, s.flags)
}

// check looks up the step's command, and applies the rules that depend on it.
func (r *request) check(s *step, hasUpload bool) {
	var allowed bool
	s.command, allowed = protocol.LookupCommand(s.name)
	switch {
	case s.name == "":
		r.invalid("command", "the name of a command")
	case !allowed:
		r.deny(fmt.Sprintf("The command %.64q is not available through the relay", s.name),
			"A lease is one iOS or Android device, and commands that act on its host are refused. agent-device help lists the others.")
	case s.name == protocol.CommandOpen && s.opensFile:
		r.denyFileURL()
	case s.name == protocol.CommandTest:
		r.runsTests = true
	case s.command.Is(protocol.Installs) && s.name != protocol.CommandInstallSource && !hasUpload:
		r.refuseHostInput("appPath", "Name a file that exists where the CLI runs, so that it is uploaded. Batches upload nothing: install before the batch.")
	}
}

func (r *request) checkSource() {
	if r.name != protocol.CommandInstallSource {
		return
	}
	switch r.sourceKind {
	case "url", "github-actions-artifact":
	case "path":
		if r.upload == "" {
			r.refuseHostInput("installSource", `Use a "url" source, or a file that exists where the CLI runs, so that it is uploaded.`)
		}
	default:
		r.invalid("the install source's kind", `"url" or "github-actions-artifact"`)
	}
}

// isFileURL reads a scheme as URL parsers do, which skip spaces and control characters.
func isFileURL(text string) bool {
	rest := "file:"
	for i := 0; i < len(text) && rest != ""; i++ {
		switch c := text[i]; {
		case c <= ' ' || c >= 0x80:
		case c|0x20 == rest[0]:
			rest = rest[1:]
		default:
			return false
		}
	}
	return rest == ""
}

func (r *request) denyFileURL() {
	r.deny("A file: URL cannot be opened, since a simulator's files are its host's", "Serve the page over HTTP, or bundle it with the app.")
}

func (r *request) deny(message, hint string) {
	r.refuse(&protocol.Error{Code: protocol.CodeUnauthorized, Reason: reasonDenied, Message: message, Hint: hint})
}

func (r *request) refuseHostInput(field, hint string) {
	r.refuse(refusal.Invalid(reasonHostInput, "Remote requests cannot supply the host input "+field+".", hint))
}

// observes reports whether the command leaves the device as it is.
func (s *step) observes() bool {
	action := strings.ToLower(s.args[0])
	switch s.command.Name {
	case "clipboard":
		return action == "read"
	case "alert":
		return action == "" || action == "get" || action == "wait"
	case "keyboard":
		return action == "" || action == "get" || action == "status"
	}
	return s.command.Is(protocol.Observes)
}

// rebuild appends the call for the daemon of the lease with this handle. The only
// identity in it is the daemon's own scope, and the only device that of its policy.
func (r *request) rebuild(to members, handle, platform, callID, artifactPath string) []byte {
	// To "test" a platform is a filter, which skips the scripts that name none.
	if !r.runsTests || r.selector.Platform != "" {
		r.flags.addString(`"platform"`, platform)
	}
	to = append(to, `{"jsonrpc":"2.0",`...)
	to.add(`"id"`, cmp.Or(r.rpcID, "null"))
	to = append(to, `"method":"agent_device.command","params":{`...)
	to.addString(`"session"`, r.session)
	r.writeTo(&to)

	scope := protocol.DaemonScopeOf(handle)
	to = append(append(to, `"meta":{"sessionIsolation":"tenant",`...), r.meta...)
	to.addString(`"tenantId"`, scope.Tenant)
	to.addString(`"runId"`, scope.Run)
	to.addString(`"leaseId"`, scope.LeaseID)
	to.addString(`"requestId"`, cmp.Or(r.requestID, callID))
	if r.command.Name == protocol.CommandInstallSource {
		to.add(`"installSource"`, r.source)
	}
	if artifactPath != "" {
		to = append(to, `"clientArtifactPaths":{`...)
		to.addString(value(`"`+r.command.ArtifactField+`"`), artifactPath)
		to.end('}')
	}
	return append(to[:len(to)-1], "}}}"...)
}
