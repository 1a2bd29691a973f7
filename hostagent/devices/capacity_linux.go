package devices

import "golang.org/x/sys/unix"

func machineMemory() uint64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // zero leaves room for one device
	return info.Totalram * uint64(info.Unit)
}
