package cacheaside

import (
	"fmt"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/keytext"
)

// tenantKey is a key of one tenant.
type tenantKey[K comparable] struct {
	tenant string
	key    K
}

// keyNames is what one key is called in each place.
type keyNames struct {
	exact      string // as the database or the codec has it, or the digest of that if it is secret
	folded     string // the same for all its spellings
	filterKey  string // in the filter
	entryKey   string // in the store
	versionKey string // in the store
}

// namer names a lookup's keys. An entry's name holds a fingerprint of the types
// and of the database, so the versions of a rolling deploy keep their own entries. A
// version key's name holds none, so each one's writes invalidate both.
type namer[K comparable] struct {
	keys                        *codec.Codec[K]
	inColumn, perTenant, secret bool
	entryPrefix, versionPrefix  string
	sharedVersions              []string // the store's keys for source.sharedVersions
	// tableVersions is those of a Query's declared tables. They show a commit to its filter.
	tableVersions []string
}

func newNamer[V any, K comparable](c *Cache, src *source[V, K], policy Policy, valueSignature string, keys *codec.Codec[K]) *namer[K] {
	storeKey, perTenant := c.coordinator.Invalidator.StoreKey, policy.Partition != nil
	fingerprint := keytext.Digest(fmt.Sprint(src.identity+policy.identity(), src.tables, valueSignature, keys.Signature, perTenant) + c.keyspace())
	n := &namer[K]{
		keys: keys, inColumn: src.column != nil, perTenant: perTenant, secret: policy.SecretKeys,
		entryPrefix:   storeKey("e:" + keytext.Safe(src.name) + ":{" + fingerprint[:12] + ":"),
		versionPrefix: storeKey(invalidate.KeyVersion(src.scope, "")),
	}
	for _, name := range src.sharedVersions(policy) {
		n.sharedVersions = append(n.sharedVersions, storeKey(name))
	}
	if !src.keyed() && policy.Bloom.Keys > 0 {
		for _, name := range tableVersions(src.tables) {
			n.tableVersions = append(n.tableVersions, storeKey(name))
		}
	}
	return n
}

// of also returns a copy of the key that the caller cannot change while a load
// uses it. It reports false for a key that no row can have, such as NULL.
func (n *namer[K]) of(tenant string, key K) (names keyNames, own K, ok bool) {
	own = key
	statement, isSelect := any(&key).(*selectKey)
	switch {
	case isSelect:
		names.exact = statement.digest
	case n.inColumn:
		var kind colkey.Kind
		if names.exact, kind = colkey.Exact(key); kind == colkey.Null || kind == colkey.Other {
			return names, own, false
		}
	default:
		names.exact, own = n.encode(key)
	}
	if n.secret {
		names.exact = keytext.Digest(names.exact)
	}
	if n.perTenant {
		tenant = keytext.Safe(tenant) + ":"
	}
	names.folded = colkey.Of(names.exact)
	if names.filterKey = names.folded; isSelect {
		names.filterKey = statement.filterKey
	}
	names.entryKey = n.entryPrefix + tenant + keytext.Safe(names.exact) + "}"
	names.versionKey = n.versionPrefix + names.folded
	return names, own, true
}

func (n *namer[K]) encode(key K) (text string, own K) {
	encoded, _ := n.keys.Append(nil, &key) // only a key that points to itself fails, and it has no useful text
	if text = string(encoded); n.keys.Flat || n.keys.Decode(text, &own) != nil {
		own = key
	}
	return text, own
}
