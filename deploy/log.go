package deploy

import (
	"context"
	"log/slog"
	"os"
	"time"
)

const (
	maxLogSize     = 16 << 20
	logCheckPeriod = time.Minute
)

// RotateLog bounds the file that launchd appends our output to, until ctx ends.
// launchd rotates nothing, and our descriptors would follow a renamed file, so it
// is copied and then emptied in place.
func RotateLog(ctx context.Context, logger *slog.Logger, path string) {
	for {
		if info, err := os.Stat(path); err == nil && info.Size() > maxLogSize {
			text, err := os.ReadFile(path)
			if err == nil {
				err = os.WriteFile(path+".1", text, 0o600)
			}
			if err == nil {
				err = os.Truncate(path, 0)
			}
			if err != nil {
				logger.Warn("could not rotate the log", "error", err)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(logCheckPeriod):
		}
	}
}
