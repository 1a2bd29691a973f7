package main

import (
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"

	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
)

// site is where a peer's parts are.
type site struct {
	dir, secret string
	// The server listens on control, which agents reach at dial. They forward to backend.
	control, dial, backend string
}

// peer is how to run another tunnel. An agent has its server listen on public.
type peer struct {
	server []string
	agent  func(t harness.T, public string) []string
}

func (s site) write(t harness.T, name, format string, args ...any) string {
	path := filepath.Join(s.dir, name)
	harness.Check(t, os.WriteFile(path, fmt.Appendf(nil, format, args...), 0o644))
	return path
}

// startPeer puts the rig's contender in front of backend.
func (b *bench) startPeer(t harness.T, r *rig, backend string, shape *badlink.Shape) {
	if r.name == direct {
		r.addr, r.pids = r.through(t, backend, shape), func() (_, _ []int) { return nil, nil }
		return
	}
	s := site{dir: harness.TempDir(t), secret: rand.Text(), control: b.freeAddr(t), backend: backend}
	s.dial, r.addr = r.through(t, s.control, shape), b.freeAddr(t)
	var p peer
	switch r.name {
	case frp, frpNoMux:
		p = b.frpPeer(t, s, r.name == frp)
	case chisel:
		p = b.chiselPeer(s)
	case ssh:
		p = b.sshPeer(t, s)
	}
	start := func(t harness.T, args []string) *harness.Process {
		process := harness.Start(t, harness.Command{Args: args, Env: harness.Env(t, s.dir)})
		t.Cleanup(func() {
			if !process.Exited() {
				killFamily(process.PID())
			}
		})
		return process
	}
	var server *harness.Process
	r.kill = func() { killFamily(server.PID()) }
	r.revive = func(t harness.T) {
		server = start(t, p.server)
		awaitListener(t, s.control)
	}
	r.revive(t)
	agent := start(t, p.agent(t, r.addr))
	r.pids = func() (_, _ []int) { return family(server.PID()), family(agent.PID()) }
	r.addAgent = func(t harness.T) {
		public := b.freeAddr(t)
		start(t, p.agent(t, public))
		awaitListener(t, public)
	}
}

// freeAddr hands out each port once, from below those that the kernel picks: any
// of these could be taken before its server starts, or while that is down.
func (b *bench) freeAddr(t harness.T) string {
	const first, count = 20_000, 10_000
	for range count {
		addr := fmt.Sprint("127.0.0.1:", first+(os.Getpid()*1000+int(b.ports.Add(1)))%count)
		if listener, err := net.Listen("tcp", addr); err == nil && listener.Close() == nil {
			return addr
		}
	}
	t.Fatalf("no free port")
	return ""
}

func awaitListener(t harness.T, addr string) {
	harness.Eventually(t, "a listener on "+addr, func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
}

// frpPeer forwards TCP over TLS, as frp does by default. Without mux each
// connection has a TLS connection of its own, of which five are kept ready.
func (b *bench) frpPeer(t harness.T, s site, mux bool) peer {
	shared, pool := fmt.Sprintf("log.level='error'\nauth.token='%s'\ntransport.tcpMux=%t\n", s.secret, mux), ""
	if !mux {
		pool = "transport.poolCount=5\n"
	}
	return peer{
		server: []string{b.frps, "-c", s.write(t, "frps.toml", "%sbindAddr='127.0.0.1'\nbindPort=%s\n", shared, portOf(s.control))},
		agent: func(t harness.T, public string) []string {
			return []string{b.frpc, "-c", s.write(t, portOf(public)+".toml",
				"%s%sserverAddr='127.0.0.1'\nserverPort=%s\nloginFailExit=false\n[[proxies]]\nname='%s'\ntype='tcp'\nlocalPort=%s\nremotePort=%[4]s\n",
				shared, pool, portOf(s.dial), portOf(public), portOf(s.backend))}
		},
	}
}

// chiselPeer runs SSH inside its websocket, so its tunnel is encrypted without TLS.
func (b *bench) chiselPeer(s site) peer {
	return peer{
		server: []string{b.chisel, "server", "--host", "127.0.0.1", "--port", portOf(s.control), "--reverse", "--auth", "bench:" + s.secret},
		agent: func(_ harness.T, public string) []string {
			return []string{b.chisel, "client", "--auth", "bench:" + s.secret, "http://" + s.dial, "R:" + public + ":" + s.backend}
		},
	}
}

// sshPeer is "ssh -R" at its best. Left alone, it keeps Nagle's algorithm on and
// stalls for 40 ms at a time: -M turns that off in the client, and serveInetd in
// the server. A loop restarts the client, as autossh would. The server runs as
// this user, takes only this run's key, and allows nothing but the forwarding.
func (b *bench) sshPeer(t harness.T, s site) peer {
	account, err := user.Current()
	harness.Check(t, err)
	for _, name := range []string{"host", "user"} {
		harness.Check(t, exec.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", filepath.Join(s.dir, name)).Run())
	}
	hostKey, err := os.ReadFile(filepath.Join(s.dir, "host.pub"))
	harness.Check(t, err)
	serverConfig := s.write(t, "sshd_config", "HostKey %[1]s/host\nAuthorizedKeysFile %[1]s/user.pub\nStrictModes no\nPidFile none\nUsePAM no\n"+
		"PasswordAuthentication no\nKbdInteractiveAuthentication no\nAllowTcpForwarding remote\nMaxSessions 0\nLogLevel ERROR\nClientAliveInterval 10\n", s.dir)
	clientConfig := s.write(t, "ssh_config", "IdentityFile %s/user\nIdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\nHostKeyAlias bench\n"+
		"UserKnownHostsFile %s\nUpdateHostKeys no\nExitOnForwardFailure yes\nServerAliveInterval 10\nCiphers aes128-gcm@openssh.com\n",
		s.dir, s.write(t, "known_hosts", "bench %s", hostKey))
	if check := harness.Exec(t, harness.Command{Args: []string{b.sshd, "-t", "-f", serverConfig}}); check.Code != 0 {
		t.Fatalf("sshd cannot run: %v", check)
	}
	return peer{
		server: []string{self(t), "inetd", s.control, b.sshd, "-i", "-e", "-f", serverConfig},
		agent: func(_ harness.T, public string) []string {
			return []string{
				"/bin/sh", "-c", `while :; do "$@"; sleep 1; done`, "sh", "ssh", "-F", clientConfig, "-N", "-M", "-S", filepath.Join(s.dir, portOf(public)),
				"-p", portOf(s.dial), "-R", public + ":" + s.backend, account.Username + "@127.0.0.1",
			}
		},
	}
}

// serveInetd runs sshd for each connection, on a socket that has Nagle's algorithm off.
func serveInetd(addr string, args []string) error {
	listener, err := net.Listen("tcp", addr)
	for err == nil {
		var conn net.Conn
		if conn, err = listener.Accept(); err != nil {
			break
		}
		var socket *os.File
		if socket, err = conn.(*net.TCPConn).File(); err != nil {
			break
		}
		command := exec.Command(args[0], args[1:]...)
		command.Stdin, command.Stdout, command.Stderr = socket, socket, os.Stderr
		err = command.Start()
		_, _ = socket.Close(), conn.Close()
		go func() { _ = command.Wait() }()
	}
	return err
}
