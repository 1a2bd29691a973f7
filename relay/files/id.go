package files

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"path"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// MaxUploadSize is also the limit of agent-device's daemon.
	MaxUploadSize = 2 << 30
	// maxFileName is the longest name that a host's file system takes.
	maxFileName = 255
	// unknownSize marks an upload that tells its size only by ending.
	unknownSize = -1
)

// content identifies bytes. The size is part of it, so that a wrong claim about
// the size cannot disturb an honest upload of the same build.
type content struct {
	sha256 string
	size   int64
}

// buildID identifies one owner's copy of some content.
type buildID struct {
	// owner comes from [ownerOf].
	owner string
	content
}

// ownerOf makes an owner's name safe for file names, also where they ignore case.
func ownerOf(name string) string { return hashText(name) }

func (id buildID) String() string { return fmt.Sprintf("%s.%s.%d", id.owner, id.sha256, id.size) }

// key names the build on hosts.
func (id buildID) key() string { return hashText(id.String()) }

func parseBuildID(text string) (buildID, bool) {
	owner, rest, _ := strings.Cut(text, ".")
	sum, size, _ := strings.Cut(rest, ".")
	parsed, ok := parseContent(sum, size)
	id := buildID{owner, parsed}
	return id, ok && isSHA256(owner) && id.String() == text
}

func parseContent(sum, digits string) (content, bool) {
	size, err := strconv.ParseInt(digits, 10, 64)
	return content{sum, size}, err == nil && isSHA256(sum) && checkSize(size) == nil
}

// uploadID is what a client holds between its upload and its install. It is no
// secret and needs no record: it describes a build, and the owner always comes
// from the token of the request that presents it.
type uploadID struct {
	content
	fileName     string
	artifactType string
}

// newUploadID checks how a client describes its build. The content is left to the caller.
func newUploadID(fileName, artifactType string) (uploadID, error) {
	if artifactType != "file" && artifactType != "app-bundle" {
		return uploadID{}, invalid(`The artifact type must be "file" or "app-bundle"`,
			"Send it as artifactType in a preflight, or in the x-artifact-type header.")
	}
	name := path.Base(strings.TrimSpace(fileName))
	if name == "." || name == ".." || name == "/" || len(name) > maxFileName ||
		name != strings.TrimSpace(name) || !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return uploadID{}, invalid(fmt.Sprintf("The build's file name must be 1 to %d bytes of printable text", maxFileName),
			"Send it as fileName in a preflight, or in the x-artifact-filename header.")
	}
	return uploadID{fileName: name, artifactType: artifactType}, nil
}

func (id uploadID) String() string {
	return fmt.Sprintf("%s.%d.%s.%s", id.sha256, id.size, id.artifactType, base64.RawURLEncoding.EncodeToString([]byte(id.fileName)))
}

func parseUploadID(text string) (uploadID, error) {
	parts := strings.SplitN(text, ".", 4)
	if len(parts) != 4 {
		return uploadID{}, errNoUpload()
	}
	name, _ := base64.RawURLEncoding.DecodeString(parts[3]) // the last check covers this
	id, err := newUploadID(string(name), parts[2])
	var ok bool
	if id.content, ok = parseContent(parts[0], parts[1]); !ok || err != nil || id.String() != text {
		return uploadID{}, errNoUpload()
	}
	return id, nil
}

func checkSize(size int64) error {
	switch {
	case size > MaxUploadSize:
		return errTooLarge()
	case size <= 0:
		return invalid("The build is empty", "Check that the path names the built app, and that the build has finished.")
	}
	return nil
}

// checkHash returns a client's claim about a build's hash in lower case.
func checkHash(algorithm, sum string) (string, error) {
	sum = strings.ToLower(sum)
	if algorithm != "" && !strings.EqualFold(algorithm, "sha256") || !isSHA256(sum) {
		return "", invalid("The build's hash must be a SHA-256 of 64 hex digits", "Compute it with sha256sum.")
	}
	return sum, nil
}

func isSHA256(text string) bool {
	return len(text) == 2*sha256.Size && strings.Trim(text, "0123456789abcdef") == ""
}

func hashText(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])
}
