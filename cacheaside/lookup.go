package cacheaside

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/hotkeys"
	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/change"
	"github.com/ginshield/ginshield/internal/coherence"
	"github.com/ginshield/ginshield/internal/keytext"
)

// Lookup reads values of type V by keys of type K, through the cache. Any
// number of callers on any number of instances cause one load of a key between
// invalidations, and each gets its own copy of the result. Make a Lookup once,
// with ByID, ByColumn or Query. It is safe for concurrent use.
type Lookup[V any, K comparable] struct {
	source source[V, K]
	cache  *Cache
	keeper *coherence.Keeper
	policy Policy
	values *codec.Codec[V]
	keys   *codec.Codec[K]

	entryPrefix string
	tokenPrefix string
	shared      []string // the tokens that every entry depends on, as keys in the store
	declaration *coherence.Declaration

	filter  *bloom.Filter // nil if off, like the next two
	hot     *hotkeys.Tracker[owned[K]]
	near    *nearCache[V, K]
	pinned  atomic.Pointer[map[K]bool]
	flights flights[K]
	counts  counts
}

// source is what tells ByColumn from Query.
type source[V any, K comparable] struct {
	name     string
	identity string   // all else that shapes a value
	scope    string   // of the keys' tokens
	column   *column  // holds the keys; nil for a Query without a filter
	byColumn bool     // rows are cached under the column's values
	tables   []string // all that a load may read
	queried  []string // those of them where any write matters
	maxBatch int
	load     func(tx *gorm.DB, keys []K) []loaded[V]
}

// loaded is the result of a load for one key.
type loaded[V any] struct {
	value V
	err   error
	// unkeyed marks a row that a writer would not invalidate under this key.
	unkeyed bool
}

// owned is a key of one tenant.
type owned[K comparable] struct {
	tenant string
	key    K
}

// target is a key and its names.
type target[K comparable] struct {
	owned[K]
	entryKey string // in the store
	tokenKey string // in the store
	folded   string // in the filter
}

func newLookup[V any, K comparable](c *Cache, src source[V, K], policy Policy) (*Lookup[V, K], error) {
	l := &Lookup[V, K]{source: src, cache: c, keeper: c.keeper}
	if err := l.configure(policy); err != nil {
		return nil, err
	}
	fingerprint := keytext.Digest(fmt.Sprint(src.identity, src.tables, l.values.Signature, l.keys.Signature, policy.Partition != nil))
	l.entryPrefix = c.keeper.Key("e:" + keytext.Safe(src.name) + ":{" + fingerprint[:12] + ":")
	l.tokenPrefix = c.keeper.Key(change.KeyToken(src.scope, ""))
	l.flights.init()
	tokens := l.sharedTokens()
	for _, token := range tokens {
		l.shared = append(l.shared, c.keeper.Key(token))
	}

	l.declaration = c.keeper.Declare(l.items())
	if l.policy.Bloom.Keys > 0 {
		l.filter = src.column.filter(c, l.declaration, l.policy.Bloom)
	}
	if l.policy.HotKeys > 0 {
		l.hot = hotkeys.New[owned[K]](l.policy.HotKeys)
	}
	if l.policy.Near != NearOff {
		l.near = newNearCache[V, K](c.keeper, tokens, l.policy.NearBytes)
	}
	if err := c.register(l, src.name, src.byColumn); err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

func (l *Lookup[V, K]) configure(policy Policy) (err error) {
	if l.policy, err = policy.resolve(); err != nil {
		return err
	}
	if l.values, err = codec.For[V](); err != nil {
		return err
	}
	if l.keys, err = codec.For[K](); err != nil {
		return fmt.Errorf("key: %w", err)
	}
	switch p := l.policy; {
	case l.keeper.Life.Err() != nil:
		return errors.New("the cache is closed")
	case l.keeper.Isolated() && (p.Bloom.Keys > 0 || p.Near != NearOff):
		return errors.New("policy: Bloom and Near need Redis beside memcached, to hear of other instances' writes")
	case !l.keys.Flat && (p.HotKeys > 0 || p.Near != NearOff):
		return errors.New("policy: HotKeys and Near need a key without pointers")
	}
	return nil
}

func (l *Lookup[V, K]) sharedTokens() []string {
	tokens := []string{coherence.Epoch}
	if l.source.byColumn {
		tokens = append(tokens, change.ScopeToken(l.source.scope))
	}
	for _, table := range l.source.queried {
		tokens = append(tokens, change.ScopeToken(catalog.Scope(table, "")))
	}
	return tokens
}

// items tells writers what the lookup needs of them.
func (l *Lookup[V, K]) items() (items []catalog.Item) {
	for _, table := range l.source.tables {
		items = append(items, catalog.Item{Table: table, Queried: slices.Contains(l.source.queried, table), Near: l.policy.Near != NearOff})
	}
	if c := l.source.column; c != nil {
		items = append(items, c.items(l.source.byColumn, l.policy.Bloom.Keys > 0)...)
	}
	return items
}

// target reports false for a key that no row can have, such as NULL.
func (l *Lookup[V, K]) target(key owned[K]) (t target[K], ok bool) {
	var text string
	if l.source.column != nil {
		var kind colkey.Kind
		if text, kind = colkey.Exact(key.key); kind == colkey.Null || kind == colkey.Other {
			return t, false
		}
	} else {
		text, key.key = l.encodeKey(key.key)
	}
	tenant := ""
	if l.policy.Partition != nil {
		tenant = keytext.Safe(key.tenant) + ":"
	}
	folded := colkey.Of(text)
	return target[K]{owned: key, entryKey: l.entryPrefix + tenant + keytext.Safe(text) + "}", tokenKey: l.tokenPrefix + folded, folded: folded}, true
}

// encodeKey also returns a copy that the caller cannot change while a load uses it.
func (l *Lookup[V, K]) encodeKey(key K) (text string, own K) {
	encoded, _ := l.keys.Append(nil, &key) // only a key that points to itself fails, and it has no useful text
	if text = string(encoded); l.keys.Flat || l.keys.Decode(text, &own) != nil {
		own = key
	}
	return text, own
}

// Pin makes these keys, and no others, never expire on this instance, as under
// NeverExpire: a flash sale's products, say. Writes invalidate them as ever.
// Pin with no keys ends it.
func (l *Lookup[V, K]) Pin(keys ...K) {
	pinned := make(map[K]bool, len(keys))
	for _, key := range keys {
		pinned[key] = true
	}
	l.pinned.Store(&pinned)
}

func (l *Lookup[V, K]) refreshFor(key K) Refresh {
	if pinned := l.pinned.Load(); pinned != nil && (*pinned)[key] {
		return NeverExpire
	}
	return l.policy.Refresh
}

func (l *Lookup[V, K]) caching() bool { return l.declaration.Ready() && l.keeper.Trusted() }

func (l *Lookup[V, K]) ready() bool {
	return l.declaration.Ready() && (l.filter == nil || l.filter.Stats().Built)
}

func (l *Lookup[V, K]) close() {
	if l.near != nil {
		l.near.entries.StopAllGoroutines()
	}
}
