package cacheaside

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"go.opentelemetry.io/otel/metric"
)

// Options configures a Cache. The zero value is ready to use: a field that is left zero takes its default.
// Open returns an error for a negative value.
type Options struct {
	// Off starts the cache switched off: every read goes to the database, while writes still invalidate. Use
	// it while some instances of a rolling deploy still write without the cache. Cache.SetOff changes the
	// setting later. Default: false.
	Off bool

	// DryRun answers every read from the database, and counts in Stats what the cache would have done, so
	// that you can measure the gain first. No read shares a load, waits for a slot or is shed. A dry run
	// shares no entries between instances and builds no filter, so the real cache does somewhat better.
	// Default: false.
	DryRun bool

	// VerifyHits is for tests. It compares every hit with the database, and fails the read with ErrWrongHit
	// if the two differ, which exposes writes that the cache cannot see. Default: false.
	VerifyHits bool

	// MaxLoads is the number of loads that this instance runs at once, over all its lookups, scopes and
	// cached routes. Each running load holds one slot, and further misses wait for a free one. Keep MaxLoads
	// below the size of the connection pool, so that writes still get a connection.
	//
	// If the cache has a scope, a cached route or several lookups, the loads of one table take at most three
	// quarters of the slots, so that a locked table does not hold up the others. Each Func has MaxLoads slots
	// of its own. Default: 16.
	MaxLoads int

	// LoadWait is how long a miss waits for a free slot before it fails with ErrOverloaded. Default: 5 s.
	LoadWait time.Duration

	// LoadTimeout is how long a load may run before its context ends. If it is set, it holds for every load.
	// Default: 30 s, except that a scope's query or a cached route's handler may run longer while a caller is
	// still waiting for it.
	LoadTimeout time.Duration

	// LockTTL is the lifetime of the lock that an instance takes in the store so that no other instance loads
	// the same key. A live instance renews its locks, so this is how long a dead instance can hold up a key.
	// It must be at least 30 ms. Default: 3 s.
	LockTTL time.Duration

	// MaxValueBytes is the size of the largest encoded value or response that is cached. A larger one is
	// returned to its caller, but not stored. With Memcached, keep it below the server's item size. Default:
	// 512 KiB.
	MaxValueBytes int

	// MaxBytes bounds the memory that the entries of all lookups together take in this process. See also
	// MaxScopeBytes and Policy.NearBytes. Default: 32 MiB with Redis or memcached, and 128 MiB without them.
	MaxBytes int64

	// MaxScopeBytes bounds the memory that the entries of scopes and cached routes take in this process. Past
	// the bound, the instance removes the entries that it reads least, from the store too if it put them
	// there. So clients who vary a query's arguments cannot fill the store. Without Redis and memcached it is
	// at most MaxBytes. Default: 64 MiB.
	MaxScopeBytes int64

	// Memcached holds the entries and locks in place of Redis. If Open is given no Redis client as well,
	// instances cannot tell each other of their writes. A Policy with Bloom, Near or IgnoreColumns is then
	// refused, every hit takes a round trip, any write to a table invalidates all its queries, and every
	// program that writes must declare the lookups too. Default: none.
	Memcached *memcache.Client

	// Prefix starts every key in Redis and memcached. All programs that write to one database must use the
	// same prefix. Unrelated apps that share a Redis should use different ones, or each app's writes cost the
	// other misses. It has at most 48 letters, digits and characters of "_.:/-". Default: "ginshield".
	Prefix string

	// Budget is the longest wait for a Redis or memcached that has stopped answering. Reads then go to the
	// database until the server is back. Set it to at least one and a half round trips; the minimum is 1 ms.
	// Default: 100 ms.
	Budget time.Duration

	// Logger receives changes of state, such as an outage of Redis or a hit that was found to be wrong.
	// Default: slog.Default().
	Logger *slog.Logger

	// MeterProvider receives the counters of Stats as OpenTelemetry metrics, which docs/monitoring.md lists.
	// Default: none.
	MeterProvider metric.MeterProvider
}

// resolve fills in the defaults and validates the result. hasStore is true with Redis or memcached.
func (o Options) resolve(hasStore bool) (Options, error) {
	o.MaxLoads = cmp.Or(o.MaxLoads, 16)
	o.LoadWait = cmp.Or(o.LoadWait, 5*time.Second)
	o.LoadTimeout = cmp.Or(o.LoadTimeout, 30*time.Second)
	o.LockTTL = cmp.Or(o.LockTTL, 3*time.Second)
	o.MaxValueBytes = cmp.Or(o.MaxValueBytes, 512<<10)
	if hasStore {
		o.MaxBytes = cmp.Or(o.MaxBytes, 32<<20)
	}
	o.MaxBytes = cmp.Or(o.MaxBytes, 128<<20)
	o.MaxScopeBytes = cmp.Or(o.MaxScopeBytes, 64<<20)
	switch {
	case o.MaxScopeBytes < 0:
		return o, fmt.Errorf("option MaxScopeBytes %d: must not be negative", o.MaxScopeBytes)
	case o.MaxLoads < 0 || o.MaxValueBytes < 0 || o.MaxBytes < 0:
		return o, fmt.Errorf("options MaxLoads %d, MaxValueBytes %d and MaxBytes %d: must not be negative",
			o.MaxLoads, o.MaxValueBytes, o.MaxBytes)
	case o.LoadWait < 0 || o.LoadTimeout < 0:
		return o, fmt.Errorf("options LoadWait %v and LoadTimeout %v: must not be negative", o.LoadWait, o.LoadTimeout)
	case o.LockTTL < 30*time.Millisecond:
		return o, fmt.Errorf("option LockTTL %v: must be at least 30ms", o.LockTTL)
	}
	return o, nil
}
