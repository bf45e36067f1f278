package lookup

import (
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
)

// Config is what the lookups of one cache share.
type Config struct {
	DB          *gorm.DB
	Coordinator *cache.Coordinator
	Handle      *conns.Handle
	Monitor     *monitor.Monitor
	Loads       load.Env
	MaxLoads    int
	// MaxBytes bounds the lookups' entries in memory, and MaxScopeBytes those of scopes and pages.
	MaxBytes, MaxScopeBytes int64
	// ScopesOutlastTimeout lets the loads of scopes and pages outlast LoadTimeout; see load.Source.OutlastsTimeout.
	ScopesOutlastTimeout bool
	// Keyspace goes into the names of entries and filter snapshots, so that only instances which get the same
	// answers share them.
	Keyspace func() string
	// Off is true while every read goes past the cache.
	Off *atomic.Bool
	// DryRun and VerifyHits are as in cacheaside.Options.
	DryRun, VerifyHits bool
	// InvalidateTables tells the fleet that anything in the named tables may have changed.
	InvalidateTables func(names []string) error
}

// Env holds the lookups of one cache. It is safe for concurrent use.
type Env struct {
	Config
	readers *registry
	memory  *memory
	scopes  *scopes
	history entry.History // tells an expired entry from an evicted one, for the statistics
	checks  *checks
	// pagePolicies counts the calls of NextPagePolicy.
	pagePolicies atomic.Int64
}

// NewEnv returns an Env that has no lookups yet.
func NewEnv(cfg Config) *Env {
	e := &Env{Config: cfg, readers: newRegistry(), memory: newMemory(cfg.MaxBytes, nil), checks: newChecks()}
	e.scopes = newScopes(e)
	return e
}

// Trusted reports whether entries that were loaded from the database may be served: this instance has missed no
// write, and the entries belong to the schema that it knows.
func (e *Env) Trusted() bool { return e.Coordinator.Trusted() && e.Monitor.Settled() }

// Readers returns the lookups, by their names in Stats.
func (e *Env) Readers() map[string]Reader { return e.readers.all() }

// ScopeEvictions returns how many entries that this instance has loaded were evicted to stay within MaxScopeBytes.
func (e *Env) ScopeEvictions() int64 { return e.scopes.evictions.Load() }

// Close stops the player through which scopes replay their rows.
func (e *Env) Close() { e.scopes.player.Close() }
