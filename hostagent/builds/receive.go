package builds

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"os"
	"syscall"

	"github.com/device-relay/device-relay/protocol"
)

// Receive stores an offered build. If bytes are missing, it calls ask with the
// number that it has and reads the rest from source, which it closes if a newer
// offer takes over. When it returns nil the build is whole and verified. An error
// that is no *protocol.Error is that of ask or source.
func (c *Cache) Receive(offer protocol.BuildOffer, source io.ReadCloser, ask func(offset int64) error) (err error) {
	if !isDigest(offer.Key) || !isDigest(offer.SHA256) || offer.Size < 0 {
		return &protocol.Error{
			Code: protocol.CodeInvalidArgs, Message: "The offer of a build has a malformed key, hash or size",
			Hint: "Run the same release of device-relay on the relay and the host.",
		}
	}
	t := &transfer{source: source, done: make(chan struct{})}
	claimed, err := c.claim(offer, t)
	if claimed == nil {
		return err
	}
	defer func() { c.settle(claimed, err == nil) }()
	err = fill(c.path(offer.Key), offer, t, ask)
	if _, unusable := errors.AsType[*protocol.Error](err); unusable {
		_ = os.Remove(c.path(offer.Key))
	}
	return err
}

func fill(path string, offer protocol.BuildOffer, source io.Reader, ask func(offset int64) error) error {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return storageError(err)
	}
	defer file.Close()
	sum := sha256.New()
	have, err := io.Copy(sum, file)
	if err == nil && have >= offer.Size {
		if have == offer.Size && matches(sum, offer) {
			return nil
		}
		sum.Reset()
		have, err = 0, file.Truncate(0)
	}
	if err != nil {
		return storageError(err)
	}
	if have < offer.Size {
		if err := ask(have); err != nil {
			return err
		}
	}
	for buffer := make([]byte, 256<<10); have < offer.Size; {
		n, err := source.Read(buffer[:min(int64(len(buffer)), offer.Size-have)])
		if _, err := file.Write(buffer[:n]); err != nil {
			return storageError(err)
		}
		sum.Write(buffer[:n])
		if have += int64(n); err != nil && have < offer.Size {
			return err
		}
	}
	if !matches(sum, offer) {
		return &protocol.Error{
			Code: protocol.CodeCommandFailed, Reason: "BUILD_DAMAGED", Retriable: true,
			Message: "The build that reached the host does not match its SHA-256", Hint: "Run the install again.",
		}
	}
	return nil
}

func matches(sum hash.Hash, offer protocol.BuildOffer) bool {
	return hex.EncodeToString(sum.Sum(nil)) == offer.SHA256
}

// storageError names the system's error without the file's path.
func storageError(err error) error {
	errno, _ := errors.AsType[syscall.Errno](err)
	return &protocol.Error{
		Code: protocol.CodeCommandFailed, Reason: "HOST_STORAGE",
		Message: "The host could not store the build: " + errno.Error(),
		Hint:    "The lease is unharmed. Ask the pool's admin to free disk space on the host, then install again.",
	}
}
