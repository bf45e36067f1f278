// Package cacheaside caches GORM's reads, and invalidates them from GORM's own writes.
//
// [Open] attaches a [Cache] to a *gorm.DB. Nothing is cached until you ask for it, in one of three ways, each
// of which takes a [Policy]:
//   - A [Scope] caches a GORM query where it stands.
//   - A [Lookup] is a typed Get by key. [ByID], [ByColumn], [Query], [QueryMany] and [Func] make one.
//   - Package middleware/pagecache caches a route's whole response.
//
// # Guarantee
//
// Once a write through the *gorm.DB has committed and returned, no read that starts later, on any instance,
// returns the older value or misses the new row. Writes that bypass the *gorm.DB show within a second on
// tables that have been given to [InstallTriggers], and otherwise after the TTL or after [Lookup.Invalidate].
// docs/guarantees.md has the guarantees in full, with their limits.
//
// # How it works
//
// An instance is one process that has opened the cache. An entry is one cached result. The store is where
// instances share their entries: Redis or memcached.
//
//  1. A read looks for its entry in the instance's memory, asks the Bloom filter if there is one, and then
//     looks in the store.
//  2. On a miss, one caller among all instances loads the value from the database, and the others share its
//     result. The entry records the rows and columns that it depends on.
//  3. A GORM plugin sees each write, and publishes what it changes on a Redis stream that every instance
//     follows.
//  4. An entry is served only if nothing that it depends on has changed since its load began.
//
// While Redis is unavailable, reads go to the database, within the bound of Options.MaxLoads.
//
// This package holds the options, declarations and stats. To read the source, start in cache.go, and follow a
// read into internal/cache/lookup and a write into internal/gormwatch.
package cacheaside

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/journal"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn"
)

// ErrOverloaded is returned for a miss that got no load slot within Options.LoadWait. It is also returned
// when a lookup with a Bloom filter is asked for too many spellings of one text key, such as in other letter
// cases. In both cases the database was not asked. Answer it with 503.
var ErrOverloaded = load.ErrOverloaded

// ErrWrongHit is returned under Options.VerifyHits for a cached answer that the database contradicts. Most
// likely something has written to the answer's tables without the cache seeing it.
var ErrWrongHit = lookup.ErrWrongHit

var errNilDB = errors.New("the *gorm.DB is nil")

// Cache watches the writes of one *gorm.DB, and holds the lookups and scopes that are declared on it. It is
// safe for concurrent use.
type Cache struct {
	db          *gorm.DB
	coordinator *cache.Coordinator
	plugin      *gormwatch.Plugin
	journal     *journal.Journal
	monitor     *monitor.Monitor
	lookups     *lookup.Env
	off         atomic.Bool
	// driverOptions holds the options of the connection string that change an answer without showing in the
	// database session.
	driverOptions string
	stopMetrics   func() error
	closing       sync.Once
}

// Open returns a cache for db. From now until Close, every write through db invalidates the entries that it
// changes. Entries are shared through rdb or Options.Memcached; if both are nil, the cache lives in this
// process alone. Open succeeds while Redis is down, and starts to use Redis when it is back.
//
// Call Open at start-up, before migrations and before db is in use, on the handle that gorm.Open returned.
// Every program that writes to the database must call it, with the same Redis and prefix. A program that only
// writes needs nothing more.
//
// If the other instances have all ended without Close in the last few seconds, Open waits 2 seconds to hear from
// them, since a live one would spare the cache from being invalidated.
func Open(db *gorm.DB, rdb redis.UniversalClient, opts Options) (*Cache, error) {
	c, err := open(db, rdb, opts)
	if err != nil {
		return nil, fmt.Errorf("cacheaside: %w", err)
	}
	return c, nil
}

func open(db *gorm.DB, rdb redis.UniversalClient, opts Options) (*Cache, error) {
	if db == nil {
		return nil, errNilDB
	}
	cfg, cfgErr := redisconn.Config{Prefix: opts.Prefix, Budget: opts.Budget, Logger: opts.Logger}.Resolve()
	scopesOutlastTimeout := opts.LoadTimeout == 0 // only the default may be outlasted; see Options.LoadTimeout
	opts, err := opts.resolve(!redisconn.IsNil(rdb) || opts.Memcached != nil)
	err = errors.Join(err, cfgErr, db.Error)
	if err != nil {
		return nil, err
	}
	pool, sqlDB, err := gormwatch.Check(db) // without a *sql.DB there is no journal
	if err != nil {
		return nil, err
	}
	dialect := sqlscan.Dialect(db.Name())
	c := &Cache{journal: journal.Open(sqlDB, dialect, cfg.Logger), driverOptions: driverOptions(db)}
	c.coordinator, err = cache.New(cache.Config{Config: cfg, Redis: rdb, Memcached: opts.Memcached, Journal: c.journal})
	if err != nil {
		return nil, err
	}
	coordinator := c.coordinator
	c.SetOff(opts.Off)
	c.monitor = monitor.Start(c.monitorConfig(dialect, cfg), pool, sqlDB)
	database := c.monitor.Main.Identity()
	coordinator.Arrive(database)
	c.startJournal(cfg.Prefix + ":journal:" + cmp.Or(database, keytext.Random()))
	c.plugin, err = gormwatch.Attach(db, &writepath.Cache{
		Invalidator: coordinator.Invalidator,
		Journal:     c.journal,
		Monitor:     c.monitor,
		Tasks:       coordinator.Tasks,
		Logger:      cfg.Logger,
		BeginLocks:  beginMayLock(db),
	})
	if err != nil {
		c.stop()
		return nil, err
	}
	c.db = db.Session(&gorm.Session{NewDB: true, Context: context.Background()})
	c.lookups = c.newLookups(opts, cfg.Logger, scopesOutlastTimeout)
	owner := metrics.Owner{Component: "cacheaside", Prefix: cfg.Prefix}
	c.stopMetrics, err = metrics.Register(opts.MeterProvider, owner, c.metrics()...)
	if err != nil {
		c.stop()
		return nil, err
	}
	return c, nil
}

func (c *Cache) newLookups(opts Options, logger *slog.Logger, scopesOutlastTimeout bool) *lookup.Env {
	coordinator := c.coordinator
	if coordinator.InProcess() {
		opts.MaxScopeBytes = min(opts.MaxScopeBytes, opts.MaxBytes)
	}
	return lookup.NewEnv(lookup.Config{
		DB:                   c.db,
		Coordinator:          coordinator,
		Handle:               c.plugin.Handle,
		Monitor:              c.monitor,
		Keyspace:             c.keyspace,
		Off:                  &c.off,
		DryRun:               opts.DryRun,
		VerifyHits:           opts.VerifyHits,
		InvalidateTables:     c.invalidateNamed,
		MaxLoads:             opts.MaxLoads,
		MaxBytes:             opts.MaxBytes,
		MaxScopeBytes:        opts.MaxScopeBytes,
		ScopesOutlastTimeout: scopesOutlastTimeout,
		Loads: load.Env{
			Store:           coordinator.Store,
			BackgroundStore: coordinator.BackgroundStore,
			Slots:           load.NewSlots(opts.MaxLoads),
			Tasks:           coordinator.Tasks,
			Finishing:       coordinator.Finishing,
			LoadWait:        opts.LoadWait,
			LoadTimeout:     opts.LoadTimeout,
			LockTTL:         opts.LockTTL,
			MaxValueBytes:   opts.MaxValueBytes,
			Logger:          logger,
		},
	})
}

// stop ends what open has started. It also cleans up after an open that has failed halfway.
func (c *Cache) stop() {
	if c.plugin != nil {
		c.plugin.Detach()
	}
	c.coordinator.Close()
	c.journal.Close()
	if c.lookups != nil {
		c.lookups.Close()
	}
}

// Ready waits until every lookup caches and every filter is built. Calling it is optional: lookups give right
// answers before then too, and only protect the database less. It returns an error if ctx ends or the cache
// is closed first.
//
// While nothing can be cached, as when the cache is off or Redis is unavailable, there is nothing to wait
// for, and Ready returns nil.
func (c *Cache) Ready(ctx context.Context) error {
	if c.coordinator.HasRedis() && c.coordinator.Trusted() {
		c.coordinator.Feed.CatchUp() // the feed may hold a reset, after which a filter must be built again
	}
	for !c.ready() {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-c.coordinator.Tasks.Context().Done():
			return load.ErrClosed
		case <-time.After(5 * time.Millisecond):
		}
	}
	return nil
}

// ready reports whether Ready has nothing left to wait for.
func (c *Cache) ready() bool {
	_, up := c.coordinator.Servers.Health()
	stopped := c.off.Load() || c.lookups.DryRun || c.monitor.Closed()
	canCache := up && !stopped && !c.coordinator.Mixed() && c.monitor.Main.Known() && c.monitor.Uniform()
	if !canCache {
		return !c.coordinator.Tasks.Stopped()
	}
	for _, rd := range c.lookups.Readers() {
		if !rd.Ready() {
			return false
		}
	}
	return c.lookups.Trusted()
}

// Close cancels the running loads and stops the Cache's goroutines. It waits up to a second for invalidations
// that Redis has not taken yet. It leaves the database and the clients open, and may be called more than
// once.
//
// Call Close after the last write, since the cache does not see later ones. A short job should call it too,
// or the other instances must assume that the job has crashed.
func (c *Cache) Close() (err error) {
	c.closing.Do(func() {
		c.stop()
		err = c.stopMetrics()
	})
	return err
}
