package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/device-relay/device-relay/relay"
)

const probeTimeout = 4 * time.Second

// probeCommand is the health check of an image that has no shell and no curl.
func (a *app) probeCommand() *command {
	return &command{
		name: "probe", summary: "Check that the relay on this machine is alive.",
		details: "It exits with 0 or 1, as a container's health check must. It reads the same variables and config file as serve.",
		setup: func(flags *flag.FlagSet) runFunc {
			listen := flags.String("listen", relay.DefaultListen, "the `address` that the relay listens on")
			domain := flags.String("acme-domain", "", "the `name` that the relay gets its certificate for")
			return func(ctx context.Context, _ []string) error {
				name, _, _ := strings.Cut(*domain, ",")
				if err := probe(ctx, *listen, name); err != nil {
					return fmt.Errorf("the relay at %s is not alive: %w", *listen, err)
				}
				return nil
			}
		},
	}
}

func probe(ctx context.Context, listen, serverName string) error {
	host, port, err := net.SplitHostPort(listen)
	if err != nil {
		return err
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "localhost"
	}
	config := &tls.Config{InsecureSkipVerify: true, ServerName: serverName} // the certificate is for the public name, and nothing secret is sent
	client := &http.Client{Timeout: probeTimeout, Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
	target := net.JoinHostPort(host, port) + "/livez"
	_, err = fetchOK(ctx, client, "https://"+target)
	if errors.Is(err, http.ErrSchemeMismatch) {
		_, err = fetchOK(ctx, client, "http://"+target)
	}
	return err
}

// fetchOK gets a URL that must answer 200, and returns how the connection was secured.
func fetchOK(ctx context.Context, client *http.Client, url string) (*tls.ConnectionState, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return response.TLS, fmt.Errorf("%s answered %s", request.URL.Redacted(), response.Status)
	}
	return response.TLS, nil
}
