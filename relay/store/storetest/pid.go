package storetest

import (
	"fmt"
	"os"
	"path/filepath"
)

// PID is the running server's, of which the cluster's other processes are children.
func (p *Postgres) PID() (pid int) {
	p.t.Helper()
	text, err := os.ReadFile(filepath.Join(p.dir, "data", "postmaster.pid"))
	if err == nil {
		_, err = fmt.Sscan(string(text), &pid)
	}
	if err != nil {
		p.t.Fatal(err)
	}
	return pid
}
