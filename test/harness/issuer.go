package harness

import (
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"

	"github.com/device-relay/device-relay/protocol"
)

// Claims are an ID token's, beyond or in place of its issuer and expiry.
type Claims = jwt.MapClaims

// Issuer is an OIDC issuer on loopback.
type Issuer struct {
	URL string
	// Down makes it answer 503.
	Down atomic.Bool
	// KeyFetches counts the requests for its keys.
	KeyFetches atomic.Int64

	key atomic.Pointer[rsa.PrivateKey]
}

// StartIssuer starts an issuer with one RSA key.
func StartIssuer(t T) *Issuer {
	t.Helper()
	i := &Issuer{}
	i.Rotate(t)
	server := httptest.NewServer(http.HandlerFunc(i.serve))
	t.Cleanup(server.Close)
	i.URL = server.URL
	return i
}

func (i *Issuer) serve(w http.ResponseWriter, r *http.Request) {
	switch {
	case i.Down.Load():
		http.Error(w, "down", http.StatusServiceUnavailable)
	case r.URL.Path == "/.well-known/openid-configuration":
		protocol.WriteJSON(w, http.StatusOK, map[string]string{"issuer": i.URL, "jwks_uri": i.URL + "/keys"})
	default:
		i.KeyFetches.Add(1)
		// Real key sets hold types that a verifier does not know.
		keys := []any{map[string]string{"kty": "future"}, jose.JSONWebKey{Key: i.key.Load().Public(), Use: "sig"}}
		protocol.WriteJSON(w, http.StatusOK, map[string]any{"keys": keys})
	}
}

// Rotate replaces the key, and withdraws the old one.
func (i *Issuer) Rotate(t T) {
	t.Helper()
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	Check(t, err)
	i.key.Store(key)
}

// Sign returns an ID token that lasts five minutes. A nil claim is left out.
func (i *Issuer) Sign(t T, claims Claims) string {
	t.Helper()
	all := Claims{"iss": i.URL, "exp": time.Now().Add(5 * time.Minute).Unix()}
	maps.Copy(all, claims)
	maps.DeleteFunc(all, func(_ string, value any) bool { return value == nil })
	token, err := jwt.NewWithClaims(jwt.SigningMethodRS256, all).SignedString(i.key.Load())
	Check(t, err)
	return token
}

// Rules writes a file for --oidc-rules. Each rule is the JSON members that follow its issuer.
func (i *Issuer) Rules(t T, rules ...string) string {
	t.Helper()
	text := ""
	for _, rule := range rules {
		text += fmt.Sprintf(`,{"issuer": %q, %s}`, i.URL, rule)
	}
	path := filepath.Join(TempDir(t), "rules.json")
	Check(t, os.WriteFile(path, []byte(`{"rules": [`+text[1:]+`]}`), 0o600))
	return path
}
