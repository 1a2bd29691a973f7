package cli

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// runWithFile gives a command the path of a file that holds text, as its last argument.
func runWithFile(t *testing.T, text, command string) (output string, code int) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	var printed strings.Builder
	code = Run(t.Context(), append(strings.Fields(command), path), &printed, &printed)
	return printed.String(), code
}

func TestConfigFileAsPeopleWriteIt(t *testing.T) {
	t.Setenv("HOME", "/home/a")
	const profile = "profile --relay https://relay.example.com --tenant acme --platform ios --out - --config"
	for line, want := range map[string]string{
		"\uFEFFdevice Pixel 6\r\n":     `"device": "Pixel 6"`,
		"device\tPixel 6\t# the usual": `"device": "Pixel 6"`,
		"device = Pixel 6":             `"device": "Pixel 6"`,
		"device: Pixel#6":              `"device": "Pixel#6"`,
		"--device=a=b":                 `"device": "a=b"`,
		`device   "Pixel #6" # usual`:  `"device": "Pixel #6"`,
		`device = 'a "b"'`:             `"device": "a \"b\""`,
		`device "a" or "b"`:            `"device": "\"a\" or \"b\""`,
		"device :443":                  `"device": ":443"`,
		"device ~/a":                   `"device": "/home/a/a"`,
		"listen :443\nmetro # on":      `"metroProxyBaseUrl"`,
		"# first\ndevice # none":       `line 2 of the config file gives "device" no value`,
		"device = # none":              `gives "device" no value`,
		"tokn=SECRET":                  `unknown key "tokn"`,
		"a.SECRET":                     "line 1 of the config file must be",
	} {
		if got, _ := runWithFile(t, line, profile); !strings.Contains(got, want) || strings.Contains(got, "SECRET") {
			t.Errorf("%q gave\n%swant %s", line, got, want)
		}
	}
}

// Passing over the file would start a pool on SQLite, or act with another token.
func TestASecretsFileIsNeverPassedOver(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	if got, code := runWithFile(t, "\n", "tokens create --tenant acme --database-url-file"); code == 0 || !strings.Contains(got, "is empty") {
		t.Errorf("an empty file gave %d: %s", code, got)
	}
	t.Setenv("DEVICE_RELAY_TOKEN", "one")
	if got, code := runWithFile(t, "another", "status --token-file"); code != exitUsage || !strings.Contains(got, "both") {
		t.Errorf("a file beside a variable gave %d: %s", code, got)
	}
}

func TestAProfileGivenInFullAsksNoRelay(t *testing.T) {
	t.Setenv("AGENT_DEVICE_DAEMON_AUTH_TOKEN", "of-another-pool")
	relay := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the relay was asked") }))
	defer relay.Close()
	if got, code := runWithFile(t, "", "profile --relay "+relay.URL+" --tenant acme --platform ios --out"); code != 0 {
		t.Error(got)
	}
}
