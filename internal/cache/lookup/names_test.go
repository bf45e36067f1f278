package lookup

import (
	"context"
	"database/sql"
	"regexp"
	"strings"
	"testing"

	"github.com/ginshield/ginshield/internal/cache"
	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/keytext"
)

// declaration is all that goes into the names of a lookup's entries.
type declaration[K comparable] struct {
	source                   Source[string, K]
	policy                   Policy
	valueSignature, keyspace string
}

func (d declaration[K]) namer() *namer[K] {
	env := &Env{Config: Config{
		Coordinator: &cache.Coordinator{Prefix: "shop"},
		Keyspace:    func() string { return d.keyspace },
	}}
	return newNamer(env, &d.source, d.policy, d.valueSignature, codec.Must[K]())
}

func noTenant(context.Context) string { return "" }

func rowsBy[K comparable](name string) declaration[K] {
	return declaration[K]{source: Source[string, K]{Kind: OfRows, Name: name, Column: &Column{}}}
}

func TestEntryKeyHasPrefixLookupFingerprintTenantAndKey(t *testing.T) {
	d := rowsBy[int]("products.id")
	want := regexp.MustCompile(`^shop:e:products\.id:\{[\w-]{12}:7}$`)
	if got := d.namer().entryKey("", "7"); !want.MatchString(got) {
		t.Errorf("without a Partition: %s", got)
	}
	d.policy.Partition = noTenant
	if got := d.namer().entryKey("acme", "7"); !strings.HasSuffix(got, ":acme:7}") {
		t.Errorf("with a Partition: %s", got)
	}
}

func TestTenantAndKeyCannotRunIntoEachOther(t *testing.T) {
	d := rowsBy[string]("products.sku")
	d.policy.Partition = noTenant
	names := d.namer()
	if got := names.entryKey("a:b", "c"); got == names.entryKey("a", "b:c") {
		t.Errorf("two tenants share the entry %s", got)
	}
}

func TestOnlyEqualDeclarationsShareEntries(t *testing.T) {
	base := rowsBy[int]("products.id").namer()
	if same := rowsBy[int]("products.id").namer(); same.prefix != base.prefix || same.owner != base.owner {
		t.Errorf("equal declarations have the prefixes %s and %s", base.prefix, same.prefix)
	}
	for what, change := range map[string]func(*declaration[int]){
		"source":     func(d *declaration[int]) { d.source.Identity = "another build" },
		"policy":     func(d *declaration[int]) { d.policy.Identity = "ignores views" },
		"tables":     func(d *declaration[int]) { d.source.Tables = []string{"prices"} },
		"partition":  func(d *declaration[int]) { d.policy.Partition = noTenant },
		"value type": func(d *declaration[int]) { d.valueSignature = "one more field" },
		"database":   func(d *declaration[int]) { d.keyspace = "staging" },
	} {
		d := rowsBy[int]("products.id")
		change(&d)
		if other := d.namer(); other.prefix == base.prefix || other.owner == base.owner {
			t.Errorf("a declaration with another %s shares the entries", what)
		}
	}
}

func TestKeysThatMayBeSecretReachTheStoreAsDigests(t *testing.T) {
	for _, c := range []struct {
		kind       Kind
		name       string
		secretKeys bool
		want       string
	}{
		{kind: OfRows, name: "products.sku", want: "abc"},
		{kind: OfRows, name: "products.sku", secretKeys: true, want: keytext.Digest("abc")},
		{kind: OfRows, name: "users.api_key", want: keytext.Digest("abc")},
		{kind: OfQuery, name: "search", want: keytext.Digest("abc")},
		{kind: OfScope, name: ScopeName, want: "abc"}, // a scope's key is a digest already
	} {
		d := declaration[string]{
			source: Source[string, string]{Kind: c.kind, Name: c.name},
			policy: Policy{SecretKeys: c.secretKeys},
		}
		if got := d.namer().entryKey("", "abc"); !strings.HasSuffix(got, ":"+c.want+"}") {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestNullIsNoRowsKey(t *testing.T) {
	names := rowsBy[sql.NullInt64]("products.id").namer()
	if text, _, ok := names.text(sql.NullInt64{Int64: 7, Valid: true}); text != "7" || !ok {
		t.Errorf("7 gives %q, %t", text, ok)
	}
	if _, _, ok := names.text(sql.NullInt64{}); ok {
		t.Error("some row could have the key NULL")
	}
}

func TestLoadGetsItsOwnCopyOfAKeyWithPointers(t *testing.T) {
	names := declaration[*int]{source: Source[string, *int]{Kind: OfQuery}}.namer()
	callers := 7
	before, own, _ := names.text(&callers)
	callers = 8
	if *own != 7 {
		t.Errorf("the caller has changed the load's key to %d", *own)
	}
	if after, _, _ := names.text(&callers); after == before {
		t.Error("different values at one address have the same text")
	}
}
