// Command device-relay is the relay, the host agent and the admin's tool in one.
package main

import (
	"context"
	"os"

	"github.com/device-relay/device-relay/cli"
)

func main() {
	os.Exit(cli.Run(context.Background(), os.Args[1:], os.Stdout, os.Stderr))
}
