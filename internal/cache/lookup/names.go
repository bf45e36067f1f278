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

// namer names a lookup's keys in the store. A name holds a fingerprint of the types and of the
// database, so the versions of a rolling deploy keep their own entries.
type namer[K comparable] struct {
	keys                        *codec.Codec[K]
	inColumn, perTenant, hashed bool
	prefix                      string
	// owner is a hash of that. It is equal for the readers that share their entries.
	owner uint64
}

func newNamer[V any, K comparable](env *Env, src *Source[V, K], policy Policy, valueSignature string, keys *codec.Codec[K]) *namer[K] {
	perTenant := policy.Partition != nil
	identity := fmt.Sprint(src.Identity+policy.Identity, src.Tables, src.Queried, valueSignature, keys.Signature, perTenant)
	fingerprint := keytext.Digest(identity + env.Keyspace())
	prefix := env.Coordinator.Prefix + ":e:" + keytext.Safe(src.Name) + ":{" + fingerprint[:12] + ":"
	return &namer[K]{
		keys: keys, inColumn: src.Column != nil, perTenant: perTenant, hashed: hashesKeys(src, policy),
		prefix: prefix, owner: maphash.String(seed, prefix),
	}
}

// hashesKeys is true for a loader's keys, which it may compare with any column. A scope's are hashes already.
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
	if n.keys.Flat || n.keys.Decode(text, &own) != nil {
		own = key
	}
	return text, own, true
}

func (n *namer[K]) entryKey(tenant, text string) string {
	if n.hashed {
		text = keytext.Digest(text)
	}
	if n.perTenant {
		tenant = keytext.Safe(tenant) + ":"
	}
	return n.prefix + tenant + keytext.Safe(text) + "}"
}
