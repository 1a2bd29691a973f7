package devices

import "runtime"

// What one running simulator or emulator takes, with its daemon and test runner.
// As much memory again is left to the system.
const (
	coresPerDevice  = 2
	memoryPerDevice = 4 << 30
)

func machineCapacity() int { return capacityOf(runtime.NumCPU(), machineMemory()) }

func capacityOf(cores int, memory uint64) int {
	return max(1, min(cores/coresPerDevice, int(memory/memoryPerDevice)-1))
}
