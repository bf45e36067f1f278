package lookup

import (
	"fmt"
	"hash/maphash"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/keytext"
)

// tenantKey is a key of one tenant.
type tenantKey[K comparable] struct {
	tenant string
	key    K
}

// namer makes the keys under which the store holds a lookup's entries:
//
//	<prefix>:e:<lookup>:{<fingerprint>:<tenant>:<key>}
//
// The fingerprint covers the source, the policy, the types and the database, so the versions of a rolling deploy keep
// their own entries. The braces put an entry and its lock in one slot of a Redis Cluster.
type namer[K comparable] struct {
	keys      *codec.Codec[K]
	inColumn  bool   // the keys are a column's values
	perTenant bool   // the policy has a Partition; without one, the tenant is left out
	hashed    bool   // the store gets only a digest of each key
	prefix    string // all that comes before the tenant
	// owner is a hash of the prefix. It is equal for the readers that share their entries.
	owner uint64
}

func newNamer[V any, K comparable](
	env *Env, src *Source[V, K], policy Policy, valueSignature string, keys *codec.Codec[K],
) *namer[K] {
	perTenant := policy.Partition != nil
	identity := fmt.Sprint(src.Identity+policy.Identity, src.Tables, src.Queried,
		valueSignature, keys.Signature, perTenant)
	fingerprint := keytext.Digest(identity + env.Keyspace())
	prefix := env.Coordinator.Prefix + ":e:" + keytext.Safe(src.Name) + ":{" + fingerprint[:12] + ":"
	return &namer[K]{
		keys: keys, inColumn: src.Column != nil, perTenant: perTenant, hashed: hashesKeys(src, policy),
		prefix: prefix, owner: maphash.String(seed, prefix),
	}
}

// hashesKeys reports whether the store may see only digests of a lookup's keys. That is so for a column that holds
// secrets, and for any loader, which may compare its key with such a column. A scope's keys are digests already.
func hashesKeys[V any, K comparable](src *Source[V, K], policy Policy) bool {
	if src.Kind == OfRows {
		return policy.SecretKeys || readset.LooksSecret(src.Name)
	}
	return src.Kind != OfScope
}

// text returns a key as the database or the codec has it, and a copy of the key that the caller cannot
// change while a load uses it. It reports false for a key that no row can have, such as NULL.
func (n *namer[K]) text(key K) (text string, own K, ok bool) {
	if statement, isSelect := any(&key).(*selectKey); isSelect {
		return statement.digest, key, true
	}
	if n.inColumn {
		text, kind := colkey.Exact(key)
		return text, key, kind != colkey.Null && kind != colkey.Other
	}
	encoded, _ := n.keys.Append(nil, &key) // only a key that points to itself fails, and it has no useful text
	text = string(encoded)
	if n.keys.Flat {
		return text, key, true
	}
	if n.keys.Decode(text, &own) != nil {
		own = key
	}
	return text, own, true
}

// entryKey returns the key in the store for a tenant and the text of a key.
func (n *namer[K]) entryKey(tenant, text string) string {
	if n.hashed {
		text = keytext.Digest(text)
	}
	if n.perTenant {
		tenant = keytext.Safe(tenant) + ":"
	}
	return n.prefix + tenant + keytext.Safe(text) + "}"
}
