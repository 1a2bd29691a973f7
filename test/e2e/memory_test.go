package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/device-relay/device-relay/test/harness"
)

func TestLimitsFollowAMemoryCap(t *testing.T) {
	t.Parallel()
	relay := harness.StartRelay(t, harness.RelayConfig{Env: []string{"GOMEMLIMIT=256MiB"}})
	acme, beta := relay.Client(t, "acme"), relay.Client(t, "beta")
	large := harness.Envelope("command", harness.Params{"command": "session_list"})
	large += strings.Repeat(" ", megabyte-len(large))

	// With no cap a tenant may hold 32 of these, and all would wait for their last byte.
	const sent, room = 12, 2
	answers := make(chan string, sent)
	for range sent {
		conn, err := net.Dial("tcp", relay.Addr)
		harness.Check(t, err)
		defer conn.Close()
		harness.Check(t, conn.SetDeadline(time.Now().Add(harness.Patience)))
		go fmt.Fprintf(conn, "POST /rpc HTTP/1.1\r\nHost: relay\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s",
			acme.Token, len(large), large[:len(large)-1])
		go func() {
			response, err := http.ReadResponse(bufio.NewReader(conn), nil)
			if err != nil {
				answers <- err.Error()
				return
			}
			body, _ := io.ReadAll(response.Body)
			answers <- response.Status + " " + string(body)
		}()
	}
	for range sent - room {
		if answer := <-answers; !strings.HasPrefix(answer, "429") || !strings.Contains(answer, "too many large requests") {
			t.Fatalf("a request beyond the tenant's share got %s", answer)
		}
	}
	beta.Do(t, "POST", "/rpc", large).OK(t)
	acme.Call(t, "command", harness.Params{"command": "session_list"}).OK(t)
}
