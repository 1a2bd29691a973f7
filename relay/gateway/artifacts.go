package gateway

import (
	"cmp"
	"encoding/base64"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/device-relay/device-relay/protocol"
)

const (
	// directoryArtifact is the type that the client unpacks instead of saving.
	directoryArtifact = "test-artifacts"
	// captureField holds the path of a recording, which is named when that starts
	// and written when it stops.
	captureField  = "outPath"
	ticketPurpose = "artifact path"
)

var (
	// companionSuffix is what a daemon adds to a recording's name for its other files.
	companionSuffix = regexp.MustCompile(`^(\.gesture-telemetry\.json|\.part-\d{3,4}\.(mp4|mov|webm))$`)
	unsafeInName    = regexp.MustCompile(`[^A-Za-z0-9._-]`)
	// dataExtensions are those of files that no tool runs or loads for lying in a folder.
	dataExtensions = strings.Fields(".png .jpg .mp4 .mov .webm .log .txt .json .ndjson .xml .har .gz .zip .data .trace .perfetto-trace .hprof .memgraph")
)

// artifact is an entry of "artifacts": a file to download, or a line of a listing.
type artifact struct {
	ID         string         `json:"id,omitzero"`
	ArtifactID *string        `json:"artifactId,omitzero"`
	Field      string         `json:"field,omitzero"`
	Type       string         `json:"artifactType,omitzero"`
	FileName   string         `json:"fileName,omitzero"`
	LocalPath  string         `json:"localPath,omitzero"`
	Rest       jsontext.Value `json:",embed"`
}

func (g *guard) checkArtifacts(entries *[]jsontext.Value) error {
	for i, entry := range *entries {
		if entry.Kind() != '{' {
			continue
		}
		var a artifact
		err := json.Unmarshal(entry, &a, jsontext.AllowInvalidUTF8(true))
		if err != nil {
			return err
		}
		if a.ID != "" && g.command.Name == protocol.CommandArtifacts {
			a.ID = protocol.Routed(g.lease.Handle, a.ID)
		}
		if a.ArtifactID != nil {
			g.confine(&a)
		}
		if (*entries)[i], err = json.Marshal(&a, jsontext.AllowInvalidUTF8(true)); err != nil {
			return err
		}
	}
	return nil
}

// confine decides where the client writes an artifact: where it asked, or else
// under a name of ours in its working directory.
func (g *guard) confine(a *artifact) {
	*a.ArtifactID = protocol.Routed(g.lease.Handle, *a.ArtifactID)
	asked := strings.TrimSpace(g.asked) != "" && a.Field == g.command.ArtifactField
	if asked {
		a.LocalPath = g.asked
	} else {
		a.LocalPath = g.capturePath(a.LocalPath)
	}
	if a.Type == directoryArtifact && (!asked || g.command.Name != protocol.CommandTest) {
		a.Type = ""
	}
	if a.LocalPath != "" {
		_, a.FileName = splitPath(a.LocalPath)
		return
	}
	prefix := "agent-device-" + g.lease.Handle
	_, name := splitPath(strings.TrimPrefix(a.FileName, prefix))
	name = unsafeInName.ReplaceAllString(cmp.Or(name, "artifact"), "_")
	name = name[max(0, len(name)-100):]
	if !slices.Contains(dataExtensions, path.Ext(name)) {
		name += ".bin"
	}
	if name[0] != '.' && name[0] != '-' {
		prefix += "-"
	}
	a.FileName = prefix + name
}

// pathForHost is what the daemon is told of the asked path. For a capture, the
// folder is replaced by a ticket that holds the whole path and our signature. The
// daemon hands that back at the stop, so any replica knows what was asked for.
func (g *guard) pathForHost() string {
	if g.command.ArtifactField != captureField || strings.TrimSpace(g.asked) == "" {
		return g.asked
	}
	_, name := splitPath(g.asked)
	claim := g.lease.Handle + "~" + base64.RawURLEncoding.EncodeToString([]byte(g.asked))
	return "/" + claim + "~" + g.signer.Sign(ticketPurpose, claim) + "/" + name
}

// cutTicket finds a ticket of this lease in text, and returns the path that it holds.
func (g *guard) cutTicket(text string) (before, after, asked string, ok bool) {
	before, after, ok = strings.Cut(text, "/"+g.lease.Handle+"~")
	if !ok || g.forged {
		return "", "", "", false
	}
	ticket, after, ok := strings.Cut(after, "/")
	if ok && (ticket != g.ticket || ticket == "") {
		encoded, signature, _ := strings.Cut(ticket, "~")
		decoded, err := base64.RawURLEncoding.DecodeString(encoded)
		if g.forged = err != nil || !g.signer.Verify(ticketPurpose, g.lease.Handle+"~"+encoded, signature); !g.forged {
			g.ticket, g.signed = ticket, string(decoded)
		}
	}
	return before, after, g.signed, ok && !g.forged
}

// capturePath returns the caller's path for a file of a capture that it started, or "".
func (g *guard) capturePath(stated string) string {
	_, name, asked, ok := g.cutTicket(stated)
	if !ok {
		return ""
	}
	dir, askedName := splitPath(asked)
	if name == askedName+".mp4" && path.Ext(askedName) == "" { // as a daemon completes a recording's name
		return dir + name
	}
	suffix, sibling := strings.CutPrefix(name, strings.TrimSuffix(askedName, path.Ext(askedName)))
	if name == askedName || (sibling && companionSuffix.MatchString(suffix)) {
		return dir + name
	}
	return ""
}

// splitPath splits a path of the caller's, whose machine may run Windows.
func splitPath(p string) (dir, name string) {
	i := strings.LastIndexAny(p, `/\`) + 1
	return p[:i], p[i:]
}
