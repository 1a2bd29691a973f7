package e2e

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

// runFirstJob installs, opens and photographs an app on the Mac's only Android
// device. The build is larger than what a proxy lets through by default.
func runFirstJob(t *testing.T, job *harness.Job, mac *harness.Mac) {
	t.Helper()
	build := harness.APK(t, "com.example.demo", 2<<20)
	job.Run(t, "install", build.ID, build.Path, "--platform", "android")
	job.Run(t, "open", build.ID)
	job.Run(t, "screenshot", "shot.png")
	if device := mac.Android[0]; device.Build(build.ID) != build.Sum || !bytes.Equal(job.Read(t, "shot.png"), device.Screenshot()) {
		t.Error("the build or the screenshot did not arrive whole")
	}
	job.Run(t, "close")
}

// startExampleNginx runs deploy/nginx.conf with its addresses and files replaced.
func startExampleNginx(t *testing.T, listen, upstream string, certificate harness.SelfSigned) {
	t.Helper()
	example, err := os.ReadFile("../../deploy/nginx.conf")
	harness.Check(t, err)
	site := strings.NewReplacer("listen 443", "listen "+listen, "127.0.0.1:4310", upstream,
		"/etc/ssl/relay/fullchain.pem", certificate.CertFile, "/etc/ssl/relay/key.pem", certificate.KeyFile).Replace(string(example))
	dir := harness.TempDir(t)
	main := "daemon off; master_process off; pid pid; error_log stderr; events {}\nhttp { access_log off;\n"
	for _, kind := range []string{"client_body", "proxy", "fastcgi", "uwsgi", "scgi"} {
		main += kind + "_temp_path " + kind + ";\n"
	}
	harness.Check(t, os.WriteFile(filepath.Join(dir, "nginx.conf"), []byte(main+site+"}\n"), 0o600))
	harness.Start(t, harness.Command{Args: []string{harness.Need(t, "nginx"), "-p", dir, "-c", "nginx.conf", "-e", "stderr"}})
	harness.Eventually(t, "nginx to listen", func() bool {
		conn, err := net.Dial("tcp", listen)
		return err == nil && conn.Close() == nil
	})
}

// commandOfUnit is what systemd would start for a unit.
func commandOfUnit(t *testing.T, unit string) harness.Command {
	t.Helper()
	command := harness.Command{Name: "the service"}
	for line := range strings.Lines(unit) {
		key, value, _ := strings.Cut(strings.ReplaceAll(line, "%%", "%"), "=")
		var words []string
		for _, quoted := range regexp.MustCompile(`"(\\.|[^"\\])*"`).FindAllString(value, -1) {
			word, err := strconv.Unquote(quoted)
			harness.Check(t, err)
			words = append(words, word)
		}
		switch key {
		case "ExecStart":
			command.Args = words
		case "Environment":
			command.Env = append(command.Env, words...)
		case "WorkingDirectory":
			command.Dir = strings.TrimSpace(value)
		}
	}
	return command
}

func wantLines(t *testing.T, result harness.Result, code int, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if result.Code != code || !regexp.MustCompile(pattern).MatchString(result.Output()) {
			t.Errorf("want exit code %d and %q, got %v", code, pattern, result)
			return
		}
	}
}

func TestInstalledHostServesAJobThroughNginx(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("it stands in for systemd")
	}
	certificate, front := harness.NewSelfSigned(t), harness.FreeAddr(t)
	url := "https://" + front
	relay := harness.StartRelay(t, harness.RelayConfig{Flags: []string{"--public-url", url, "--trusted-proxy", "127.0.0.1"}})
	startExampleNginx(t, front, relay.Addr, certificate)
	mac := harness.NewMac(t, harness.MacConfig{Android: 1})
	for _, tool := range []string{"systemctl", "loginctl"} {
		harness.Check(t, os.Symlink(harness.Need(t, "true"), filepath.Join(mac.Bin, tool)))
	}
	token := relay.RoleToken(t, "host")
	hostagent := func(env []string, args ...string) harness.Result {
		return harness.Exec(t, harness.Command{
			Args: append([]string{harness.Binary(t), "hostagent"}, args...),
			Env:  append(mac.Env(), env...), Dir: filepath.Dir(certificate.CertFile),
		})
	}
	install := []string{"install", "--relay", url, "--ca-file", "cert.pem", "--name", "studio", "--label", "site=R&D 100%"}
	for _, variable := range mac.DaemonEnv() {
		install = append(install, "--daemon-env", variable)
	}
	unitFile := filepath.Join(mac.Home, ".config/systemd/user/device-relay-hostagent.service")

	wantLines(t, hostagent([]string{"DEVICE_RELAY_JOIN_TOKEN=wrong"}, install...), 3, "tokens create --role host")
	wantLines(t, hostagent(nil, append(install, "--join-token", token, "--agent-device", "/nowhere")...), 1, "npm install -g")
	if _, err := os.Stat(unitFile); err == nil || strings.Contains(relay.Admin(t, "hosts", "list"), "studio") {
		t.Fatal("a refused installation left a service or a host behind")
	}
	wantLines(t, hostagent([]string{"DEVICE_RELAY_JOIN_TOKEN=" + token}, install...), 0, "Joined .* as studio")
	wantLines(t, hostagent([]string{"DEVICE_RELAY_SHARE=all", "AWS_SECRET_ACCESS_KEY=hush"}, install...), 0, `Joined .* as studio\.`)
	unit, err := os.ReadFile(unitFile)
	harness.Check(t, err)
	if bytes.Contains(unit, []byte("eyJ")) || bytes.Contains(unit, []byte("hush")) {
		t.Errorf("the unit holds a secret:\n%s", unit)
	}

	service := harness.Start(t, commandOfUnit(t, string(unit)))
	relay.WaitHost(t, "studio", "ready")
	if hosts := relay.Admin(t, "hosts", "list", "--json"); !strings.Contains(hosts, "D 100%") {
		t.Errorf("the label is lost: %s", hosts)
	}
	runFirstJob(t, relay.NewJob(t, harness.JobConfig{URL: url, Env: []string{"NODE_EXTRA_CA_CERTS=" + certificate.CertFile}}), mac)
	// It checks the service's own settings, and not this shell's.
	wantLines(t, hostagent([]string{"PATH=/nowhere"}, "doctor"), 0, `ok +Node +24\.`, `ok +agent-device +0\.21`, `note +Xcode`, `ok +Android`,
		`ok +certificate`, `ok +relay`, `ok +enrolment +joined as studio`, `ok +service`)

	service.Stop(t)
	relay.Admin(t, "hosts", "remove", "studio")
	wantLines(t, hostagent(nil, "doctor"), 1, `FAIL +enrolment .*\n.*tokens create --role host`)
	wantLines(t, hostagent(nil, "uninstall"), 0, "Removed")
	wantLines(t, hostagent(nil, "uninstall"), 0, "No host agent is installed")
}

func TestDoctorNamesEachFault(t *testing.T) {
	t.Parallel()
	certificate := harness.NewSelfSigned(t, "relay.test")
	relay := harness.StartRelay(t, harness.RelayConfig{Flags: certificate.Flags(), HTTP: certificate.HTTP})
	proxy := harness.StartConnectProxy(t, map[string]string{"relay.test:443": relay.Addr, "other.test:443": relay.Addr})
	mac := harness.NewMac(t, harness.MacConfig{Xcode: true})
	doctor := func(env string, args ...string) harness.Result {
		args = append(args, "--daemon-env", standin.EnvDir+"="+mac.Dir)
		return harness.Exec(t, harness.Command{Args: append([]string{harness.Binary(t), "hostagent", "doctor"}, args...), Env: append(mac.Env(), env)})
	}
	const plain = "LANG=C"
	trusting, proxied := "--ca-file="+certificate.CertFile, "HTTPS_PROXY="+strings.Replace(proxy.URL, "//", "//user:hush@", 1)

	wantLines(t, doctor("PATH=/nowhere"), 1, `FAIL +Node.*\n.*Install Node`, `FAIL +agent-device.*\n.*npm install`, `FAIL +Android.*ANDROID_HOME`, `note +relay`)
	wantLines(t, doctor(plain), 1, `FAIL +Xcode.*downloadPlatform`, `FAIL +Android.*sdkmanager`)
	mac.InstallRuntime("18.2", "iPhone 16")
	standin.InstallSystemImage(mac.Home, 35, "google_apis")
	mac.Refuse("list target", "ERROR: JAVA_HOME is not set and no 'java' command could be found in your PATH.")
	wantLines(t, doctor(plain, "--relay", relay.URL), 1, `ok +Xcode.*iphone-16-ios-18.2`, `note +Android.*install a JDK`, `FAIL +certificate.*\n.*--ca-file`)
	wantLines(t, doctor(plain, "--relay", "https://"+harness.FreeAddr(t)), 1, `ok +proxy +none`, `FAIL +relay.*refused\n.*Check that the relay runs`)
	wantLines(t, doctor(proxied, "--relay", "https://other.test", trusting), 1, `FAIL +certificate.*\n.*a name that the certificate has`)
	wantLines(t, doctor(proxied, "--relay", "https://barred.test", trusting), 1, `FAIL +proxy.*user:xxxxx@.*\n.*NO_PROXY`)
	wantLines(t, doctor(proxied, "--relay", "https://relay.test", trusting), 0, `ok +proxy.*user:xxxxx@`, `ok +certificate`, `ok +relay`, `note +enrolment`, `note +service`)

	_, port, _ := net.SplitHostPort(relay.Addr)
	relay.Admin(t, "probe", "--listen", fmt.Sprint(":", port))
}
