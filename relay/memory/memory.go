// Package memory fits the relay's limits to a cap on its memory.
package memory

import (
	"log/slog"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/dustin/go-humanize"
)

// ample has room for what all the full limits allow at once, and for its garbage.
const ample = 4 << 30

// Cap is the bytes that the relay may use. It is zero if that is enough for the full limits.
type Cap int64

// Adopt returns GOMEMLIMIT, which it first sets from the container's limit if it is not set.
func Adopt(logger *slog.Logger) Cap {
	limit, err := memlimit.Set()
	if err != nil {
		logger.Debug("found no container's memory limit", "error", err)
	}
	if limit <= 0 || limit >= ample {
		return 0
	}
	logger.Info("memory is capped, so less may be in flight", "cap", humanize.IBytes(uint64(limit)), "ample", humanize.IBytes(ample))
	return Cap(limit)
}

// Fit shrinks a limit in proportion to the cap, but not below least.
func (c Cap) Fit(limit, least int) int {
	if c == 0 {
		return limit
	}
	return max(least, int(int64(limit)*int64(c)/ample))
}
