package cacheaside

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"go.opentelemetry.io/otel/metric"
)

// Options configures a Cache. The zero value is ready to use.
type Options struct {
	// Off starts the cache switched off; see Cache.SetOff. Default: false.
	Off bool

	// DryRun answers every read from the database, and counts in Stats what the cache
	// would have done. Default: false.
	DryRun bool

	// VerifyHits is for tests. It compares every hit with the database, and fails the
	// read with ErrWrongHit if they differ. Default: false.
	VerifyHits bool

	// MaxLoads bounds the loads that this instance runs at once, over all
	// lookups. If there are several, the loads of one table take at most three quarters. Default: 16.
	MaxLoads int

	// LoadWait is how long a miss waits for its turn before it fails with
	// ErrOverloaded. Default: 5 s.
	LoadWait time.Duration

	// LoadTimeout ends a load's context. Default: 30 s, but a scope's query or a cached
	// route's handler then goes on for as long as the context of a caller who waits for it.
	LoadTimeout time.Duration

	// LockTTL is how long a dead instance's lock holds up a key. A live
	// instance renews its locks. Default: 3 s.
	LockTTL time.Duration

	// MaxValueBytes is the largest encoded value that is cached. A larger one is
	// served all the same. Default: 512 KiB.
	MaxValueBytes int

	// MaxBytes bounds the lookups' entries in this process's memory. Default: 32 MiB
	// in front of Redis or memcached, and 128 MiB without them.
	MaxBytes int64

	// MaxScopeBytes bounds what this instance's scopes and cached responses keep in memory, and so
	// what they keep in the store. Past it, the entries that are read least are removed. Default: 64 MiB.
	MaxScopeBytes int64

	// Memcached holds entries and locks in place of Redis. Filters and near
	// caches need Redis as well. Default: none.
	Memcached *memcache.Client

	// Prefix starts every key. Apps that share a Redis should have different
	// prefixes, or each one's writes cost the other misses. Default: "ginshield".
	Prefix string

	// Budget is the longest wait for a server that has stopped answering. Default: 100 ms.
	Budget time.Duration

	// Logger receives changes of state. Default: slog.Default().
	Logger *slog.Logger

	// MeterProvider receives metrics. Default: none.
	MeterProvider metric.MeterProvider
}

// resolve fills in the defaults. Shared is true if there is a store behind memory.
func (o Options) resolve(shared bool) (Options, error) {
	o.MaxLoads = cmp.Or(o.MaxLoads, 16)
	o.LoadWait = cmp.Or(o.LoadWait, 5*time.Second)
	o.LoadTimeout = cmp.Or(o.LoadTimeout, 30*time.Second)
	o.LockTTL = cmp.Or(o.LockTTL, 3*time.Second)
	o.MaxValueBytes = cmp.Or(o.MaxValueBytes, 512<<10)
	if shared {
		o.MaxBytes = cmp.Or(o.MaxBytes, 32<<20)
	}
	o.MaxBytes = cmp.Or(o.MaxBytes, 128<<20)
	o.MaxScopeBytes = cmp.Or(o.MaxScopeBytes, 64<<20)
	switch {
	case o.MaxScopeBytes < 0:
		return o, fmt.Errorf("option MaxScopeBytes %d: must not be negative", o.MaxScopeBytes)
	case o.MaxLoads < 0 || o.MaxValueBytes < 0 || o.MaxBytes < 0:
		return o, fmt.Errorf("options MaxLoads %d, MaxValueBytes %d and MaxBytes %d: must not be negative", o.MaxLoads, o.MaxValueBytes, o.MaxBytes)
	case o.LoadWait < 0 || o.LoadTimeout < 0:
		return o, fmt.Errorf("options LoadWait %v and LoadTimeout %v: must not be negative", o.LoadWait, o.LoadTimeout)
	case o.LockTTL < 30*time.Millisecond:
		return o, fmt.Errorf("option LockTTL %v: must be at least 30ms", o.LockTTL)
	}
	return o, nil
}
