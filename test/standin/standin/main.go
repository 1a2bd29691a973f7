// Command standin is linked into a PATH directory under the name of each device
// tool that it stands in for.
package main

import (
	"os"

	"github.com/device-relay/device-relay/test/standin"
)

func main() { os.Exit(standin.Main(os.Args)) }
