// Package e2e tests the built binary as its users run it, a feature to a file.
package e2e

import (
	"flag"
	"os"
	"runtime"
	"strconv"
	"testing"
)

func TestMain(m *testing.M) {
	// Most of these tests wait for other processes or for a timeout, so more of
	// them than there are cores can run at once. -parallel still overrides this.
	if err := flag.Set("test.parallel", strconv.Itoa(2*runtime.GOMAXPROCS(0))); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}
