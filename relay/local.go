package relay

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/deploy/dirlock"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/auth"
	"github.com/device-relay/device-relay/relay/store"
)

// localAdmin is how commands on the relay's own machine reach it, whatever its
// public address and certificate are. Whoever can read it can read the keys too.
type localAdmin struct {
	URL   string `json:"url"`
	Token string `json:"token"`
}

func localAdminPath(dataDir string) string { return filepath.Join(dataDir, "admin.json") }

func (l localAdmin) write(dataDir string) error {
	text, err := json.Marshal(l)
	if err != nil {
		return err
	}
	return os.WriteFile(localAdminPath(dataDir), text, 0o600)
}

// LocalAdmin returns the address of the relay that runs on a data directory, and a token for it.
func LocalAdmin(dataDir string) (url, token string, err error) {
	var local localAdmin
	text, err := os.ReadFile(localAdminPath(dataDir))
	if errors.Is(err, os.ErrNotExist) {
		return "", "", &protocol.Error{
			Code: protocol.CodeCommandFailed, Retriable: true, Message: "no relay is running on the data directory " + dataDir,
			Hint: "Start one with 'device-relay serve', or name another with --data-dir, or with --relay and --token.",
		}
	}
	if err == nil {
		err = json.Unmarshal(text, &local)
	}
	if err != nil {
		return "", "", fmt.Errorf("find the relay of %s: %w", dataDir, err)
	}
	return local.URL, local.Token, nil
}

// OpenAuthority opens a pool's tokens and keys, whether or not a relay runs.
func OpenAuthority(ctx context.Context, dataDir, databaseURL string) (_ *auth.Authority, closeStore func(), _ error) {
	db, err := store.Open(ctx, store.Config{DataDir: dataDir, DatabaseURL: databaseURL})
	if err != nil {
		return nil, nil, err
	}
	authority, err := auth.Open(ctx, db, auth.Config{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return nil, nil, errors.Join(err, db.Close())
	}
	return authority, func() { _ = db.Close() }, nil
}

// lockDataDir keeps a second relay out of a data directory.
func lockDataDir(dataDir string) (io.Closer, error) {
	return dirlock.Take(dataDir, "relay.lock", &protocol.Error{
		Code: protocol.CodeCommandFailed, Message: "another relay is running on the data directory " + dataDir,
		Hint: "Stop it first, or choose another --data-dir. Replicas share a --database-url, and each has its own directory.",
	})
}
