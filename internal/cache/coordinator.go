// Package cache assembles the parts of the cache that do not depend on a lookup's key and value types. Each part
// is a package below this one, and docs/architecture.md shows how a read and a write pass through them.
//
// New picks one of three arrangements, by the servers that it is given:
//
//   - With Redis, writes travel on the feed, and heartbeats keep track of the other instances. Entries are stored
//     in Redis, or in memcached if that is given too.
//   - With memcached alone, version keys take the place of the feed; see package memcached.
//   - With neither, the feed runs in process, and entries are kept only in memory.
//
// Start at Coordinator, in coordinator.go.
package cache

import (
	"log/slog"
	"math"
	"sync/atomic"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/memcached"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// commands lists the Redis commands that the cache needs to be allowed.
const commands = stream.Commands + "EXPIRE HDEL HEXISTS HGET HGETALL HMGET HSET HSETNX"

// Config names the servers that instances share. Either may be missing.
type Config struct {
	redisconn.Config
	Redis     redis.UniversalClient
	Memcached *memcache.Client
	Journal   Journal
}

// Journal is the cache's table of changes in the database; see package journal.
type Journal interface {
	fleet.Journal
	// CaughtUp reports whether the table has been read since the outage count reached outages.
	CaughtUp(outages uint64) bool
	// Keep writes down a committed change that Redis may not have received.
	Keep(*invalidate.ChangeSet)
}

// membership is what an instance knows of the other instances. It is a fleet.Heartbeat with Redis, a
// memcached.Member with memcached alone, and otherwise alone.
type membership interface {
	invalidate.Member
	Arrive(database string)
	Recovered(outages uint64) bool
	Mixed() bool
	Leave()
}

// alone is the membership of an instance that shares nothing, and so never waits for another.
type alone struct{}

func (alone) Current() bool         { return true }
func (alone) Wake()                 {}
func (alone) Arrive(string)         {}
func (alone) Recovered(uint64) bool { return true }
func (alone) Mixed() bool           { return false }
func (alone) Leave()                {}

// Coordinator connects the parts to each other, and starts and stops them. It is safe for concurrent use.
type Coordinator struct {
	Prefix string
	// Store is the second tier. BackgroundStore is the same tier, for work that no request waits for. In process
	// both are store.None.
	Store, BackgroundStore store.Store
	// Locks holds the locks by which the instances take turns at background work. It is Redis if there is one.
	Locks       store.Store
	Tracker     depend.Tracker
	Feed        *feed.Feed // the same value as Tracker; nil on memcached alone
	Invalidator *invalidate.Invalidator
	Needs       *fleet.Needs
	// Tasks runs the background loops, which Close cancels. Finishing runs the remaining work of reads and writes
	// that have already returned, which Close waits for.
	Tasks, Finishing *background.Group
	// Servers holds the circuit breakers of Redis and memcached. InvalidationServer holds only the breaker of the
	// server that carries the invalidations.
	Servers, InvalidationServer breaker.Group

	membership membership
	heartbeat  *fleet.Heartbeat // nil without Redis
	filters    bloom.Registry
	resets     atomic.Uint32
	journal    Journal
	logger     *slog.Logger
}

// New starts a cache. It succeeds while its servers are down.
func New(cfg Config) (*Coordinator, error) {
	c := &Coordinator{
		Prefix:          cfg.Prefix,
		Store:           store.None{},
		BackgroundStore: store.None{},
		Needs:           fleet.NewNeeds(cfg.Budget / 2),
		Tasks:           background.NewGroup(),
		Finishing:       background.NewGroup(),
		journal:         cfg.Journal,
		logger:          cfg.Logger,
	}
	conn, memcachedStore, err := c.connect(cfg)
	switch {
	case err != nil:
		c.Servers.Close()
		return nil, err
	case conn != nil:
		c.startOnRedis(conn)
	case memcachedStore != nil:
		c.startOnMemcached(memcachedStore)
	default:
		c.startInProcess()
	}
	return c, nil
}

// connect connects to the configured servers, and sets the stores. Its result is nil for a server that is not
// configured. Given both servers, it keeps the entries in memcached.
func (c *Coordinator) connect(cfg Config) (conn *redisconn.Conn, m *memcached.Store, err error) {
	if !redisconn.IsNil(cfg.Redis) {
		needs := redisconn.Needs{Component: "cacheaside", Commands: commands, ReadsManyKeys: cfg.Memcached == nil}
		conn, err = redisconn.New(cfg.Redis, cfg.Config, needs)
		if err != nil {
			return nil, nil, err
		}
		c.Store, c.BackgroundStore = store.Redis{Conn: conn}, store.Redis{Conn: conn.Background()}
		c.Servers = append(c.Servers, conn.Breaker)
	}
	if cfg.Memcached != nil {
		m, err = memcached.New(cfg.Memcached, cfg.Config)
		if err != nil {
			return nil, nil, err
		}
		c.Store, c.BackgroundStore = m, m.Background()
		c.Servers = append(c.Servers, m.Breaker)
	}
	return conn, m, nil
}

func (c *Coordinator) startInProcess() {
	c.Feed = feed.New(feed.Config{Needs: c.Needs, OnEvent: c.onEvent, Tasks: c.Tasks})
	c.Tracker = c.Feed
	c.Locks = store.None{}
	c.membership = alone{}
	c.setInvalidator(c.Feed)
}

func (c *Coordinator) startOnRedis(conn *redisconn.Conn) {
	c.heartbeat = fleet.NewHeartbeat(fleet.Config{
		Redis: conn.Background(), Needs: c.Needs, Journal: c.journal, Tasks: c.Tasks, Logger: c.logger,
	})
	c.Feed = feed.New(feed.Config{
		Redis: conn, Heartbeat: c.heartbeat, Needs: c.Needs, OnEvent: c.onEvent, Tasks: c.Tasks,
	})
	c.Tracker = c.Feed
	c.Locks = store.Redis{Conn: conn.Background()}
	c.membership = c.heartbeat
	c.InvalidationServer = breaker.Group{conn.Breaker}
	c.setInvalidator(c.Feed)
	c.Feed.Start()
	c.heartbeat.Start(duties{c.Invalidator, c.Feed, c})
}

func (c *Coordinator) startOnMemcached(s *memcached.Store) {
	member := memcached.NewMember(s, c.Prefix, c.Tasks, c.logger)
	versions := &memcached.Versions{Store: s, Prefix: c.Prefix}
	c.Tracker = versions
	c.Locks = c.BackgroundStore
	c.membership = member
	c.InvalidationServer = c.Servers
	c.setInvalidator(versions)
	member.Start(c.Invalidator)
}

func (c *Coordinator) setInvalidator(channel invalidate.Channel) {
	c.Invalidator = invalidate.New(invalidate.Config{
		Channel:   fenced{channel, c},
		Needs:     c.Needs,
		Member:    c.membership,
		Journal:   c.journal.Keep,
		Finishing: c.Finishing,
	})
}

// onEvent counts the feed's resets, and passes every event to the filters.
func (c *Coordinator) onEvent(e feed.Event) {
	if _, isReset := e.(feed.Reset); isReset {
		c.resets.Add(1)
	}
	c.filters.Hear(e)
}

// Arrive waits until this instance may trust the entries that others have cached from a database. It returns early
// if that cannot be settled for now, as during an outage. Pass "" for a database that no other instance can have
// cached.
func (c *Coordinator) Arrive(database string) { c.membership.Arrive(database) }

// Declare adds a lookup's needs to the catalog, and gives the other instances a moment to hear of them.
func (c *Coordinator) Declare(needs []depend.Need) {
	c.Needs.Want(math.MaxInt, needs...)
	if c.heartbeat != nil {
		c.heartbeat.TickUntil(func() bool { return c.Needs.Met(needs) || c.Mixed() })
		c.Feed.AwaitStart()
	}
}

// Trusted reports whether cached entries may be served. That takes all of the following:
//
//   - The server that carries the invalidations is up.
//   - This instance has no pending invalidation.
//   - Since the last outage, every other instance has been heard from or found gone, and the journal has been read.
func (c *Coordinator) Trusted() bool {
	outages, up := c.InvalidationServer.Health()
	return up && c.membership.Recovered(outages) && !c.Invalidator.Pending() && c.journal.CaughtUp(outages)
}

// Mixed reports whether caching is off because an instance of another protocol shares the prefix.
func (c *Coordinator) Mixed() bool { return c.membership.Mixed() }

// Resets counts the resets of the whole cache. It changes whenever the store may have lost its data.
func (c *Coordinator) Resets() uint32 { return c.resets.Load() }

// HasRedis reports whether the cache uses Redis, through which the instances know of each other.
func (c *Coordinator) HasRedis() bool { return c.heartbeat != nil }

// InProcess reports whether the instance shares nothing.
func (c *Coordinator) InProcess() bool { return len(c.Servers) == 0 }

// MemcachedAlone reports whether instances share a store but have no feed.
func (c *Coordinator) MemcachedAlone() bool { return c.Feed == nil }

// Filter starts the Bloom filter for the column of an AnnounceKeys need, or returns the running filter that has
// the same cfg.Key. It fills in cfg.Name, cfg.Locks and cfg.Shared. Besides cfg.Ready, a build then requires that
// the need is met and the cache is trusted.
func (c *Coordinator) Filter(need depend.Need, cfg bloom.Config) *bloom.Filter {
	wanted := cfg.Ready
	cfg.Ready = func() bool { return wanted() && c.Needs.Met([]depend.Need{need}) && c.Trusted() }
	cfg.Name, cfg.Locks = invalidate.FilterOf(need.Table, need.Column), c.Locks
	if c.heartbeat != nil {
		cfg.Shared = &bloom.Shared{Feed: c.Feed, HasPeers: c.heartbeat.HasPeers}
	}
	f, isNew := c.filters.Add(cfg)
	if isNew {
		c.Tasks.Go(func() { f.Run(c.Tasks.Context()) })
	}
	return f
}

// Close stops every goroutine, and leaves the clients open.
func (c *Coordinator) Close() {
	c.Finishing.Stop()
	c.Finishing.Wait()
	c.awaitPending()
	c.Tasks.Stop()
	c.membership.Leave()
	if c.Invalidator.Pending() && !c.journal.Usable() {
		c.logger.Error("ginshield: the cache was closed before its last invalidations could be sent; " +
			"cacheaside.InstallJournal would have kept them")
	}
	if c.Feed != nil {
		c.Feed.Interrupt()
	}
	c.Servers.Close()
	c.Tasks.Wait()
}

// awaitPending waits up to a second for the pending invalidations to be sent, in case the server has only just
// stalled and is about to come back.
func (c *Coordinator) awaitPending() {
	const patience, pause = time.Second, 5 * time.Millisecond
	deadline := time.Now().Add(patience)
	for c.Invalidator.Pending() && time.Now().Before(deadline) {
		time.Sleep(pause)
	}
}
