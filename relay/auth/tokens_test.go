package auth

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/relay/store/storetest"
	"github.com/device-relay/device-relay/test/harness"
)

func TestReplicasShareKeysAndRevocations(t *testing.T) {
	t.Parallel()
	storetest.Each(t, func(t *testing.T, open func() *store.Store) {
		stores, replicas := []*store.Store{open(), open(), open()}, make([]*Authority, 3)
		var opening sync.WaitGroup
		for i, s := range stores {
			opening.Go(func() {
				var err error
				if replicas[i], err = Open(t.Context(), s, Config{}); err != nil {
					t.Error(err)
				}
			})
		}
		opening.Wait()
		one, two := replicas[0], replicas[1]
		if trust, err := stores[0].Trust(t.Context(), ""); err != nil || len(trust.Keys) != 1 {
			t.Fatalf("replicas that started together made %+v, %v", trust, err)
		}

		// Nothing polls yet, so two must ask for the new key by itself.
		old, oldID := issue(t, one, Grant{Tenant: "acme"})
		signature := one.Sign("metro", "text")
		harness.Check(t, one.RotateKey(t.Context(), "test"))
		fresh, freshID := issue(t, one, Grant{Tenant: "acme"})
		kept, _ := issue(t, one, Grant{Tenant: "acme"})
		admitted(t, two, fresh)
		admitted(t, two, old)
		if !two.Verify("metro", "text", signature) || !replicas[2].Verify("metro", "text", one.Sign("metro", "text")) {
			t.Error("a signature does not hold on another replica")
		}
		if two.Verify("metr", "otext", signature) || two.Verify("metro", "other", signature) {
			t.Error("a signature holds for another purpose or text")
		}

		polling := start(t, open(), Config{})
		doomed, stopDoomed := polling.Watch(t.Context(), admitted(t, polling, fresh))
		defer stopDoomed()
		spared, stopSpared := polling.Watch(t.Context(), admitted(t, polling, kept))
		defer stopSpared()
		for range 2 {
			harness.Check(t, one.Revoke(t.Context(), freshID, "admin:1"))
		}
		refused(t, one, fresh, ReasonTokenRevoked)
		harness.Eventually(t, "the request to end", func() bool { return doomed.Err() != nil })
		wantReason(t, context.Cause(doomed), ReasonTokenRevoked)
		refused(t, polling, fresh, ReasonTokenRevoked)
		late, stopLate := polling.Watch(t.Context(), Principal{TokenID: freshID})
		defer stopLate()
		if late.Err() == nil || spared.Err() != nil {
			t.Errorf("a late watch has %v, and another token's %v", late.Err(), spared.Err())
		}
		wantReason(t, one.Revoke(t.Context(), "no\x00such\xff", "test"), "NOT_FOUND")

		admitted(t, polling, old) // so that it is cached
		if n, err := one.RetireKeys(t.Context(), "test"); n != 1 || err != nil {
			t.Fatalf("retiring revoked %d tokens, %v", n, err)
		}
		harness.Eventually(t, "the old key to go", func() bool { return polling.Revoked(oldID) })
		refused(t, polling, old, ReasonTokenInvalid)
		admitted(t, polling, kept)

		events, err := stores[0].Events(t.Context(), store.EventQuery{Limit: 100})
		harness.Check(t, err)
		counts := map[leasing.EventKind]int{}
		for _, event := range events {
			counts[event.Kind]++
		}
		if counts[leasing.EventTokenCreated] != 3 || counts[leasing.EventTokenRevoked] != 2 || counts[leasing.EventKeyRotated] != 2 {
			t.Errorf("the history has %v", counts)
		}
	})
}

func TestTokensAreJudgedWhileTheDatabaseIsAway(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	a := start(t, s, Config{})
	neverSeen, _ := issue(t, a, Grant{Tenant: "acme"})
	revoked, id := issue(t, a, Grant{Tenant: "acme"})
	harness.Check(t, a.Revoke(t.Context(), id, "test"))
	harness.Check(t, s.Close())

	admitted(t, a, neverSeen)
	refused(t, a, revoked, ReasonTokenRevoked)
	peer, err := a.PeerToken()
	harness.Check(t, err)
	_, err = a.Require(request("GET /", peer), RoleReplica)
	harness.Check(t, err)
	unknownKey, err := mint(newKey(), Principal{Role: RoleCaller, ExpiresAt: time.Now().Add(time.Hour)})
	harness.Check(t, err)
	_, _, err = a.Issue(t.Context(), Grant{Tenant: "acme"}, "test")
	if !refused(t, a, unknownKey, ReasonStoreAway).Retriable || !wantReason(t, err, ReasonStoreAway).Retriable {
		t.Error("the database's absence is not retriable")
	}
}

func TestEveryPartOfATokenIsChecked(t *testing.T) {
	t.Parallel()
	a := openIdle(t, newStore(t), Config{})
	key := a.trust.Load().keys[0]
	sign := func(method jwt.SigningMethod, secret any, claim string, value any) string {
		claims := jwt.MapClaims{"iss": tokenIssuer, "aud": tokenIssuer, "exp": time.Now().Add(time.Hour).Unix(), "role": "caller", "tenant": "acme"}
		if claims[claim] = value; value == nil {
			delete(claims, claim)
		}
		token := jwt.NewWithClaims(method, claims)
		token.Header["kid"] = key.ID
		text, err := token.SignedString(secret)
		harness.Check(t, err)
		return text
	}
	good := sign(jwt.SigningMethodHS256, key.Secret, "", nil)
	admitted(t, a, good+"\r\n")
	otherPool, _ := issue(t, openIdle(t, newStore(t), Config{}), Grant{Tenant: "acme"})
	for name, token := range map[string]string{
		"no algorithm":      sign(jwt.SigningMethodNone, jwt.UnsafeAllowNoneSignatureType, "", nil),
		"another algorithm": sign(jwt.SigningMethodHS512, key.Secret, "", nil),
		"another secret":    sign(jwt.SigningMethodHS256, newKey().Secret, "", nil),
		"another issuer":    sign(jwt.SigningMethodHS256, key.Secret, "iss", "other"),
		"another audience":  sign(jwt.SigningMethodHS256, key.Secret, "aud", "other"),
		"no expiry":         sign(jwt.SigningMethodHS256, key.Secret, "exp", nil),
		"too long":          sign(jwt.SigningMethodHS256, key.Secret, "pad", strings.Repeat("x", maxTokenLength)),
		"another pool":      otherPool,
		"cut short":         good[:len(good)-1],
	} {
		t.Run(name, func(t *testing.T) { refused(t, a, token, ReasonTokenInvalid) })
	}
	refused(t, a, "", ReasonTokenMissing)
}

func TestExpiryHasNoLeewayAndOldRecordsGo(t *testing.T) {
	t.Parallel()
	now := newClock()
	a := openIdle(t, newStore(t), Config{Now: now.now})
	short, _ := issue(t, a, Grant{Tenant: "acme", TTL: time.Minute})
	long, longID := issue(t, a, Grant{Tenant: "acme", TTL: 2 * hostCredentialTTL})
	harness.Check(t, a.RotateKey(t.Context(), "test"))
	host, err := a.HostCredential("host1")
	harness.Check(t, err)
	harness.Check(t, a.RotateKey(t.Context(), "test"))
	prune := func() {
		t.Helper()
		harness.Check(t, a.prune(t.Context()))
		harness.Check(t, a.reload(t.Context()))
	}

	now.advance(time.Minute - time.Nanosecond)
	admitted(t, a, short)
	now.advance(time.Nanosecond)
	refused(t, a, short, ReasonTokenExpired)

	now.advance(hostCredentialTTL - time.Hour)
	prune()
	if tokens, err := a.Tokens(t.Context()); err != nil || len(tokens) != 1 || tokens[0].ID != longID {
		t.Errorf("after pruning the tokens are %+v, %v", tokens, err)
	}
	if p, err := a.Require(request("GET /", host), RoleEnrolled); err != nil || p.HostID != "host1" {
		t.Errorf("a host's credential under a rotated key gives %+v, %v", p, err)
	}

	now.advance(3 * day)
	prune()
	admitted(t, a, long)
	if keys := a.trust.Load().keys; len(keys) != 2 {
		t.Errorf("%d keys are left, want the long token's and the current one", len(keys))
	}
}

func TestRolesOpenOnlyTheirOwnRoutes(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	a := openIdle(t, s, Config{})
	tokens := map[Role]string{}
	tokens[RoleCaller], _ = issue(t, a, Grant{Tenant: "acme"})
	for _, role := range []Role{RoleAdmin, RoleViewer, RoleHost} {
		tokens[role], _ = issue(t, a, Grant{Role: role})
	}
	tokens[RoleEnrolled], _ = a.HostCredential("host1")
	tokens[RoleReplica], _ = a.PeerToken()
	for have, token := range tokens {
		for want := range tokens {
			p, err := a.Require(request("GET /", token), want)
			if have == want || (have == RoleAdmin && want == RoleViewer) {
				harness.Check(t, err)
			} else if wantReason(t, err, ReasonWrongRole).HTTPStatus() != http.StatusForbidden {
				t.Errorf("%s as %s: %+v", have, want, err)
			}
			if p.Role == RoleHost && time.Until(p.ExpiresAt) > DefaultJoinTTL {
				t.Errorf("a join token lasts until %v", p.ExpiresAt)
			}
		}
		if have != RoleCaller {
			refused(t, a, token, ReasonWrongRole)
		}
	}

	local, _ := a.LocalAdminToken()
	if p, err := a.Require(request("GET /", local), RoleAdmin); err != nil || p.Actor() != "local" {
		t.Errorf("the local token gives %+v, %v", p, err)
	}
	_, err := openIdle(t, s, Config{}).Require(request("GET /", local), RoleAdmin)
	wantReason(t, err, ReasonTokenInvalid)
}

func TestBadGrantsAreRefused(t *testing.T) {
	t.Parallel()
	a := openIdle(t, newStore(t), Config{})
	for _, grant := range []Grant{
		{}, {Tenant: "proxy"}, {Tenant: "a b"}, {Tenant: "a:b"}, {Tenant: strings.Repeat("a", 129)}, {Tenant: "acme", AnyTenant: true},
		{Role: RoleAdmin, Tenant: "acme"}, {Role: RoleReplica}, {Role: RoleEnrolled}, {Role: "root"},
		{Tenant: "acme", TTL: -time.Hour}, {Tenant: "acme", TTL: MaxTTL + 1}, {Tenant: "acme", Note: "\xff"},
	} {
		_, _, err := a.Issue(t.Context(), grant, "test")
		wantReason(t, err, "INVALID_REQUEST")
	}
}

func TestCallersTokenAndTenant(t *testing.T) {
	t.Parallel()
	a := openIdle(t, newStore(t), Config{})
	acme, _ := issue(t, a, Grant{Tenant: "acme"})
	anyTenant, anyID := issue(t, a, Grant{AnyTenant: true})

	admitted(t, a, "the hook's own credential", headerToken, acme)
	_, err := a.Caller(request("POST /rpc", ""), &RPC{Token: acme})
	harness.Check(t, err)
	refused(t, a, acme, ReasonTenantMismatch, headerTenant, "other")
	refused(t, a, acme, ReasonTenantMismatch, headerTenant, "acme", headerTenant, "other")
	refused(t, a, anyTenant, "INVALID_REQUEST", headerTenant, "a/b")
	if p := admitted(t, a, acme, headerTenant, "proxy"); p.Tenant != "acme" || p.UploadOwner() != "acme" || p.Reaches("other", p.TokenID) || !p.Reaches("acme", anyID) {
		t.Errorf("a tenant's token gives %+v", p)
	}
	unnamed, named := admitted(t, a, anyTenant), admitted(t, a, anyTenant, headerTenant, "other")
	if !unnamed.Reaches("acme", "") || named.Reaches("acme", "") || !named.Reaches("other", "") || named.UploadOwner() != unnamed.UploadOwner() {
		t.Errorf("an any-tenant token gives %+v and %+v", unnamed, named)
	}
}

func TestFailedSignInsAreLimitedButValidTokensPass(t *testing.T) {
	t.Parallel()
	s, now := newStore(t), newClock()
	a, other := openIdle(t, s, Config{Now: now.now}), openIdle(t, s, Config{})
	for range failureBurst {
		refused(t, a, "wrong", ReasonTokenInvalid)
	}
	if limited := refused(t, a, "wrong", ReasonTooManyFailures); limited.HTTPStatus() != http.StatusTooManyRequests {
		t.Errorf("the limit's status is %d", limited.HTTPStatus())
	}
	harness.Check(t, other.RotateKey(t.Context(), "test"))
	underNewKey, _ := issue(t, other, Grant{Tenant: "acme"})
	admitted(t, a, underNewKey)
	now.advance(time.Second)
	refused(t, a, "wrong", ReasonTokenInvalid)
	refused(t, a, "wrong", ReasonTooManyFailures)
}

func TestCoalescerBoundsFetchesAndIsNeverStale(t *testing.T) {
	t.Parallel()
	const gap = 20 * time.Millisecond
	var written, read, fetches atomic.Int64
	c := newCoalescer(gap, time.Minute, func(context.Context) error {
		fetches.Add(1)
		read.Store(written.Load())
		return nil
	})
	began := time.Now()
	var askers sync.WaitGroup
	for range 100 {
		askers.Go(func() {
			for range 5 {
				mine := written.Add(1)
				if err := c.do(t.Context()); err != nil || read.Load() < mine {
					t.Errorf("saw %d after writing %d, %v", read.Load(), mine, err)
				}
			}
		})
	}
	askers.Wait()
	if most := int64(time.Since(began)/gap) + 1; fetches.Load() > min(most, 250) {
		t.Errorf("500 requests made %d fetches in %v", fetches.Load(), time.Since(began))
	}
}

func TestCacheIsBounded(t *testing.T) {
	t.Parallel()
	c := cache{entries: map[string]*verified{}}
	for i := range 2 * maxCached {
		c.put(fmt.Sprint(i), &verified{})
	}
	if len(c.entries) != maxCached {
		t.Errorf("it holds %d tokens", len(c.entries))
	}
}

func TestNoChangedTokenPasses(t *testing.T) {
	t.Parallel()
	a := openIdle(t, newStore(t), Config{})
	token, _ := issue(t, a, Grant{Tenant: "acme"})
	random := rand.New(rand.NewPCG(1, 2))
	for range 3000 {
		changed := []byte(token)
		changed[len(changed)-1-random.IntN(1+random.IntN(len(changed)))] = byte('-' + random.IntN('z'-'-'+1))
		if _, err := a.parse(string(changed)); (err == nil) != slices.Equal(changed, []byte(token)) {
			t.Fatalf("%s gives %v", changed, err)
		}
	}
}

func BenchmarkCaller(b *testing.B) {
	a := openIdle(b, newStore(b), Config{})
	token, _ := issue(b, a, Grant{Tenant: "acme"})
	r, rpc := request("POST /rpc", token, headerToken, token), &RPC{Token: token}
	b.Run("cached", func(b *testing.B) {
		for b.Loop() {
			if _, err := a.Caller(r, rpc); err != nil {
				b.Fatal(err)
			}
		}
	})
	b.Run("first use", func(b *testing.B) {
		for b.Loop() {
			if _, err := a.parse(token); err != nil {
				b.Fatal(err)
			}
		}
	})
	b.Run("watch", func(b *testing.B) {
		for b.Loop() {
			_, stop := a.Watch(b.Context(), Principal{TokenID: "id"})
			stop()
		}
	})
}
