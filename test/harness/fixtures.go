package harness

import (
	"archive/zip"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/device-relay/device-relay/test/standin"
)

// Build is an app that the stand-in devices can install. No two have the same bytes.
type Build struct {
	ID   string
	Path string
	// Sum is what [standin.Device.Build] returns once the app is installed: the
	// SHA-256 of the APK, or of the bundle's executable.
	Sum string
}

// APK writes an Android app that holds size incompressible bytes.
func APK(t T, id string, size int64) Build {
	t.Helper()
	path := filepath.Join(TempDir(t), "demo.apk")
	file, err := os.Create(path)
	Check(t, err)
	defer file.Close()
	archive := zip.NewWriter(file)
	manifest, err := archive.Create("AndroidManifest.xml")
	Check(t, err)
	_, err = fmt.Fprintf(manifest, `<manifest package=%q/>`, id)
	Check(t, err)
	code, err := archive.CreateHeader(&zip.FileHeader{Name: "classes.dex", Method: zip.Store})
	Check(t, err)
	pad(t, code, size)
	Check(t, archive.Close())
	return Build{ID: id, Path: path, Sum: sum(t, path)}
}

// AppBundle writes an iOS .app directory whose executable is size incompressible bytes.
func AppBundle(t T, id string, size int64) Build {
	t.Helper()
	path := filepath.Join(TempDir(t), "Demo.app")
	Check(t, os.Mkdir(path, 0o755))
	Check(t, os.WriteFile(filepath.Join(path, "Info.plist"), fmt.Appendf(nil, `<?xml version="1.0" encoding="UTF-8"?>
<plist version="1.0"><dict>
<key>CFBundleIdentifier</key><string>%s</string>
<key>CFBundleName</key><string>Demo</string>
<key>CFBundleExecutable</key><string>Demo</string>
</dict></plist>
`, id), 0o644))
	executable, err := os.Create(filepath.Join(path, "Demo"))
	Check(t, err)
	defer executable.Close()
	pad(t, executable, size)
	return Build{ID: id, Path: path, Sum: sum(t, executable.Name())}
}

func pad(t T, w io.Writer, size int64) {
	t.Helper()
	const unique = 16
	_, err := io.CopyN(w, rand.Reader, max(size, unique))
	Check(t, err)
}

func sum(t T, path string) string {
	t.Helper()
	hash, err := standin.FileSum(path)
	Check(t, err)
	return hash
}
