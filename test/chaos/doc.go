// Package chaos runs a pool of real processes through random faults, and through
// a long stretch of work, and checks what its callers and devices saw. By default
// the runs are short; docs/reliability.md has the flags of the full ones.
package chaos
