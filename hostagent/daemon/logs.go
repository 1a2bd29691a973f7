package daemon

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/device-relay/device-relay/hostagent/mask"
)

// Bounds on the logs that are kept for the host's owner.
const (
	maxLogAge       = 7 * 24 * time.Hour
	maxLogsSize     = 256 << 20
	maxLogCount     = 500
	maxDaemonLog    = 4 << 20
	maxLogOfOneFile = 1 << 20
)

// logKeeper keeps one file for each daemon that has stopped.
type logKeeper struct {
	dir string
	// mu lets one goroutine prune at a time.
	mu sync.Mutex
}

// keep joins the ends of a daemon's own logs. The app's log is the tenant's, and
// is not kept.
func (k *logKeeper) keep(name, dir, token string) error {
	var paths []string
	for _, pattern := range []string{outputFile, "state/daemon.log", "state/sessions/*/runner.log", "state/sessions/*/requests/*.ndjson"} {
		matches, _ := fs.Glob(os.DirFS(dir), pattern)
		paths = append(paths, matches...)
	}
	if len(paths) == 0 {
		return nil
	}
	defer func() { k.prune(time.Now()) }()
	stamp := time.Now().UTC().Format("20060102T150405Z")
	kept, err := os.OpenFile(filepath.Join(k.dir, stamp+"-"+name+".log"), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer kept.Close()
	masker := mask.New(mask.Rule{Old: token, New: "[redacted]"})
	room := int64(maxDaemonLog)
	for _, path := range paths {
		text, _ := readTail(filepath.Join(dir, path), min(room, maxLogOfOneFile))
		if len(text) == 0 {
			continue
		}
		heading := fmt.Appendf(nil, "==> %s <==\n", path)
		if err := masker.Copy(kept, io.MultiReader(bytes.NewReader(heading), bytes.NewReader(text))); err != nil {
			return err
		}
		if room -= int64(len(heading) + len(text)); room <= 0 {
			break
		}
	}
	return nil
}

// prune deletes the logs that are too old or too many, by the time in their names.
func (k *logKeeper) prune(now time.Time) {
	k.mu.Lock()
	defer k.mu.Unlock()
	entries, _ := os.ReadDir(k.dir)
	slices.Reverse(entries)
	var size int64
	for i, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			continue
		}
		if size += info.Size(); i >= maxLogCount || size > maxLogsSize || now.Sub(info.ModTime()) > maxLogAge {
			_ = os.Remove(filepath.Join(k.dir, entry.Name()))
		}
	}
}

func readTail(path string, limit int64) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	text := make([]byte, min(size, limit))
	n, err := file.ReadAt(text, size-int64(len(text)))
	return text[:n], err
}
