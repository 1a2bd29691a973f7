package files

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"net/http"
	"testing"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/test/simnet"
)

func TestASilentReplicaIsGivenUpAndASlowOneIsNot(t *testing.T) {
	id, data := sample("acme", 1, 8*mib)
	for name, transfer := range map[string]func(context.Context, *Service) error{
		"an upload": func(ctx context.Context, s *Service) error {
			_, err := s.sendPart(ctx, "http://relay", part{build: id, body: bytes.NewReader(data)}, routeParts)
			return err
		},
		"an install": func(ctx context.Context, s *Service) error {
			return s.deliverThere(ctx, "http://relay", &leasing.Lease{}, id, "")
		},
	} {
		for _, frozen := range []bool{false, true} {
			simnet.Test(t, func(t *testing.T) {
				const patience = 10 * time.Minute
				defer time.Sleep(2 * patience) // the handlers end
				network := simnet.Serve(t, simnet.Shape{}, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if frozen {
						time.Sleep(patience + time.Second)
					} else if r.Method != http.MethodGet {
						time.Sleep(patience / 2)
					}
					_, _ = io.Copy(io.Discard, r.Body)
					protocol.WriteJSON(w, http.StatusOK, holding{Received: id.size})
				}))
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				err := transfer(ctx, &Service{config: Config{Logger: slog.New(slog.DiscardHandler), PeerClient: network.Client}})
				if frozen && !hasReason(err, reasonPeerLost) || !frozen && err != nil {
					t.Errorf("%s, frozen %v: got %v", name, frozen, err)
				}
			})
		}
	}
}
