package daemon

import (
	"bytes"
	"fmt"
	"os"
)

// birthOf identifies a running process by the boot and the clock tick in which it
// started. It is empty if there is none.
func birthOf(pid int) string {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	// The fields are counted from the end of the name, which may hold spaces.
	const state, startTime = 0, 19
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= startTime || string(fields[state]) == "Z" {
		return ""
	}
	return fmt.Sprintf("%s/%s", bytes.TrimSpace(boot), fields[startTime])
}
