package protocol

import "strings"

// NameRule words [ValidName] for an error message.
const NameRule = "1 to 128 letters, digits, dots, underscores or hyphens"

// PlaceholderTenant is what the CLI states under "connect proxy", where it knows
// no tenant. It means the token's own, so no tenant may be called that.
const PlaceholderTenant = "proxy"

const maxNameLength = 128

// ValidName reports whether agent-device accepts s as a tenant, run or client id.
func ValidName(s string) bool {
	for _, c := range []byte(s) {
		alphanumeric := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
		if !alphanumeric && c != '.' && c != '_' && c != '-' {
			return false
		}
	}
	return s != "" && len(s) <= maxNameLength
}

// Shorten cuts text to at most so many bytes of valid UTF-8, which JSON requires.
func Shorten(text string, most int) string {
	return strings.ToValidUTF8(text[:min(len(text), most)], "")
}
