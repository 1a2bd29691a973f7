// Command release builds the release archives and their checksums. Run it in the
// repository's root:
//
//	go run ./deploy/release -version v1.0.0
package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

const versionSymbol = "github.com/device-relay/device-relay/cli.release"

type release struct {
	version, out string
	trimpath     bool
}

func main() {
	var r release
	flag.StringVar(&r.version, "version", "dev", "the `version` that the binary reports")
	flag.StringVar(&r.out, "out", "dist", "the `directory` for the archives")
	flag.BoolVar(&r.trimpath, "trimpath", true, "keep this machine's paths out of the binary")
	targets := flag.String("targets", "darwin/arm64,darwin/amd64,linux/arm64,linux/amd64", "the `platforms` to build for")
	flag.Parse()
	if err := r.build(strings.Split(*targets, ",")); err != nil {
		fmt.Fprintln(os.Stderr, "release:", err)
		os.Exit(1)
	}
}

func (r release) build(targets []string) error {
	if !regexp.MustCompile(`^[\w.+-]+$`).MatchString(r.version) {
		return fmt.Errorf("the version %q is not of the form v1.2.3", r.version)
	}
	if err := os.MkdirAll(r.out, 0o755); err != nil {
		return err
	}
	var sums []byte
	for _, target := range targets {
		goos, goarch, ok := strings.Cut(target, "/")
		if !ok {
			return fmt.Errorf("the target %q is not of the form darwin/arm64", target)
		}
		archive, err := r.archive(goos, goarch)
		if err != nil {
			return fmt.Errorf("%s: %w", target, err)
		}
		name := fmt.Sprintf("device-relay_%s_%s_%s.tar.gz", r.version, goos, goarch)
		if err := os.WriteFile(filepath.Join(r.out, name), archive, 0o644); err != nil {
			return err
		}
		sums = fmt.Appendf(sums, "%x  %s\n", sha256.Sum256(archive), name)
		fmt.Println(filepath.Join(r.out, name))
	}
	return os.WriteFile(filepath.Join(r.out, "SHA256SUMS"), sums, 0o644)
}

// archive holds the binary alone, with no owner or date, so that equal sources give equal bytes.
func (r release) archive(goos, goarch string) ([]byte, error) {
	dir, err := os.MkdirTemp("", "release")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	build := exec.Command("go", "build", fmt.Sprint("-trimpath=", r.trimpath),
		"-ldflags=-s -w -X "+versionSymbol+"="+r.version, "-o", dir, "./cli/device-relay")
	build.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS="+goos, "GOARCH="+goarch)
	build.Stderr = os.Stderr
	if err := build.Run(); err != nil {
		return nil, fmt.Errorf("go build: %w", err)
	}
	binary, err := os.ReadFile(filepath.Join(dir, "device-relay"))
	if err != nil {
		return nil, err
	}
	var archive bytes.Buffer
	zipped := gzip.NewWriter(&archive)
	files := tar.NewWriter(zipped)
	if err := files.WriteHeader(&tar.Header{Name: "device-relay", Mode: 0o755, Size: int64(len(binary))}); err != nil {
		return nil, err
	}
	_, err = files.Write(binary)
	err = errors.Join(err, files.Close(), zipped.Close())
	return archive.Bytes(), err
}
