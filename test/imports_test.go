// Package test holds the rules that span the whole module.
package test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const module = "github.com/device-relay/device-relay/"

// allowed says which of our packages each may import, outside its tests. All may
// import protocol, except those that stand alone.
var allowed = map[string]string{
	"cli/device-relay": "cli",
	"cli":              "relay relay/admin relay/auth relay/certs relay/memory relay/store hostagent hostagent/builds hostagent/daemon hostagent/devices deploy leasing protocol/tunnel",

	"relay":         "relay/admin relay/auth relay/broker relay/certs relay/files relay/gateway relay/hub relay/memory relay/metrics relay/metro relay/store deploy/dirlock leasing protocol/tunnel",
	"relay/admin":   "relay/auth relay/broker relay/metrics relay/refusal relay/store leasing",
	"relay/gateway": "relay/auth relay/broker relay/files relay/hub relay/memory relay/metrics relay/refusal leasing protocol/call",
	"relay/files":   "relay/auth relay/broker relay/hub relay/memory relay/metrics relay/refusal relay/store leasing protocol/call protocol/tunnel",
	"relay/metro":   "relay/auth relay/broker relay/hub relay/metrics relay/refusal leasing protocol/tunnel",
	"relay/refusal": "relay/auth relay/broker leasing",
	"relay/broker":  "relay/hub relay/store leasing protocol/tunnel",
	"relay/hub":     "protocol/call protocol/tunnel",
	"relay/auth":    "relay/store leasing",
	"relay/certs":   "relay/store",
	"relay/metrics": "leasing",
	"relay/store":   "leasing",

	"relay/store/storetest": "relay/store",

	"hostagent":         "hostagent/bridge hostagent/builds hostagent/daemon hostagent/devices hostagent/forward hostagent/mask deploy/dirlock protocol/call protocol/tunnel",
	"hostagent/bridge":  "protocol/tunnel",
	"hostagent/forward": "hostagent/builds hostagent/daemon hostagent/mask",
	"hostagent/daemon":  "hostagent/mask",
	"hostagent/builds":  "",
	"hostagent/devices": "",

	"protocol/call":   "protocol/tunnel",
	"protocol/tunnel": "",
}

// standAlone packages import none of ours.
var standAlone = []string{"protocol", "leasing", "deploy/dirlock", "relay/memory", "hostagent/mask", "deploy", "deploy/release"}

// confined says which packages may import a library.
var confined = map[string]string{
	"github.com/hashicorp/yamux": "protocol/tunnel",
	"github.com/coder/websocket": "protocol/tunnel relay/metro",
	"github.com/oklog/run":       "relay hostagent",
	"modernc.org/sqlite":         "relay/store",
	"github.com/jackc/pgx/v5":    "relay/store",
}

// impure is what the rules of leasing do without: they have no I/O and no goroutines.
var impure = []string{"context", "database/sql", "log", "net", "os", "sync"}

func TestImportsFollowTheLayers(t *testing.T) {
	graph := productImports(t)
	for _, pkg := range slices.Sorted(maps.Keys(graph)) {
		if _, listed := allowed[pkg]; !listed && !slices.Contains(standAlone, pkg) {
			t.Errorf("%s is new: say in this file what it may import", pkg)
			continue
		}
		for _, imported := range slices.Sorted(maps.Keys(graph[pkg])) {
			if !mayImport(pkg, imported) {
				t.Errorf("%s must not import %s", pkg, imported)
			}
		}
	}
	if len(graph["cli"]) == 0 {
		t.Error("found no imports of cli, so the sources were not read")
	}
}

func mayImport(pkg, imported string) bool {
	within := func(root string) bool { return strings.HasPrefix(imported+"/", root+"/") }
	if ours, ok := strings.CutPrefix(imported, module); ok {
		return !slices.Contains(standAlone, pkg) && slices.Contains(strings.Fields(allowed[pkg]+" protocol"), ours)
	}
	for library, users := range confined {
		if within(library) {
			return slices.Contains(strings.Fields(users), pkg)
		}
	}
	return pkg != "leasing" || !slices.ContainsFunc(impure, within)
}

// productImports reads the sources for every platform, which "go list" would not.
func productImports(t *testing.T) map[string]map[string]bool {
	graph := map[string]map[string]bool{}
	err := fs.WalkDir(os.DirFS(".."), ".", func(name string, _ fs.DirEntry, err error) error {
		switch {
		case name == "test" || name == ".git":
			return fs.SkipDir
		case err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go"):
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), "../"+name, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		pkg := path.Dir(name)
		if graph[pkg] == nil {
			graph[pkg] = map[string]bool{}
		}
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value) // it parsed
			graph[pkg][imported] = true
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return graph
}
