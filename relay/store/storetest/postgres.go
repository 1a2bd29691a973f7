package storetest

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

// nobody is the account that PostgreSQL runs as under root, which it refuses.
const nobody = 65534

// Postgres is a throwaway cluster on loopback.
type Postgres struct {
	// URL names its one database.
	URL string

	t        testing.TB
	bin, dir string
	port     int
	running  bool
}

// StartPostgres runs a cluster until the test ends. Without PostgreSQL on the
// machine the test is skipped, or fails in CI.
func StartPostgres(t testing.TB) *Postgres {
	t.Helper()
	p := &Postgres{t: t, bin: findPostgres(t), port: freePort(t)}
	p.URL = fmt.Sprintf("postgres://relay@127.0.0.1:%d/postgres?sslmode=disable", p.port)
	// t.TempDir is closed to other accounts.
	dir, err := os.MkdirTemp("", "device-relay-postgres-")
	if err != nil {
		t.Fatal(err)
	}
	p.dir = dir
	t.Cleanup(func() {
		p.Stop()
		_ = os.RemoveAll(dir)
	})
	if os.Geteuid() == 0 {
		if err := os.Chown(dir, nobody, nobody); err != nil {
			t.Fatal(err)
		}
	}
	p.run("initdb", "--no-sync", "--auth=trust", "--username=relay", "--encoding=UTF8", "--locale=C")
	p.Start()
	return p
}

// Start starts the cluster again, on the same port.
func (p *Postgres) Start() {
	p.t.Helper()
	p.run("pg_ctl", "start", "--log", filepath.Join(p.dir, "log"), "--options",
		fmt.Sprintf("-p %d -h 127.0.0.1 -k %s -c shared_buffers=16MB", p.port, p.dir))
	p.running = true
}

// Stop ends the cluster as a crash would, without a checkpoint.
func (p *Postgres) Stop() {
	p.t.Helper()
	if p.running {
		p.running = false
		p.run("pg_ctl", "stop", "--mode=immediate")
	}
}

func (p *Postgres) run(tool string, args ...string) {
	p.t.Helper()
	cmd := exec.Command(filepath.Join(p.bin, tool), args...) // also runs in clean-up, after the test's context
	cmd.Dir = p.dir
	cmd.Env = append(os.Environ(), "PGDATA="+filepath.Join(p.dir, "data"))
	if os.Geteuid() == 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		p.t.Errorf("%s %v: %v\n%s", tool, args, err, output)
	}
}

func findPostgres(t testing.TB) string {
	t.Helper()
	// Debian keeps the server's tools off PATH.
	if found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb"); len(found) > 0 {
		return filepath.Dir(found[len(found)-1])
	}
	initdb, err := exec.LookPath("initdb")
	if err != nil && os.Getenv("CI") != "" {
		t.Fatal("PostgreSQL is not installed")
	} else if err != nil {
		t.Skip("PostgreSQL is not installed")
	}
	return filepath.Dir(initdb)
}

func freePort(t testing.TB) int {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	return int(netip.MustParseAddrPort(listener.Addr().String()).Port())
}
