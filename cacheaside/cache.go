// Package cacheaside caches typed lookups over GORM, and invalidates them from
// GORM's own writes.
//
// Once a write through the *gorm.DB has committed and returned, no Get that
// starts later, on any instance, returns the older value or misses the new
// row. Writes that bypass it show after the TTL, or after Invalidate.
// docs/consistency.md has the guarantees in full, with their limits.
package cacheaside

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/coherence"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn"
)

var (
	// ErrOverloaded is returned for a miss that got no turn to load within
	// Options.LoadWait. The database was not asked. Answer it with 503.
	ErrOverloaded = errors.New("cacheaside: too many loads are waiting")

	errClosed = errors.New("cacheaside: the cache is closed")
)

// Cache is the connection between one *gorm.DB and its lookups. It is safe for
// concurrent use.
type Cache struct {
	db          *gorm.DB
	opts        Options
	keeper      *coherence.Keeper
	plugin      *gormwatch.Plugin
	slots       *slots
	stopMetrics func() error
	closing     sync.Once

	mu      sync.Mutex // guards lookups
	lookups map[string]anyLookup
}

// anyLookup is a Lookup of any type.
type anyLookup interface {
	Stats() LookupStats
	ready() bool
	close()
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
		return nil, errors.New("the *gorm.DB is nil")
	}
	cfg, cfgErr := redisconn.Config{Prefix: opts.Prefix, Budget: opts.Budget, Logger: opts.Logger}.Resolve()
	opts, err := opts.resolve()
	if err = errors.Join(err, cfgErr, db.Error); err != nil {
		return nil, err
	}
	c := &Cache{opts: opts, slots: newSlots(opts.MaxLoads), lookups: map[string]anyLookup{}}
	if c.keeper, err = coherence.New(cfg, rdb, opts.Memcached, opts.MaxBytes); err != nil {
		return nil, err
	}
	if c.plugin, err = gormwatch.Attach(db, c.keeper); err != nil {
		c.keeper.Close()
		return nil, err
	}
	c.db = db.Session(&gorm.Session{NewDB: true, Context: context.Background()})
	if c.stopMetrics, err = metrics.Register(opts.MeterProvider, c.metrics()...); err != nil {
		c.plugin.Detach()
		c.keeper.Close()
		return nil, err
	}
	return c, nil
}

// Ready waits until every lookup caches and every filter is built. Lookups
// give right answers before that too; they only protect less. While Redis or
// memcached is unavailable there is nothing to wait for, and it returns nil.
func (c *Cache) Ready(ctx context.Context) error {
	for !c.ready() {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-c.keeper.Life.Done():
			return errClosed
		case <-time.After(5 * time.Millisecond):
		}
	}
	return nil
}

func (c *Cache) ready() bool {
	if !c.keeper.Connected() {
		return c.keeper.Life.Err() == nil
	}
	for _, l := range c.allLookups() {
		if !l.ready() {
			return false
		}
	}
	return c.keeper.Trusted()
}

// register numbers a name that repeats, if it may.
func (c *Cache) register(l anyLookup, name string, mayRepeat bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	unique := name
	for n := 2; c.lookups[unique] != nil; n++ {
		if !mayRepeat {
			return errors.New("the name is taken")
		}
		unique = fmt.Sprintf("%s#%d", name, n)
	}
	c.lookups[unique] = l
	return nil
}

func (c *Cache) allLookups() map[string]anyLookup {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.lookups)
}

// Close cancels loads and stops the Cache's goroutines. It leaves the database
// and the clients open. Call it after the last write: later ones invalidate nothing.
func (c *Cache) Close() (err error) {
	c.closing.Do(func() {
		c.plugin.Detach()
		c.keeper.Close()
		for _, l := range c.allLookups() {
			l.close()
		}
		err = c.stopMetrics()
	})
	return err
}
