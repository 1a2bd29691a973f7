package e2e

import (
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

// The host's network has no interface but its own loopback, so nothing can
// connect to it. Its one way out is a socket there that the test forwards to the
// relay, as a NAT would.
func TestHostThatAcceptsNoInboundConnection(t *testing.T) {
	t.Parallel()
	nsenter := harness.Need(t, "nsenter")
	namespace, wayOut, err := listenInNewNamespace()
	if err != nil {
		harness.Unavailable(t, "cannot make a network namespace: "+err.Error())
	}
	defer namespace.Close()
	relay := harness.StartRelay(t, harness.RelayConfig{})
	nat := badlink.Serve(wayOut, relay.Addr, badlink.Shape{})
	t.Cleanup(nat.Close)
	pool := relay.StartHosts(t, harness.HostConfig{
		URL:  nat.URL(),
		Wrap: []string{nsenter, fmt.Sprintf("--net=/proc/%d/fd/%d", os.Getpid(), namespace.Fd())},
	}, harness.MacConfig{Android: 1})

	job := pool.NewJob(t, harness.JobConfig{})
	job.ConnectProxy(t)
	device := beginWholeJob(t, pool, job, standin.Android)

	network := func(file, pattern string) (found []string) {
		table, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pool.Hosts[0].PID(), file))
		harness.Check(t, err)
		for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(table, -1) {
			found = append(found, string(match[1]))
		}
		return found
	}
	if routes := network("route", `\n(\S+)`); len(routes) > 0 {
		t.Errorf("the host has routes through %v", routes)
	}
	const listening, loopback = `(?m)^ *\d+: (\w+):\w+ \w+:\w+ 0A `, "0100007F"
	addresses := append(network("tcp", listening), network("tcp6", listening)...)
	if len(addresses) == 0 || strings.ReplaceAll(strings.Join(addresses, ""), loopback, "") != "" {
		t.Errorf("the host listens on %v, want its daemons on loopback alone", addresses)
	}
	endWholeJob(t, job, device)
}

// listenInNewNamespace makes a network namespace and a loopback listener inside it.
func listenInNewNamespace() (*os.File, net.Listener, error) {
	const ownNamespace = "/proc/thread-self/ns/net"
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(ownNamespace)
	if err != nil {
		return nil, nil, err
	}
	defer home.Close()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return nil, nil, err
	}
	defer func() {
		if err := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); err != nil {
			panic(err) // other tests would go on to use this thread
		}
	}()
	if err := raiseLoopback(); err != nil {
		return nil, nil, err
	}
	namespace, openErr := os.Open(ownNamespace)
	listener, listenErr := net.Listen("tcp", "127.0.0.1:0")
	return namespace, listener, errors.Join(openErr, listenErr)
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
