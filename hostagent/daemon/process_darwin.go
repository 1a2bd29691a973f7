package daemon

import (
	"strconv"

	"golang.org/x/sys/unix"
)

// birthOf identifies a running process by the time at which it started. It is
// empty if there is none.
func birthOf(pid int) string {
	const zombie = 5 // SZOMB in sys/proc.h
	info, err := unix.SysctlKinfoProc("kern.proc.pid", pid)
	if err != nil || info.Proc.P_stat == zombie {
		return ""
	}
	return strconv.FormatInt(info.Proc.P_starttime.Nano(), 10)
}
