// Package coherence decides when cached data may be believed.
//
// Every entry is stamped with the version tokens of what it depends on, read
// before its load began, and counts only while they are all unchanged. Tokens
// are random, so one that was evicted cannot bring old entries back. A writer
// marks its tokens before the commit, which stops caching, and removes them
// after it. If it dies in between, the result is a miss.
//
// When invalidations may have been lost, the Keeper distrusts the store until
// it has replaced the epoch, the one token that every entry depends on.
package coherence

import (
	"context"
	"math"
	"sync"
	"sync/atomic"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/fleet"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// Epoch is the token that every entry depends on.
const Epoch = "epoch"

// Keeper is safe for concurrent use.
type Keeper struct {
	redisconn.Config
	Store store.Store
	// Life ends at Close.
	Life context.Context

	servers  []*breaker.Breaker
	memory   *store.Memory   // nil unless it is the Store
	redis    *redisconn.Conn // nil without Redis, like the next three
	feed     *stream.Feed
	follower *stream.Follower
	member   *fleet.Member

	catalog  atomic.Pointer[catalog.Catalog]
	versions versions
	members  atomic.Int64
	holds    atomic.Int64
	unseen   atomic.Int64 // holds whose commit will not be observed

	// The store is trusted while repaired equals missed and checked equals the outages.
	missed, repaired, checked atomic.Uint64
	kick                      chan struct{}
	upkeep                    upkeep

	mu           sync.Mutex // guards the fields below, and orders Go against Close
	declarations []*Declaration
	filters      map[string]map[string]*bloom.Filter // by scope, then by key
	end          context.CancelFunc
	running      sync.WaitGroup
}

// New returns a Keeper on memcached if there is one, else on Redis, else in process.
func New(cfg redisconn.Config, rdb redis.UniversalClient, mc *memcache.Client, maxBytes int64) (*Keeper, error) {
	k := &Keeper{Config: cfg, kick: make(chan struct{}, 1), filters: map[string]map[string]*bloom.Filter{}}
	k.catalog.Store(catalog.New(nil))
	k.checked.Store(math.MaxUint64)
	if !redisconn.IsNil(rdb) {
		var err error
		if k.redis, err = redisconn.New(rdb, cfg, "cacheaside"); err != nil {
			return nil, err
		}
		k.Store, k.servers = store.Redis{Conn: k.redis}, append(k.servers, k.redis.Breaker)
		k.feed = stream.New(k.redis, cfg.Prefix+":{cache}")
		k.follower = k.feed.Follow(k.apply, func() error { k.apply(eventAll + "\n" + eventBeat); return nil })
		k.member = fleet.NewMember(k.redis, cfg.Prefix+":{cache}:roll")
	}
	if mc != nil {
		memcached := store.NewMemcached(mc, cfg)
		k.Store, k.servers = memcached, append(k.servers, memcached.Breaker)
	}
	if k.Store == nil {
		k.memory = store.NewMemory(maxBytes)
		k.Store = k.memory
	}
	k.Life, k.end = context.WithCancel(context.Background())
	k.start()
	return k, nil
}

// Key returns a token's key in the store.
func (k *Keeper) Key(token string) string { return k.Prefix + ":" + token }

// Catalog returns what the fleet caches.
func (k *Keeper) Catalog() *catalog.Catalog { return k.catalog.Load() }

// Trusted reports whether entries in the store may be believed. A reader asks
// again after its read, in case the server was replaced meanwhile.
func (k *Keeper) Trusted() bool {
	outages, up := k.health()
	return up && outages == k.checked.Load() && k.missed.Load() == k.repaired.Load()
}

// Connected reports whether every server answers.
func (k *Keeper) Connected() bool {
	_, up := k.health()
	return up
}

func (k *Keeper) health() (outages uint64, up bool) {
	up = true
	for _, s := range k.servers {
		up = s.Up() && up
		outages += s.Outages()
	}
	return outages, up
}

// Isolated reports whether instances share a store but have no feed.
func (k *Keeper) Isolated() bool { return k.memory == nil && k.feed == nil }

// Go runs fn in a goroutine that Close waits for, after closing stop. After
// Close it runs fn at once.
func (k *Keeper) Go(fn func(stop <-chan struct{})) {
	k.mu.Lock()
	open := k.Life.Err() == nil
	if open {
		k.running.Go(func() { fn(k.Life.Done()) })
	}
	k.mu.Unlock()
	if !open {
		fn(k.Life.Done())
	}
}

// Close stops every goroutine. An instance that still owes an invalidation
// stays on the roll, so that the others will make it good.
func (k *Keeper) Close() {
	k.mu.Lock()
	k.end()
	k.mu.Unlock()
	k.upkeep.mu.Lock()
	if k.repair() == nil && k.holds.Load() == 0 && k.member != nil {
		_ = k.member.Leave() // else the others take it for gone, which is safe
	}
	k.upkeep.mu.Unlock()
	for _, s := range k.servers {
		s.Close()
	}
	k.running.Wait()
	if k.memory != nil {
		k.memory.Close()
	}
}
