package main

import (
	"regexp"
	"strings"
	"testing"

	"github.com/device-relay/device-relay/test/harness"
)

func TestDemoRunsAJobAndItsLinesCanBePasted(t *testing.T) {
	var out strings.Builder
	demo(t, &out)
	if !strings.Contains(out.String(), "Taps: 1") {
		t.Errorf("the job's tap does not show in:\n%s", &out)
	}
	if !regexp.MustCompile(`iPhone 16.* 18\.0 `).MatchString(out.String()) {
		t.Errorf("the simulator's OS version does not show in:\n%s", &out)
	}
	lines := regexp.MustCompile(`(?s)another terminal:\n\n(.*?)\n\n`).FindStringSubmatch(out.String())[1]
	home := harness.TempDir(t)
	pasted := harness.Start(t, harness.Command{
		Args: []string{"sh", "-ec", lines}, Env: []string{"PATH=/usr/bin:/bin", "HOME=" + home}, Dir: home,
	}).Succeed(t)
	if !strings.Contains(pasted, "Tap me") || !strings.Contains(pasted, harness.DefaultTenant) {
		t.Errorf("want a screen and a lease from:\n%s\nbut got:\n%s", lines, pasted)
	}
}
