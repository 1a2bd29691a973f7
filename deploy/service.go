// Package deploy installs the host agent as a service of the user: a LaunchAgent
// on macOS, a systemd user unit on Linux. The other files in its directory are
// examples for running the relay.
package deploy

import (
	"bytes"
	"embed"
	"encoding/xml"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/template"
	"unicode"
	"unicode/utf8"
)

//go:embed templates
var templates embed.FS

// Service is a program that the system keeps running.
type Service struct {
	// Command starts with the program's absolute path.
	Command []string          `json:"command"`
	Env     map[string]string `json:"env"`
	// Dir is the working directory.
	Dir string `json:"dir"`
	// StopSeconds is how long it may take to stop before it is killed.
	StopSeconds int `json:"stopSeconds"`
}

// check refuses what one of the two formats cannot hold.
func (s Service) check() error {
	for _, text := range slices.Concat(s.Command, slices.Collect(maps.Values(s.Env))) {
		if !utf8.ValidString(text) || strings.ContainsAny(text, "\uFFFE\uFFFF") || strings.ContainsFunc(text, func(r rune) bool {
			return unicode.IsControl(r) && !strings.ContainsRune("\t\r\n", r)
		}) {
			return fmt.Errorf("a flag or variable that begins with %.12q has a control character or is not UTF-8", text)
		}
	}
	if strings.ContainsFunc(s.Dir, unicode.IsControl) || strings.HasSuffix(s.Dir, `\`) {
		return fmt.Errorf("a service cannot run in the directory %q", s.Dir)
	}
	return nil
}

func (s Service) render(name, logFile string) ([]byte, error) {
	if err := s.check(); err != nil {
		return nil, err
	}
	quote := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\r", `\r`, "\t", `\t`, "%", "%%")
	parsed, err := template.New(name).Funcs(template.FuncMap{
		"label":      func() string { return launchdLabel },
		"logFile":    func() string { return logFile },
		"unit":       func(word string) string { return `"` + quote.Replace(word) + `"` },
		"specifiers": strings.NewReplacer("%", "%%").Replace,
		"xml": func(text string) (string, error) {
			var escaped strings.Builder
			err := xml.EscapeText(&escaped, []byte(text))
			return escaped.String(), err
		},
	}).ParseFS(templates, "templates/"+name)
	if err != nil {
		return nil, err
	}
	var file bytes.Buffer
	err = parsed.Execute(&file, s)
	return file.Bytes(), err
}
