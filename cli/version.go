package cli

import (
	"context"
	"flag"
	"fmt"
	"runtime"
	"runtime/debug"
)

// release is set by the linker in release builds.
var release string

func version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "(devel)" && info.Main.Version != "" {
		return info.Main.Version
	}
	return "dev"
}

func (a *app) versionCommand() *command {
	return &command{
		name: "version", summary: "Print the version.",
		setup: func(*flag.FlagSet) runFunc {
			return func(context.Context, []string) error {
				_, err := fmt.Fprintf(a.stdout, "device-relay %s %s/%s\n", version(), runtime.GOOS, runtime.GOARCH)
				return err
			}
		},
	}
}
