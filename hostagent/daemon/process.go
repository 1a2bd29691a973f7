package daemon

import (
	"syscall"
	"time"
)

// signalGroup signals the process group that pid leads. The group may be gone.
func signalGroup(pid int, signal syscall.Signal) { _ = syscall.Kill(-pid, signal) }

// stopOrphan stops a process group that is not our child, if its leader is still
// the process that was born at birth, and reports whether it was.
func stopOrphan(pid int, birth string) bool {
	running := func() bool { return pid > 1 && birth != "" && birthOf(pid) == birth }
	if !running() {
		return false
	}
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		// SIGKILL follows in any case, for the children that outlive their leader.
		signalGroup(pid, signal)
		for deadline := time.Now().Add(stopTimeout); running() && time.Now().Before(deadline); {
			time.Sleep(20 * time.Millisecond)
		}
	}
	return true
}
