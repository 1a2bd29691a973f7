// Package dirlock keeps two processes out of one directory.
package dirlock

import (
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
)

// Take creates dir if need be, and locks the file of this name in it until the lock
// is closed or the process ends. If another has the lock, the error is held.
func Take(dir, name string, held error) (io.Closer, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("create the directory %s: %w", dir, err)
	}
	lock := flock.New(filepath.Join(dir, name))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("lock the directory %s: %w", dir, err)
	}
	if !locked {
		return nil, held
	}
	return lock, nil
}
