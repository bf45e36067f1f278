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

// ErrOverloaded is returned for a miss that got no turn to load within
// Options.LoadWait, or that is one of too many spellings of a key. The database
// was not asked. Answer it with 503.
var ErrOverloaded = load.ErrOverloaded

// ErrWrongHit is returned under Options.VerifyHits for a cached answer that the database contradicts.
// Most likely something has written to its tables without the cache seeing it.
var ErrWrongHit = lookup.ErrWrongHit

var errNilDB = errors.New("the *gorm.DB is nil")

// Cache is the connection between one *gorm.DB and its lookups. It is safe for
// concurrent use.
type Cache struct {
	db          *gorm.DB
	coordinator *cache.Coordinator
	plugin      *gormwatch.Plugin
	journal     *journal.Journal
	monitor     *monitor.Monitor
	lookups     *lookup.Env
	off         atomic.Bool
	// driverOptions is what of the connection string shapes an answer, though the database cannot tell.
	driverOptions string
	stopMetrics   func() error
	closing       sync.Once
}

// Open makes every write through db invalidate, from now until Close. A
// process that only writes needs nothing more. The cache lives in rdb, or in
// process if rdb is nil. Open succeeds while Redis is down, and picks it up later.
//
// Call it at start-up, before migrations and before db is in use, on the handle that gorm.Open returned.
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
	patientScopes := opts.LoadTimeout == 0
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
		Invalidator: coordinator.Invalidator, Journal: c.journal, Monitor: c.monitor, Tasks: coordinator.Tasks, Logger: cfg.Logger,
		BeginLocks: beginMayLock(db),
	})
	if err != nil {
		c.stop()
		return nil, err
	}
	c.db = db.Session(&gorm.Session{NewDB: true, Context: context.Background()})
	c.lookups = c.newLookups(opts, cfg.Logger, patientScopes)
	c.stopMetrics, err = metrics.Register(opts.MeterProvider, metrics.Owner{Component: "cacheaside", Prefix: cfg.Prefix}, c.metrics()...)
	if err != nil {
		c.stop()
		return nil, err
	}
	return c, nil
}

func (c *Cache) newLookups(opts Options, logger *slog.Logger, patientScopes bool) *lookup.Env {
	coordinator := c.coordinator
	if coordinator.InProcess() {
		opts.MaxScopeBytes = min(opts.MaxScopeBytes, opts.MaxBytes)
	}
	return lookup.NewEnv(lookup.Config{
		DB: c.db, Coordinator: coordinator, Handle: c.plugin.Handle, Monitor: c.monitor, Keyspace: c.keyspace, Off: &c.off,
		DryRun: opts.DryRun, VerifyHits: opts.VerifyHits, InvalidateTables: c.invalidateNamed,
		MaxLoads: opts.MaxLoads, MaxBytes: opts.MaxBytes, MaxScopeBytes: opts.MaxScopeBytes, PatientScopes: patientScopes,
		Loads: load.Env{
			Store: coordinator.Store, BackgroundStore: coordinator.BackgroundStore,
			Slots: load.NewSlots(opts.MaxLoads), Tasks: coordinator.Tasks, Finishing: coordinator.Finishing,
			LoadWait: opts.LoadWait, LoadTimeout: opts.LoadTimeout, LockTTL: opts.LockTTL, MaxValueBytes: opts.MaxValueBytes,
			Logger: logger,
		},
	})
}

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

// Ready waits until every lookup caches and every filter is built. Lookups
// give right answers before that too; they only protect less. While nothing can
// be cached, as when the cache is off or Redis is unavailable, there is nothing to
// wait for, and it returns nil.
func (c *Cache) Ready(ctx context.Context) error {
	if c.coordinator.HasRedis() && c.coordinator.Trusted() {
		c.coordinator.Feed.CatchUp() // a filter may be about to hear of its reset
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

func (c *Cache) ready() bool {
	_, up := c.coordinator.Servers.Health()
	stopped := c.off.Load() || c.lookups.DryRun || c.monitor.Closed()
	if !up || stopped || c.coordinator.Mixed() || !c.monitor.Main.Known() || !c.monitor.Uniform() {
		return !c.coordinator.Tasks.Stopped()
	}
	for _, rd := range c.lookups.Readers() {
		if !rd.Ready() {
			return false
		}
	}
	return c.lookups.Trusted()
}

// Close cancels loads and stops the Cache's goroutines. It leaves the database
// and the clients open. Call it after the last write: later ones count as another program's.
// It waits up to a second for invalidations that Redis has not taken yet.
func (c *Cache) Close() (err error) {
	c.closing.Do(func() {
		c.stop()
		err = c.stopMetrics()
	})
	return err
}
