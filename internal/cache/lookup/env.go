// Package lookup is the cache's read path. Every kind of read is a Lookup underneath, and
// takes the same steps: memory, the filter, and then package load. They are in read.go.
//
// What tells one kind from another is its Source.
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
	// PatientScopes is load.Source's Patient, for scopes and pages.
	PatientScopes bool
	// Keyspace goes into the names of entries and filter snapshots, so that only instances which get the same
	// answers share them.
	Keyspace func() string
	// Off is true while every read goes past the cache.
	Off *atomic.Bool
	// DryRun and VerifyHits are as in cacheaside.Options.
	DryRun, VerifyHits bool
	// InvalidateTables reports that anything in them may have changed.
	InvalidateTables func(names []string) error
}

// Env holds the lookups of one cache. It is safe for concurrent use.
type Env struct {
	Config
	readers *registry
	memory  *memory
	scopes  *scopes
	history entry.History
	checks  *checks
	// pagePolicies counts those that have been made.
	pagePolicies atomic.Int64
}

// NewEnv returns one that has no lookups.
func NewEnv(cfg Config) *Env {
	e := &Env{Config: cfg, readers: newRegistry(), memory: newMemory(cfg.MaxBytes, nil), checks: newChecks()}
	e.scopes = newScopes(e)
	return e
}

// Trusted reports whether entries from the database may be believed.
func (e *Env) Trusted() bool { return e.Coordinator.Trusted() && e.Monitor.Settled() }

// Readers returns the lookups, by their names in Stats.
func (e *Env) Readers() map[string]Reader { return e.readers.all() }

// ScopeEvictions counts the entries that have been removed for the sake of MaxScopeBytes.
func (e *Env) ScopeEvictions() int64 { return e.scopes.evictions.Load() }

// Close stops what scopes have started.
func (e *Env) Close() { e.scopes.player.Close() }
