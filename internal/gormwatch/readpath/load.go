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

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
)

// Load is one run of a loader, and collects what its statements mean for the result. It travels in the loader's
// context and handle, and its queries go to the primary database.
//
// The load of a Query has a Recorder, which learns what the SELECTs depend on. Any other load may read only its
// Tables, whose writes invalidate its result. If it read another table, the result would stay cached past that
// table's next write.
type Load struct {
	// Owner identifies the cache in which the load holds a slot.
	Owner    *conns.Handle
	Tables   []string          // the tables that the load may read; nil allows any
	Recorder *readset.Recorder // nil unless the load learns its dependencies from its SELECTs, as a Query's does
	// SecretColumns is Policy.SecretColumns. A loader may not select them, though a Direct load or a handler may.
	SecretColumns readset.Columns
	// HasDependsOn is true if the program has declared what the views and functions of a load without a Recorder read.
	HasDependsOn bool
	// Direct is true if the load's query goes straight to the pool, as a scope's does. No hook or callback runs
	// then, so Running need not be able to find the load.
	Direct bool
	// Handler is nil unless the loader is a request's handler.
	Handler *Handler
	// OneKey is true if the lookup never loads a batch, so that the first SELECT for a key is the same each time.
	OneKey bool
	// Key is the column by whose values the load's rows are cached, if they are.
	Key Column
	// Strict makes a query that cannot be cached fail with a DeclinedError rather than run in vain. The scan that
	// builds a filter of Key sets it.
	Strict bool
	// Transcribe and OnSQL are called with each SELECT, and OnModel with its model if it has one. Each may be nil.
	Transcribe func(Sent)
	OnSQL      func(string)
	OnModel    func(*schema.Schema)

	// Uncacheable is set when the load has used an answer that a write might not invalidate.
	Uncacheable atomic.Bool
	// Secret is set when the load's result may hold a secret, such as a password's hash.
	Secret atomic.Bool
	// Timed is set when the load's result may change with the clock.
	Timed atomic.Bool
	// Overhead is the nanoseconds that the load has spent on learning what its SELECTs depend on.
	Overhead atomic.Int64
	obstacle atomic.Pointer[readset.Obstacle] // the first reason for Decline
	err      atomic.Pointer[error]            // the first error of fail
	ended    atomic.Bool

	mu       sync.Mutex         // guards the fields below
	readings []*readset.Reading // see Readings
	ordering readset.Ordering   // see Repeatability
	inputs   uint32             // see Repeatability
	selects  int                // how many SELECTs noteInputs has seen
	// outcomes tell how each statement has ended. They are kept only from Begin to End, and are nil otherwise. They
	// refer to a driver's rows, which keep their context and so this Load. SQLite's rows have a finalizer, so that
	// cycle would never be collected.
	outcomes []func() error
}

// Column names a column and its table, in lower case.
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

// Session returns a handle for the load's queries. The load is stored both in the context and in a copy of the
// handle's plugins, since those survive when the loader changes the context or starts a new session.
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

// RecordsFor reports whether the load has a Recorder, and belongs to the cache of h. The load may be nil.
func (l *Load) RecordsFor(h *conns.Handle) bool {
	return l != nil && l.Recorder != nil && l.Owner == h
}

// LoadOf returns the load that ctx belongs to, or nil if there is none or it has ended.
func LoadOf(ctx context.Context) *Load {
	if ctx == nil {
		return nil
	}
	l, _ := ctx.Value(LoadKey).(*Load)
	return l.unlessEnded()
}

// Reads notes that the load reads some tables in a way that its Recorder does not see, so that it depends on them
// in full. It returns an error if one of them is not among the load's Tables. A handler's load is declined instead.
func (l *Load) Reads(tables ...string) error {
	if l.Handler != nil {
		l.Decline(readset.OtherPool)
		return nil
	}
	for _, table := range tables {
		if l.Tables != nil && !slices.Contains(l.Tables, table) {
			return l.fail(fmt.Errorf("the loader reads table %q, whose writes would not invalidate it: "+
				"add it, or the models that it joins, to Policy.DependsOn", table))
		}
	}
	if l.Recorder != nil {
		l.Recorder.Whole(tables, "the loader reads it through another cache")
	}
	return nil
}

// Readings returns the analysis of each SELECT that the load has sent, other than those given to its Recorder. A
// lookup by Key learns from them which columns matter.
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

// Repeatability tells whether a second load can be expected to give the same result. It returns the loosest
// Ordering among the load's reads, and a checksum of the arguments that cannot have come from the database: those
// of the first SELECT, and every time.Time.
func (l *Load) Repeatability() (_ readset.Ordering, inputs uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ordering, l.inputs
}

// NoteOrdering records the Ordering of one of the load's reads.
func (l *Load) NoteOrdering(o readset.Ordering) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ordering = max(l.ordering, o)
}

// noteInputs adds a SELECT's arguments to the checksum that Repeatability returns.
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

// Decline keeps the load's result from being cached, and records why.
func (l *Load) Decline(obstacle readset.Obstacle) {
	l.obstacle.CompareAndSwap(nil, &obstacle)
	l.Uncacheable.Store(true)
}

// Obstacle returns the first reason for which the load was declined, or "".
func (l *Load) Obstacle() readset.Obstacle {
	if obstacle := l.obstacle.Load(); obstacle != nil {
		return *obstacle
	}
	return ""
}

// fail returns err, and keeps it for Err unless there has been an earlier one.
func (l *Load) fail(err error) error {
	l.err.CompareAndSwap(nil, &err)
	return err
}

// Err returns the first error that this package has given one of the load's reads, such as for a table that is not
// declared. The loader may have swallowed that error.
func (l *Load) Err() error {
	if err := l.err.Load(); err != nil {
		return *err
	}
	return nil
}
