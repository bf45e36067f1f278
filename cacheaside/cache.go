// Package cacheaside caches GORM's reads, and invalidates them from GORM's own
// writes. A Scope caches a query where it stands, and a Lookup gives a typed Get.
//
// Once a write through the *gorm.DB has committed and returned, no read that
// starts later, on any instance, returns the older value or misses the new
// row. Writes that bypass it show within a second on tables that have been given
// to InstallTriggers, and otherwise after the TTL or after Invalidate.
// docs/guarantees.md has the guarantees in full, with their limits.
package cacheaside

import (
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
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/journal"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn"
)

// ErrOverloaded is returned for a miss that got no turn to load within
// Options.LoadWait, or that is one of too many spellings of a key. The database
// was not asked. Answer it with 503.
var ErrOverloaded = load.ErrOverloaded

const identifyWait = 2 * time.Second

var errNilDB = errors.New("the *gorm.DB is nil")

// Cache is the connection between one *gorm.DB and its lookups. It is safe for
// concurrent use.
type Cache struct {
	db          *gorm.DB
	coordinator *cache.Coordinator
	plugin      *gormwatch.Plugin
	journal     *journal.Journal
	loads       *load.Env
	readers     *registry
	scopes      *scopes
	history     entry.History
	checks      chan struct{} // holds a value for each sampled check in progress
	off         atomic.Bool
	maxLoads    int
	stopMetrics func() error
	closing     sync.Once
}

// Open makes every write through db invalidate, from now until Close. A
// process that only writes needs nothing more. The cache lives in rdb, or in
// process if rdb is nil. Open succeeds while Redis is down, and picks it up later.
//
// Call it at start-up, before db is in use, on the handle that gorm.Open returned.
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
	opts, err := opts.resolve()
	if err = errors.Join(err, cfgErr, db.Error); err != nil {
		return nil, err
	}
	pool, _ := db.DB() // nil if it is not database/sql's, and then there is no journal
	c := &Cache{journal: journal.Open(pool, sqlscan.Dialect(db.Name()), cfg.Logger), readers: newRegistry(), maxLoads: opts.MaxLoads}
	var database string
	if !redisconn.IsNil(rdb) || opts.Memcached != nil {
		database = identify(db, cfg.Logger)
	}
	c.coordinator, err = cache.New(cache.Config{Config: cfg, Redis: rdb, Memcached: opts.Memcached, MaxBytes: opts.MaxBytes, Journal: c.journal, Database: database})
	if err != nil {
		return nil, err
	}
	coordinator := c.coordinator
	c.loads = &load.Env{
		Store: coordinator.Store, Trusted: coordinator.Heartbeat.Trusted, Slots: load.NewSlots(opts.MaxLoads),
		HeadKey: coordinator.Feed.HeadKey(), Tasks: coordinator.Tasks, Logger: cfg.Logger,
		LoadWait: opts.LoadWait, LoadTimeout: opts.LoadTimeout, LockTTL: opts.LockTTL, MaxValueBytes: opts.MaxValueBytes,
	}
	c.scopes, c.checks = newScopes(c.loads, opts.MaxScopeBytes), make(chan struct{}, maxChecks)
	c.SetOff(opts.Off)
	c.startJournal(cfg.Prefix + ":journal:" + database)
	c.plugin, err = gormwatch.Attach(db, &gormwatch.Cache{Invalidator: coordinator.Invalidator, Journal: c.journal, Tasks: coordinator.Tasks, Logger: cfg.Logger})
	if err != nil {
		c.stop()
		return nil, err
	}
	c.db = db.Session(&gorm.Session{NewDB: true, Context: context.Background()})
	if c.stopMetrics, err = metrics.Register(opts.MeterProvider, metrics.Owner{Component: "cacheaside", Prefix: cfg.Prefix}, c.metrics()...); err != nil {
		c.stop()
		return nil, err
	}
	return c, nil
}

func identify(db *gorm.DB, logger *slog.Logger) string {
	ctx, cancel := context.WithTimeout(context.Background(), identifyWait)
	defer cancel()
	identity, err := dbschema.Identity(ctx, db)
	if err != nil {
		logger.Warn("ginshield: the database did not say which it is, so this instance shares invalidations with the others, but no entries", "error", err)
	}
	return identity
}

func (c *Cache) stop() {
	if c.plugin != nil {
		c.plugin.Detach()
	}
	c.coordinator.Close()
	c.journal.Close()
	c.scopes.close()
}

// Ready waits until every lookup caches and every filter is built. Lookups
// give right answers before that too; they only protect less. While the cache is
// off, Redis or memcached is unavailable, or an instance of another release is
// running, there is nothing to wait for, and it returns nil.
func (c *Cache) Ready(ctx context.Context) error {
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

func (c *Cache) ready() bool {
	if _, up := c.coordinator.Servers().Health(); !up || c.off.Load() || c.coordinator.Heartbeat.Mixed() {
		return !c.coordinator.Tasks.Stopped()
	}
	for _, rd := range c.readers.all() {
		if !rd.ready() {
			return false
		}
	}
	return c.coordinator.Heartbeat.Trusted()
}

// Close cancels loads and stops the Cache's goroutines. It leaves the database
// and the clients open. Call it after the last write: later ones count as another program's.
func (c *Cache) Close() (err error) {
	c.closing.Do(func() {
		c.stop()
		err = c.stopMetrics()
	})
	return err
}
