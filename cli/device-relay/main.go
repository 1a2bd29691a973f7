// Command device-relay is the relay, the host agent and the admin's tool in one.
package main

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/device-relay/device-relay/cli"
)

// By default the collector lets a heap double, which is too often for a small busy
// one and too much memory for thousands of idle hosts. With these it runs when the
// heap has grown by half, plus 12 MB. The ballast is never touched, so it is never resident.
const (
	gcPercent   = 50
	ballastSize = 24 << 20
)

func main() {
	var ballast []byte
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
		ballast = make([]byte, ballastSize)
	}
	code := cli.Run(context.Background(), os.Args[1:], os.Stdout, os.Stderr)
	runtime.KeepAlive(ballast)
	os.Exit(code)
}
