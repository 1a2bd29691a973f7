package main

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay"
	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
)

// The contenders' names.
const (
	direct   = "direct"
	frp      = "frp"
	frpNoMux = "frp-nomux"
	chisel   = "chisel"
	ssh      = "ssh"
	ours     = "device-relay"
)

const roundTrip = 50 * time.Millisecond

// The ways from an agent to its server. Nil is loopback, with nothing between.
func distant() *badlink.Shape { return &badlink.Shape{Delay: roundTrip / 2} }

func broadband() *badlink.Shape {
	const bitsPerSecond, queueSeconds = 50e6, 0.02
	return &badlink.Shape{Delay: roundTrip / 2, BitsPerSecond: bitsPerSecond, Queue: bitsPerSecond / 8 * queueSeconds}
}

// rig is a running contender, with a stub daemon behind it.
type rig struct {
	name string
	// addr is where callers connect, by TLS if secure is set.
	addr   string
	secure *tls.Config
	link   *badlink.Link
	// pids lists the server's processes and the agent's.
	pids func() (server, agent []int)
	// kill ends the server, and revive starts it again.
	kill   func()
	revive func(harness.T)
	// addAgent starts one more agent of a peer, which gets no traffic.
	addAgent func(harness.T)

	// lease is real on the relay. The others get requests of the same size.
	lease  harness.Lease
	handle string
	relay  *tlsRelay
}

// contenders returns those of names that can run, or all that can.
func (b *bench) contenders(names ...string) []string {
	given := map[string]bool{direct: true, frp: b.frps != "", frpNoMux: b.frps != "", chisel: b.chisel != "", ssh: b.sshd != "", ours: true}
	if len(names) == 0 {
		names = []string{direct, frp, frpNoMux, chisel, ssh, ours}
	}
	return slices.DeleteFunc(names, func(name string) bool {
		return !given[name] || b.only != "" && !slices.Contains(strings.Split(b.only, ","), name)
	})
}

func (b *bench) startAll(t harness.T, shape *badlink.Shape, names ...string) (rigs []*rig) {
	for _, name := range b.contenders(names...) {
		rigs = append(rigs, b.start(t, name, shape))
	}
	return rigs
}

func (b *bench) start(t harness.T, name string, shape *badlink.Shape) *rig {
	r := &rig{name: name, lease: harness.Lease{
		Client: harness.Client{Token: strings.Repeat("t", 300)}, ID: strings.Repeat("1", 32), Tenant: harness.DefaultTenant, Run: "run-00000000",
	}}
	if name == ours {
		r.startRelay(t, startTLSRelay(t, harness.RelayConfig{}), shape)
	} else {
		backend := b.freeAddr(t)
		harness.Start(t, harness.Command{Args: []string{self(t), "stub", backend}})
		b.startPeer(t, r, backend, shape)
	}
	for began := time.Now(); !r.answers(); time.Sleep(50 * time.Millisecond) {
		if time.Since(began) > 20*time.Second {
			t.Fatalf("%s does not answer: %v", name, r.try())
		}
	}
	return r
}

func self(t harness.T) string {
	path, err := os.Executable()
	harness.Check(t, err)
	return path
}

// through returns the address that leads to addr by way of the rig's link.
func (r *rig) through(t harness.T, addr string, shape *badlink.Shape) string {
	if shape == nil {
		return addr
	}
	var err error
	r.link, err = badlink.Listen(addr, *shape)
	harness.Check(t, err)
	t.Cleanup(r.link.Close)
	return r.link.Addr()
}

// tlsRelay is a relay that hosts reach by TLS. Callers use its plain listener on
// loopback, which has the same routes, because no peer encrypts the callers' leg.
type tlsRelay struct {
	*harness.Relay
	certificate harness.SelfSigned
}

func startTLSRelay(t harness.T, config harness.RelayConfig) *tlsRelay {
	certificate := harness.NewSelfSigned(t)
	config.Flags, config.HTTP = append(config.Flags, certificate.Flags()...), certificate.HTTP
	return &tlsRelay{harness.StartRelay(t, config), certificate}
}

func plainClient(t harness.T, r *harness.Relay, tenant string) harness.Client {
	client := r.Client(t, tenant)
	var err error
	client.URL, _, err = relay.LocalAdmin(r.DataDir)
	harness.Check(t, err)
	return client
}

func (r *tlsRelay) startHost(t harness.T, addr string, mac harness.MacConfig, flags ...string) *harness.Host {
	flags = append(flags, "--ca-file", r.certificate.CertFile)
	return r.StartHost(t, harness.NewMac(t, mac), harness.HostConfig{URL: "https://" + addr, Flags: flags})
}

func (r *rig) startRelay(t harness.T, server *tlsRelay, shape *badlink.Shape) {
	host := server.startHost(t, r.through(t, server.Addr, shape), harness.MacConfig{Android: 1},
		"--daemon-command", "'"+strings.ReplaceAll(self(t), "'", `'\''`)+"' stub 127.0.0.1:0")
	// A host agent waits for its leases before it stops.
	t.Cleanup(func() { killFamily(host.PID()) })
	r.relay, r.lease = server, plainClient(t, server.Relay, harness.DefaultTenant).Allocate(t, harness.Params{"ttlMs": 600_000})
	r.addr, r.handle = strings.TrimPrefix(r.lease.Client.URL, "http://"), server.Leases(t)[0].ID
	r.pids = func() (_, _ []int) { return []int{server.PID()}, []int{host.PID()} }
	r.kill = func() { server.Kill() }
	r.revive = func(t harness.T) {
		server.Restart(t)
		r.addr = strings.TrimPrefix(plainClient(t, server.Relay, harness.DefaultTenant).URL, "http://")
	}
}

// overTLS is the same relay, called at its public listener.
func (r *rig) overTLS() *rig {
	public := *r
	public.addr, public.secure = r.relay.Addr, r.relay.certificate.HTTP.Transport.(*http.Transport).TLSClientConfig.Clone()
	public.secure.ServerName = "127.0.0.1"
	return &public
}

func (r *rig) client() client { return client{addr: r.addr, secure: r.secure} }

func (r *rig) cpuTime() time.Duration { return cpuTime(slices.Concat(r.pids())...) }

func (r *rig) answers() bool { return r.try() == nil }

func (r *rig) try() error {
	c := r.client()
	c.patience = 500 * time.Millisecond
	defer c.close()
	return c.do(r.tap())
}

func (r *rig) post(path, body string, want []byte) exchange {
	head := requestHead("POST "+path, r.lease.Client.Token, int64(len(body)), "Content-Type: application/json\r\nx-agent-device-lease-id: "+r.lease.ID+"\r\n")
	return exchange{append(head, body...), want}
}

// command is a command as the CLI words it. Its argument is a size; see stubData.
func (r *rig) command(name string, size int, meta harness.Params) exchange {
	params := r.lease.Params(name, strconv.Itoa(size))
	params["flags"] = harness.Params{"platform": "android", "json": true, "verbose": false}
	params["meta"].(harness.Params)["cwd"] = "/home/runner/work/app/app"
	for key, value := range meta {
		params["meta"].(harness.Params)[key] = value
	}
	return r.post("/rpc", harness.Envelope("command", params), stubData(name, size))
}

func (r *rig) tap() exchange { return r.command("press", 12, nil) }

func (r *rig) health() exchange {
	return exchange{requestHead("GET /health", r.lease.Client.Token, 0, ""), []byte(`"ok":true`)}
}

func (r *rig) heartbeat() exchange {
	return r.post("/rpc", harness.Envelope("lease.heartbeat", harness.Params{"leaseId": r.lease.ID}), []byte(`"ok":true`))
}

// cliCommand is what the CLI sends for one command.
func (r *rig) cliCommand() []exchange { return []exchange{r.health(), r.heartbeat(), r.tap()} }

// download fetches an artifact, and passes its bytes to w.
func (r *rig) download(size int64, w io.Writer) error {
	id := strconv.FormatInt(size, 10)
	if r.handle != "" {
		id = protocol.Routed(r.handle, id)
	}
	c := r.client()
	defer c.close()
	if err := c.send(requestHead("GET /artifacts/"+id, r.lease.Client.Token, 0, "")); err != nil {
		return err
	}
	n, err := c.receive(drain{w})
	if err == nil && n != size {
		return errCutShort
	}
	return err
}

// install sends a build, and returns once the daemon has confirmed all its bytes.
func (r *rig) install(b build) error {
	c := r.client()
	defer c.close()
	headers := fmt.Sprintf("x-agent-device-lease-id: %s\r\nx-artifact-type: file\r\nx-artifact-filename: app.apk\r\n"+
		"x-artifact-hash: %s\r\nx-artifact-hash-algorithm: sha256\r\n", r.lease.ID, b.sha256)
	if err := c.send(requestHead("POST /upload", r.lease.Client.Token, b.size, headers)); err != nil {
		return err
	}
	if err := b.writeTo(c.conn); err != nil {
		return err
	}
	if err := c.expect([]byte(`"uploadId"`)); err != nil {
		return err
	}
	return c.do(r.command("install", int(b.size), harness.Params{"uploadedArtifactId": gjson.GetBytes(c.body.Bytes(), "uploadId").Str}))
}
