package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// threadFiles returns the words of one file of each of a process's threads.
func threadFiles(pid int, name string) (words [][]string) {
	paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/%s", pid, name))
	for _, path := range paths {
		// A thread may have ended meanwhile.
		if text, err := os.ReadFile(path); err == nil && len(text) > 0 {
			words = append(words, strings.Fields(string(text)))
		}
	}
	return words
}

// family is a process and its descendants: sshd forks for each connection.
func family(pid int) []int {
	pids := []int{pid}
	for _, children := range threadFiles(pid, "children") {
		for _, word := range children {
			child, _ := strconv.Atoi(word)
			pids = append(pids, family(child)...)
		}
	}
	return pids
}

func killFamily(pid int) {
	for _, member := range family(pid) {
		_ = syscall.Kill(member, syscall.SIGKILL)
	}
}

// cpuTime is the user and system time of the processes so far.
func cpuTime(pids ...int) (total time.Duration) {
	for _, pid := range pids {
		for _, stat := range threadFiles(pid, "schedstat") {
			nanoseconds, _ := strconv.ParseInt(stat[0], 10, 64)
			total += time.Duration(nanoseconds)
		}
	}
	return total
}

// memoryKB is the processes' share of anonymous memory: what is resident, without
// the programs' text.
func memoryKB(pids ...int) (total float64) {
	for _, pid := range pids {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
		_, rest, _ := strings.Cut(string(text), "Pss_Anon:")
		var size float64
		_, _ = fmt.Sscan(rest, &size)
		total += size
	}
	return total
}
