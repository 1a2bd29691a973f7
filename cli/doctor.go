package cli

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/deploy"
	"github.com/device-relay/device-relay/hostagent"
	"github.com/device-relay/device-relay/hostagent/daemon"
	"github.com/device-relay/device-relay/hostagent/devices"
	"github.com/device-relay/device-relay/protocol"
)

const (
	doctorTimeout = 10 * time.Second
	// expiryWarning is less than any ACME client leaves of a certificate's life.
	expiryWarning = 48 * time.Hour
)

type verdict string

const (
	verdictOK verdict = "ok"
	// verdictNote is something missing that the host can do without.
	verdictNote verdict = "note"
	verdictFail verdict = "FAIL"
)

// finding is the outcome of one check.
type finding struct {
	verdict           verdict
	subject, saw, fix string
}

// findingOf reports err with its hint, or with fix if it has none; without an error it reports saw.
func findingOf(subject, saw string, err error, fix string) finding {
	if err == nil {
		return finding{verdictOK, subject, saw, ""}
	}
	if known, ok := errors.AsType[*protocol.Error](err); ok && known.Hint != "" {
		fix = known.Hint
	}
	return finding{verdictFail, subject, err.Error(), fix}
}

func (a *app) doctorCommand() *command {
	return &command{
		name: "doctor", summary: "Check that this machine can be a host, and say how to fix what is wrong.",
		details: "Without --relay it checks the installed service, with that service's flags and environment.\n" +
			"It changes nothing, and exits with 1 if a check fails.",
		examples: []string{"device-relay hostagent doctor", "device-relay hostagent doctor --relay https://relay.example.com"},
		setup: func(flags *flag.FlagSet) runFunc {
			readConfig := a.hostFlags(flags)
			return func(ctx context.Context, _ []string) error {
				if err := adoptService(flags); err != nil {
					return err
				}
				// The local checks are worth making before there is a relay.
				relay := flags.Lookup("relay").Value
				noRelay := relay.String() == ""
				if noRelay {
					_ = relay.Set("none") // a string flag takes anything
				}
				config, err := readConfig()
				if err != nil {
					return err
				}
				findings := checkTools(ctx, config)
				if noRelay {
					return a.printFindings(append(findings, finding{verdictNote, "relay", "not checked", "Give --relay to check the relay, the proxy and the certificate."}))
				}
				return a.printFindings(append(append(findings, checkRelay(ctx, config)...), checkService(ctx)))
			}
		},
	}
}

// adoptService takes on the installed service's flags and variables, unless a relay is named.
func adoptService(flags *flag.FlagSet) error {
	path := filepath.Join(flags.Lookup("state-dir").Value.String(), serviceFile)
	text, err := os.ReadFile(path)
	if flags.Lookup("relay").Value.String() != "" || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var service deploy.Service
	if err == nil {
		err = json.Unmarshal(text, &service)
	}
	given := map[string]bool{}
	flags.Visit(func(f *flag.Flag) { given[f.Name] = true })
	for _, word := range service.Command {
		name, value, _ := strings.Cut(word, "=")
		if name, isFlag := strings.CutPrefix(name, "--"); isFlag && !given[name] {
			err = errors.Join(err, flags.Set(name, value))
		}
	}
	if err != nil {
		return fmt.Errorf("read %s: %w; run 'hostagent install' again, or give --relay", path, err)
	}
	inherited, _ := daemon.Environment(nil) // only additions can be wrong
	for _, pair := range inherited {
		name, _, _ := strings.Cut(pair, "=")
		err = errors.Join(err, os.Unsetenv(name))
	}
	for name, value := range service.Env {
		err = errors.Join(err, os.Setenv(name, value))
	}
	return err
}

func (a *app) printFindings(findings []finding) error {
	failed := 0
	for _, f := range findings {
		fmt.Fprintf(a.stdout, "%-5s %-13s %s\n", f.verdict, f.subject, printable(f.saw))
		if f.fix != "" {
			fmt.Fprintf(a.stdout, "%19s %s\n", "", printable(f.fix))
		}
		if f.verdict == verdictFail {
			failed++
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d checks failed", failed, len(findings))
	}
	return nil
}

func checkTools(ctx context.Context, config hostagent.Config) []finding {
	path, version, err := daemon.FindNode(ctx)
	node := findingOf("Node", version+" at "+path, err, "")
	found, err := daemon.Find(ctx, config.AgentDevice)
	if found.Package != "" { // only Node is wrong, if anything
		err = nil
	}
	agentDevice := findingOf("agent-device", found.Version+" at "+found.Package, err, "")
	if config.DaemonCommand != "" {
		node.soften()
		agentDevice.soften()
	}
	env, err := daemon.Environment(config.DaemonEnv)
	if err != nil {
		return []finding{node, agentDevice, findingOf("--daemon-env", "", err, "")}
	}
	sharing := len(config.Share) > 0
	saw, iosErr := devices.DiagnoseIOS(ctx, env, sharing)
	xcode := findingOf("Xcode", saw, iosErr, "")
	saw, androidErr := devices.DiagnoseAndroid(ctx, env, sharing)
	android := findingOf("Android", saw, androidErr, "")
	if iosErr == nil || androidErr == nil { // one platform makes a host
		xcode.soften()
		android.soften()
	}
	return []finding{node, agentDevice, xcode, android}
}

func (f *finding) soften() {
	if f.verdict == verdictFail {
		f.verdict = verdictNote
	}
}

// checkRelay makes one request, and blames its failure on the proxy, the certificate or the relay.
func checkRelay(ctx context.Context, config hostagent.Config) []finding {
	client, err := hostagent.RelayClient(config)
	if err != nil {
		return []finding{findingOf("relay", "", err, "Check --relay and --ca-file.")}
	}
	ctx, cancel := context.WithTimeout(ctx, doctorTimeout)
	defer cancel()
	base := strings.TrimRight(config.RelayURL, "/")
	target, _ := url.Parse(base) // RelayClient has checked it
	proxyURL, proxyErr := http.ProxyFromEnvironment(&http.Request{URL: target})
	secured, err := fetchOK(ctx, client, base+"/readyz")
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)

	proxy := finding{verdictOK, "proxy", "none is used", ""}
	if proxyURL != nil || proxyErr != nil {
		if secured == nil && !untrusted && (target.Scheme == "https" || isProxyFailure(err)) {
			proxyErr = err
		}
		if proxyErr != nil {
			return []finding{findingOf("proxy", "", fmt.Errorf("no way to the relay through %s: %w", proxyURL.Redacted(), proxyErr),
				"Check HTTPS_PROXY and its password, and that the proxy allows CONNECT to the relay; or name the relay in NO_PROXY.")}
		}
		proxy.saw = proxyURL.Redacted()
	}
	if untrusted {
		return []finding{proxy, findingOf("certificate", "", err, certificateFix(err))}
	}
	findings := []finding{proxy}
	if secured != nil {
		findings = append(findings, checkExpiry(secured.PeerCertificates[0]))
	}
	findings = append(findings, findingOf("relay", base+" is ready", err,
		"Check that the relay runs and reaches its database, and that --relay has its scheme, port and any base path."))
	return append(findings, checkEnrolment(ctx, config, err == nil))
}

func isProxyFailure(err error) bool {
	failure, ok := errors.AsType[*net.OpError](err)
	return ok && failure.Op == "proxyconnect"
}

func certificateFix(err error) string {
	if _, ok := errors.AsType[x509.HostnameError](err); ok {
		return "Give --relay a name that the certificate has, or have the certificate issued for this one."
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return "Check this machine's clock, and renew the relay's certificate."
	}
	return "Give --ca-file the authority that signed it, or that of a proxy that inspects TLS. The relay's --tls-cert must hold the whole chain."
}

func checkExpiry(certificate *x509.Certificate) finding {
	f := finding{verdictOK, "certificate", "trusted, and valid until " + certificate.NotAfter.Format(time.DateOnly), ""}
	if time.Until(certificate.NotAfter) < expiryWarning {
		f.verdict, f.fix = verdictNote, "Renew the relay's certificate."
	}
	return f
}

func checkEnrolment(ctx context.Context, config hostagent.Config, reachable bool) finding {
	enrolment, enrolled, err := hostagent.Enrolled(config)
	if err == nil && !enrolled {
		return finding{verdictNote, "enrolment", "this host has not joined that relay",
			"Run 'device-relay tokens create --role host' there, and give the token to 'hostagent install --join-token'."}
	}
	if err == nil && reachable {
		err = hostagent.CheckCredential(ctx, config)
	}
	return findingOf("enrolment", "joined as "+enrolment.Name, err, "")
}

func checkService(ctx context.Context) finding {
	manager, err := serviceManager()
	switch {
	case err != nil || !manager.Installed():
		return finding{verdictNote, "service", "not installed", "Run 'device-relay hostagent install' to keep the host agent running through reboots."}
	case !manager.Running(ctx):
		return finding{verdictFail, "service", "installed, but not running", "Read its log: " + manager.Logs()}
	}
	return finding{verdictOK, "service", "running; its log: " + manager.Logs(), ""}
}
