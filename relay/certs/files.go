package certs

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"sync"
	"time"
)

// rereadInterval is the most often that handshakes make us read the files.
const rereadInterval = time.Second

// files serves a certificate from disk. It reads the contents afresh, since
// times and inodes say little once symlinks and mounted secrets are swapped.
type files struct {
	config Config

	// mu guards the rest.
	mu      sync.Mutex
	current *tls.Certificate
	readAt  time.Time
	failing bool
}

func fromFiles(config Config) (TLS, error) {
	if config.CertFile == "" || config.KeyFile == "" {
		return TLS{}, errors.New("--tls-cert and --tls-key go together; pass both")
	}
	first, err := tls.LoadX509KeyPair(config.CertFile, config.KeyFile)
	if err != nil {
		return TLS{}, fmt.Errorf("load --tls-cert and --tls-key, which must be a PEM certificate chain and its key: %w", err)
	}
	if time.Now().After(first.Leaf.NotAfter) {
		config.Logger.Warn("the TLS certificate has expired; replace its files", "expired", first.Leaf.NotAfter)
	}
	return newTLS((&files{config: config, current: &first, readAt: time.Now()}).certificate), nil
}

func (f *files) certificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.readAt) < rereadInterval {
		return f.current, nil
	}
	f.readAt = time.Now()
	next, err := tls.LoadX509KeyPair(f.config.CertFile, f.config.KeyFile)
	if err == nil {
		if !bytes.Equal(next.Leaf.Raw, f.current.Leaf.Raw) {
			f.config.Logger.Info("loaded a new TLS certificate", "expires", next.Leaf.NotAfter)
		}
		f.current = &next
	} else if !f.failing { // a renewal may be half written
		f.config.Logger.Warn("cannot reload the TLS certificate; serving the last good one", "error", err)
	}
	f.failing = err != nil
	return f.current, nil
}
