package readpath

import (
	"context"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
)

// Load marks a context as a cache load's. Its queries go to the primary database.
// A Query's are recorded. Any other load may read only the tables whose writes
// invalidate its result, or that would be cached past another table's next write.
type Load struct {
	// Owner stands for the cache that the load holds a slot of.
	Owner    *conns.Handle
	Tables   []string          // nil allows any
	Recorder *readset.Recorder // nil unless it is a Query's
	// SecretColumns is the policy's. A loader may not select them, though a Direct query may.
	SecretColumns readset.Columns
	// HasDependsOn is true if the program has said what the views and functions of a load without a Recorder read.
	HasDependsOn bool
	// Direct is true if its query goes straight to the pool, so that no hook or callback can ask for Running.
	Direct bool
	// Handler is nil unless the loader is a request's handler.
	Handler *Handler
	// OneKey is true if it is never for a batch, so that its first SELECT is the same each time.
	OneKey bool
	// Key is the column by whose values the load's rows are cached, if they are. A scan of it is Strict: it fails rather than run in vain.
	Key    Column
	Strict bool
	// Transcribe and OnSQL are given each SELECT, and OnModel the model of each that has one. They may be nil.
	Transcribe func(Sent)
	OnSQL      func(string)
	OnModel    func(*schema.Schema)

	// Uncacheable is set when the load has used an answer that a write might not invalidate.
	Uncacheable atomic.Bool
	// Secret is set when its answer may hold one.
	Secret atomic.Bool
	// Timed is set when its answer may change with the clock.
	Timed atomic.Bool
	// Overhead is the nanoseconds that it has spent on learning what its SELECTs depend on.
	Overhead atomic.Int64
	obstacle atomic.Pointer[readset.Obstacle]
	err      atomic.Pointer[error]
	ended    atomic.Bool

	mu       sync.Mutex         // guards the fields below
	readings []*readset.Reading // of a load that has a Key
	ordering readset.Ordering
	selects  int
	inputs   uint32
	// outcomes are those of its statements. They are kept only from Begin to End, and nil otherwise. A driver's rows
	// keep their context, and so this Load, and SQLite's have a finalizer: a cycle would never be collected.
	outcomes []func() error
}

// Column is one of a table's, in lower case.
type Column struct{ Table, Name string }

// Sent is a SELECT that a load has sent.
type Sent struct {
	SQL           string
	Args          []any
	InTransaction bool
}

// LoadKey is the context key of a Load. It is a string so that a *gin.Context can hold it too.
const LoadKey = "ginshield.load"

const loadPlugin = "ginshield:load"

// Name implements gorm.Plugin, for Session.
func (*Load) Name() string { return loadPlugin }

// Initialize implements gorm.Plugin, for Session.
func (*Load) Initialize(*gorm.DB) error { return nil }

// Session returns a handle for the load's queries. The load rides in the
// handle's list of plugins too, which outlives a change of context or session.
func (l *Load) Session(ctx context.Context, db *gorm.DB) *gorm.DB {
	tx := db.WithContext(l.In(ctx))
	tx.Plugins = maps.Clone(tx.Plugins)
	tx.Plugins[loadPlugin] = l
	return tx
}

// In returns a context that belongs to the load.
func (l *Load) In(ctx context.Context) context.Context {
	return context.WithValue(ctx, LoadKey, l) //nolint:revive,staticcheck // see LoadKey
}

// RecordsFor reports whether it is the load of a Query in this handle's cache. L may be nil.
func (l *Load) RecordsFor(h *conns.Handle) bool { return l != nil && l.Recorder != nil && l.Owner == h }

// LoadOf returns the load that ctx belongs to, if any.
func LoadOf(ctx context.Context) *Load {
	if ctx == nil {
		return nil
	}
	l, _ := ctx.Value(LoadKey).(*Load)
	return l.unlessEnded()
}

// Reads takes tables that the load reads in a way that is not recorded. It returns an error if they are not among its Tables.
func (l *Load) Reads(tables ...string) error {
	if l.declineHandler(readset.OtherPool) {
		return nil
	}
	for _, table := range tables {
		if l.Tables != nil && !slices.Contains(l.Tables, table) {
			return l.fail(fmt.Errorf("the loader reads table %q, whose writes would not invalidate it: add it, or the models that it joins, to Policy.DependsOn", table))
		}
	}
	if l.Recorder != nil {
		l.Recorder.Whole(tables, "the loader reads it through another cache")
	}
	return nil
}

// Readings returns what is known of the SELECTs of a load that has a Key.
func (l *Load) Readings() []*readset.Reading {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.readings)
}

func (l *Load) noteReading(r *readset.Reading) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.readings = append(l.readings, r)
}

// Repeatability returns the most that one of its reads has left open, and a checksum of the
// arguments that cannot have come from the database: those of its first SELECT, and any time.
func (l *Load) Repeatability() (_ readset.Ordering, inputs uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ordering, l.inputs
}

// NoteOrdering takes that of one of its reads.
func (l *Load) NoteOrdering(o readset.Ordering) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ordering = max(l.ordering, o)
}

func (l *Load) noteInputs(args []any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, arg := range args {
		if _, isTime := arg.(time.Time); isTime || l.selects == 0 && l.OneKey {
			_, text, _ := replay.CopyArgs(nil, []any{arg})
			l.inputs += crc32.ChecksumIEEE(text)
		}
	}
	l.selects++
}

// Decline keeps the load from being cached.
func (l *Load) Decline(obstacle readset.Obstacle) {
	l.obstacle.CompareAndSwap(nil, &obstacle)
	l.Uncacheable.Store(true)
}

// Obstacle returns the first that the load was declined for, or "".
func (l *Load) Obstacle() readset.Obstacle {
	if obstacle := l.obstacle.Load(); obstacle != nil {
		return *obstacle
	}
	return ""
}

func (l *Load) fail(err error) error {
	l.err.CompareAndSwap(nil, &err)
	return err
}

// Err returns the first error that the load's reads were given, which a loader may have swallowed.
func (l *Load) Err() error {
	if err := l.err.Load(); err != nil {
		return *err
	}
	return nil
}
