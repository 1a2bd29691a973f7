package auth

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/go-jose/go-jose/v4"
	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

const (
	// keysFresh is how long a key that its issuer has withdrawn may still pass.
	keysFresh = 5 * time.Minute
	// keysStale is how long known keys serve while their issuer is away.
	keysStale = 24 * time.Hour
	// issuerGap bounds the fetches that tokens with bad signatures can cause.
	issuerGap     = time.Second
	issuerTimeout = 5 * time.Second
	maxKeySet     = 1 << 20
)

var errIssuerAway = errors.New("cannot fetch the issuer's keys")

// issuer holds one OIDC issuer's keys. oidc.RemoteKeySet would trust a withdrawn
// key until it met an unknown one, and fetch anew for every bad signature.
type issuer struct {
	url     string
	client  *http.Client
	now     func() time.Time
	fetches *coalescer
	keys    atomic.Pointer[issuerKeys]
}

type issuerKeys struct {
	oidc.StaticKeySet
	fetchedAt time.Time
}

func (a *Authority) issuer(url string) *issuer {
	fresh := &issuer{url: url, client: a.client, now: a.config.Now}
	fresh.fetches = newCoalescer(issuerGap, issuerTimeout, fresh.fetch)
	fresh.keys.Store(&issuerKeys{})
	known, _ := a.issuers.LoadOrStore(url, fresh)
	return known.(*issuer) // nothing else is stored
}

// verify returns the payload of a token that the issuer has signed.
func (i *issuer) verify(ctx context.Context, token string) ([]byte, error) {
	keys := i.keys.Load()
	age := i.now().Sub(keys.fetchedAt)
	payload, err := keys.VerifySignature(ctx, token)
	if err == nil && age < keysFresh {
		return payload, nil
	}
	if away := i.fetches.do(ctx); away != nil {
		if err == nil && age < keysStale {
			return payload, nil
		}
		return nil, fmt.Errorf("%w: %w", errIssuerAway, away)
	}
	return i.keys.Load().VerifySignature(ctx, token)
}

func (i *issuer) fetch(ctx context.Context) error {
	provider, err := oidc.NewProvider(oidc.ClientContext(ctx, i.client), i.url)
	if err != nil {
		return err
	}
	var discovered struct {
		KeysURL string `json:"jwks_uri"`
	}
	if err := provider.Claims(&discovered); err != nil || !SafeURL(discovered.KeysURL) {
		return fmt.Errorf("its jwks_uri %.200q is no https URL", discovered.KeysURL)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, discovered.KeysURL, nil)
	if err != nil {
		return err
	}
	response, err := i.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	var set struct {
		Keys []jsontext.Value `json:"keys"`
	}
	if err := json.UnmarshalRead(http.MaxBytesReader(nil, response.Body, maxKeySet), &set); err != nil || set.Keys == nil {
		return fmt.Errorf("%s answered %s, with no key set", discovered.KeysURL, response.Status)
	}
	keys := &issuerKeys{fetchedAt: i.now()}
	for _, text := range set.Keys {
		var key jose.JSONWebKey // one of a type that we do not know must not spoil the rest
		if key.UnmarshalJSON(text) == nil && key.IsPublic() && key.Use != "enc" {
			keys.PublicKeys = append(keys.PublicKeys, key.Key)
		}
	}
	i.keys.Store(keys)
	return nil
}
