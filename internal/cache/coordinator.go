// Package cache assembles the parts of the cache that do not depend on a
// lookup's key and value types. Each part is a package below this one, and
// docs/architecture.md shows how a read and a write pass through them.
package cache

import (
	"log/slog"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/recall"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// maxMemcachedKeys stands in for invalidate.MaxKeys on memcached, where each key takes round trips of its own.
const maxMemcachedKeys = 1000

const commands = stream.Commands + "EXPIRE HDEL HEXISTS HGET HGETALL HSET HSETNX PTTL"

// Config says where a cache lives: in Memcached if there is one, else in Redis,
// else in process.
type Config struct {
	redisconn.Config
	Redis     redis.UniversalClient
	Memcached *memcache.Client
	MaxBytes  int64 // of the store in process
	Journal   Journal
}

// Journal is the cache's table in the database; see package journal.
type Journal interface {
	cluster.Journal
	Keep(*invalidate.ChangeSet)
}

// Coordinator connects the parts to each other, and starts and stops them. It
// is safe for concurrent use.
type Coordinator struct {
	Store       store.Store
	Invalidator *invalidate.Invalidator
	Heartbeat   *cluster.Heartbeat
	Feed        *Feed
	Tracker     depend.Tracker
	Tasks       *background.Group
	// Versions is what near caches check in place of the store's version keys.
	Versions invalidate.LocalVersions

	background store.Store // the Store, for work that no request waits for
	servers    breaker.Group
	redis      *redisconn.Conn // nil without Redis
	memory     *store.Memory   // nil unless it is the Store
	filters    bloom.Registry
	recall     *recall.Recall
	changes    changeLog
	journal    Journal
	logger     *slog.Logger
}

// New starts a cache. It succeeds while its servers are down.
func New(cfg Config) (*Coordinator, error) {
	c := &Coordinator{Tasks: background.NewGroup(), journal: cfg.Journal, logger: cfg.Logger}
	if err := c.connect(cfg); err != nil {
		return nil, err
	}
	c.Feed = newFeed(c.redis, cfg.Memcached == nil, c.apply, c.resynchronise)
	c.changes.feed, c.changes.tasks = c.Feed, c.Tasks
	c.changes.log.Store(depend.NewLog(0, invalidate.IntentTTL))
	c.Tracker = newRowTracker(c, cfg.Budget/2)
	if c.MemcachedAlone() {
		c.Tracker = tableTracker{c}
	}
	maxKeys := invalidate.MaxKeys
	if cfg.Memcached != nil {
		maxKeys = maxMemcachedKeys
	}
	c.Heartbeat = cluster.NewHeartbeat(cluster.Config{
		Redis:     c.Feed.conn,
		Store:     c.background,
		Prefix:    cfg.Prefix,
		Servers:   c.servers,
		Journal:   cfg.Journal,
		OnView:    func(v cluster.View, asked time.Time) { c.recall.OnView(v, asked) },
		WakePeers: func() error { return c.Feed.tell(invalidate.WantHeartbeat, "") },
		Tasks:     c.Tasks,
		Logger:    cfg.Logger,
	})
	c.recall = recall.New(recall.Config{
		Member:       c.Heartbeat.ID(),
		Journal:      cfg.Journal,
		Publish:      c.Feed.send,
		AsOf:         func() time.Time { return c.Feed.follower.AsOf() },
		ResetFilters: func() { c.filters.Each("", (*bloom.Filter).Reset) },
		Tasks:        c.Tasks,
	})
	c.Invalidator = invalidate.New(invalidate.Config{
		Requests:     c.route(c.Store, c.redis, c.Feed.requests),
		Background:   c.route(c.background, c.Feed.conn, c.Feed.stream),
		Prefix:       cfg.Prefix,
		MaxKeys:      maxKeys,
		Apply:        c.apply,
		Member:       c.Heartbeat,
		Shared:       c.redis != nil,
		KeepsIntents: c.keepsIntents,
		Journal:      cfg.Journal.Keep,
		Tasks:        c.Tasks,
	})
	if c.redis != nil {
		c.Tasks.Go(func() { c.Feed.follower.Run(c.Tasks.Context()) })
	}
	c.Heartbeat.Start(c.Invalidator)
	return c, nil
}

func (c *Coordinator) connect(cfg Config) (err error) {
	if !redisconn.IsNil(cfg.Redis) {
		needs := redisconn.Needs{Component: "cacheaside", Commands: commands, ReadsManyKeys: cfg.Memcached == nil}
		if c.redis, err = redisconn.New(cfg.Redis, cfg.Config, needs); err != nil {
			return err
		}
		c.Store, c.background = store.Redis{Conn: c.redis}, store.Redis{Conn: c.redis.Background()}
		c.servers = append(c.servers, c.redis.Breaker)
	}
	if cfg.Memcached != nil {
		memcached, err := store.NewMemcached(cfg.Memcached, cfg.Config)
		if err != nil {
			c.servers.Close()
			return err
		}
		c.Store, c.background = memcached, memcached.Background()
		c.servers = append(c.servers, memcached.Breaker)
	}
	if c.Store == nil {
		c.memory = store.NewMemory(cfg.MaxBytes)
		c.Store, c.background = c.memory, c.memory
	}
	return nil
}

// route returns a way for invalidations. Without Redis, conn and feed are nil.
func (c *Coordinator) route(s store.Store, conn *redisconn.Conn, feed *stream.Feed) invalidate.Route {
	return invalidate.Route{
		Store: s,
		Publish: func(events ...invalidate.Event) (depend.Position, error) {
			if conn != nil {
				defer c.recall.Remember(events)()
			}
			return c.Feed.publish(feed, events...)
		},
		Record: func(name, changeSet string, ops []store.Op) (bool, error) {
			if shared, inRedis := s.(store.Redis); inRedis {
				return c.Heartbeat.Record(conn, name, changeSet, shared.Calls(ops))
			}
			if err := s.Apply(ops); err != nil || conn == nil {
				return conn == nil, err
			}
			return c.Heartbeat.Record(conn, name, changeSet, redisconn.Calls{})
		},
	}
}

// keepsIntents reports whether the store is a healthy Redis that does not evict.
func (c *Coordinator) keepsIntents() bool {
	_, inRedis := c.Store.(store.Redis)
	return inRedis && c.redis.NeverEvicts() && c.Heartbeat.Trusted()
}

// apply passes an event, from the feed or from this instance, to the part that it concerns.
func (c *Coordinator) apply(e invalidate.Event) {
	c.changes.apply(e)
	c.recall.Apply(e)
	switch e.Kind {
	case invalidate.Changed:
		for _, name := range e.Keys {
			c.Versions.Of(name).Add(1)
		}
	case invalidate.Added:
		c.filters.Each(e.Scope, func(f *bloom.Filter) { f.Add(e.Keys) })
	case invalidate.KeysLost:
		c.filters.Each(e.Scope, (*bloom.Filter).Reset)
	case invalidate.Flushed:
		c.Versions.Of(invalidate.Epoch).Add(1)
		if e.Scope == invalidate.DataLost {
			c.recall.Begin()
		} else {
			c.filters.Each("", (*bloom.Filter).Reset)
		}
	case invalidate.WantSnapshot:
		c.filters.Each(e.Scope, (*bloom.Filter).Want)
	case invalidate.WantHeartbeat:
		c.Heartbeat.Wake()
	}
}

// resynchronise starts afresh at the feed's head, when any event may have been missed.
func (c *Coordinator) resynchronise(head stream.ID) {
	c.apply(invalidate.Event{Kind: invalidate.Flushed, Scope: invalidate.DataLost})
	c.Heartbeat.Wake()
	c.changes.rebuild(head)
}

// Filter starts the filter for a scope, or returns the one that has the same
// cfg.Key. It adds to cfg's Ready, and fills in Locks and Shared.
func (c *Coordinator) Filter(scope string, d *cluster.Declaration, cfg bloom.Config) *bloom.Filter {
	wanted := cfg.Ready
	cfg.Ready = func() bool { return wanted() && d.Ready() && c.Heartbeat.Trusted() && !c.recall.Suspended() }
	cfg.Locks = c.Locks()
	if c.redis != nil {
		cfg.Shared = c.Feed.share(scope, c.Heartbeat.HasPeers)
		cfg.Shared.Suspended = c.recall.Suspended
	}
	f, isNew := c.filters.Add(scope, cfg)
	if isNew {
		c.Tasks.Go(func() { f.Run(c.Tasks.Context()) })
	}
	return f
}

// Locks returns where the instances take turns at background work: in Redis if there is one.
func (c *Coordinator) Locks() store.Store {
	if c.redis != nil {
		return store.Redis{Conn: c.Feed.conn}
	}
	return c.background
}

// SharedStore returns the Store for background work, or nil if it is this process's own.
func (c *Coordinator) SharedStore() store.Store {
	if c.memory != nil {
		return nil
	}
	return c.background
}

// Servers returns the breakers of Redis and memcached.
func (c *Coordinator) Servers() breaker.Group { return c.servers }

// HasRedis reports whether the instances know of each other.
func (c *Coordinator) HasRedis() bool { return c.redis != nil }

// MemcachedAlone reports whether instances share a store but have no feed.
func (c *Coordinator) MemcachedAlone() bool { return c.memory == nil && c.redis == nil }

// Close stops every goroutine, and leaves the clients open.
func (c *Coordinator) Close() {
	c.Invalidator.Drain()
	c.Tasks.Stop()
	if !c.Heartbeat.Leave() && !c.journal.Usable() {
		c.logger.Error("ginshield: the cache was closed before its last invalidations could be sent; cacheaside.InstallJournal would have kept them")
	}
	if c.redis != nil {
		c.Feed.follower.Interrupt()
	}
	c.servers.Close()
	c.Tasks.Wait()
	if c.memory != nil {
		c.memory.Close()
	}
}
