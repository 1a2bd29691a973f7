package devices

import "golang.org/x/sys/unix"

func machineMemory() uint64 {
	bytes, _ := unix.SysctlUint64("hw.memsize") // zero leaves room for one device
	return bytes
}
