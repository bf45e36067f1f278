package monitor

import (
	"context"
	"database/sql"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
	"github.com/ginshield/ginshield/internal/keytext"
)

// Database is what is known of the database behind one pool. It is safe for concurrent use.
type Database struct {
	// Rows is what package rowdiff has learnt of it.
	Rows rowdiff.Database

	monitor *Monitor
	pool    gorm.ConnPool
	db      *sql.DB // nil if the pool does not tell it
	isOwn   bool

	starting sync.Once
	// firstIdentity and keyspace are set by start, if the database has answered by then.
	firstIdentity, keyspace string

	schema atomic.Pointer[dbschema.Schema]
	// The schema is out of date while these differ. They count DDL through this instance, and the like.
	altered, readAfter atomic.Uint64
	// dueAt is when a statement checks the schema itself, since nothing in the background has. Before
	// retryAt none does, since a check has failed. These and replicaUntil are in Unix milliseconds.
	dueAt, retryAt, replicaUntil atomic.Int64
	inMemory, foundContextKeys   atomic.Bool

	usage       usage
	session     session
	temporaries temporaries

	polling chan struct{} // holds a value during the work in the background
	// turn holds a value during a check, and guards the fields below.
	turn            chan struct{}
	identity        string
	databases       []string // on MySQL
	stamp           string
	movedAt, readAt time.Time
	versions        map[dbschema.Object]dbschema.Version
	unrecorded      bool // counted in Monitor.unsettled
	flushes         uint32
	warnedOfFailure bool
}

func newDatabase(m *Monitor, pool gorm.ConnPool, db *sql.DB, isOwn bool) *Database {
	d := &Database{monitor: m, pool: pool, db: db, isOwn: isOwn, turn: make(chan struct{}, 1), polling: make(chan struct{}, 1)}
	d.Rows.Dialect = m.cfg.Dialect
	return d
}

// start takes the first look at one of the handle's own databases.
func (d *Database) start() {
	d.starting.Do(func() {
		if !d.isOwn || !d.Rows.Dialect.IsKnown() {
			return
		}
		ctx, cancel := context.WithTimeout(d.monitor.cfg.Tasks.Context(), callerWait)
		defer cancel()
		d.check(ctx, true)
		d.compareConnections(ctx)
		d.turn <- struct{}{}
		if d.identity != "" && d.session.first != nil {
			d.firstIdentity, d.keyspace = d.identity, d.identity+d.session.first.Digest
		}
		<-d.turn
		if d.keyspace == "" && d == d.monitor.Main {
			d.keyspace = keytext.Random()
		}
		d.monitor.cfg.Tasks.Go(d.run)
	})
}

// Keyspace returns a text that is equal on the instances that get the same answers from this pool. If the
// database did not answer at first, that is random for the main one. It is "" for any other then, and for a replica.
func (d *Database) Keyspace() string {
	d.start()
	if d.isReplica() && d != d.monitor.Main {
		return ""
	}
	return d.keyspace
}

// Identity returns a text that is equal on the instances that reach this database, whatever their sessions are.
// It is "" if the database did not answer at first.
func (d *Database) Identity() string { return d.firstIdentity }

// Known reports whether the schema has been read.
func (d *Database) Known() bool { return d.Last() != nil }

// Last returns the schema as it was last read, or nil.
func (d *Database) Last() *dbschema.Schema { return d.schema.Load() }

// Current is Last, or nil if that is known to be out of date.
func (d *Database) Current() *dbschema.Schema {
	if d.altered.Load() != d.readAfter.Load() {
		return nil
	}
	return d.Last()
}

func (d *Database) isReplica() bool { return d.replicaUntil.Load() != 0 }

// Access says how a statement may get a connection to check the schema on.
type Access int

// The ways.
const (
	// Wait is for a statement that holds no connection.
	Wait Access = iota
	// IfFree is for one that does, and so must not wait for another.
	IfFree
	// Never is for one that may hold SQLite's lock, or that counts on the pool's only connection.
	Never
)

// Use is a statement that needs the schema.
type Use struct {
	// Names is its tables and functions, and Databases those that it may name on MySQL.
	Names, Databases []string
	Writes           bool
	Access           Access
}

// Prepare checks the schema if a statement needs that, and returns the last that was read.
// If it is out of date all the same, the next check invalidates what the statement may have missed.
func (d *Database) Prepare(ctx context.Context, use Use) *dbschema.Schema {
	d.monitor.activity.note()
	isNew := d.usage.note(use.Names, use.Writes)
	if isNew || d.Current() == nil || time.Now().UnixMilli() > d.dueAt.Load() {
		d.Check(ctx, use.Access)
	}
	if s := d.Last(); s != nil && len(s.Unread(use.Databases)) > 0 {
		d.usage.want(s.Unread(use.Databases))
		d.altered.Add(1)
		d.Check(ctx, use.Access)
	}
	return d.Last()
}

// Understand reads a SELECT by the current schema.
func (d *Database) Understand(ctx context.Context, stmt readset.Statement, access Access) *readset.Reading {
	s := d.Last()
	r := readset.Understand(stmt, s)
	use := Use{Access: access, Names: r.Sources.Tables}
	if r.Query != nil {
		use.Names = slices.Concat(use.Names, r.Query.Unknown)
		for _, table := range r.Query.Tables() {
			use.Names, use.Databases = append(use.Names, table.Name), append(use.Databases, table.Schema)
		}
	}
	if r.Outdated && d.usage.isNewDoubt(r.Refusal.Because) {
		d.Check(ctx, access)
	}
	d.Prepare(ctx, use)
	if current := d.Current(); current != s {
		r = readset.Understand(stmt, current)
		if s == nil && current != nil { // its names have not been noted
			return d.Understand(ctx, stmt, access)
		}
	}
	if d.isReplica() && r.Refusal.Obstacle == "" {
		r.Refusal = readset.Finding{Obstacle: readset.Replica, Because: "the database is a replica"}
	}
	return r
}

// Altered follows DDL through this instance, on some tables. Programs is as in sqlscan.Write.
func (d *Database) Altered(tables []string, programs bool) {
	d.usage.altered(tables, programs)
	d.altered.Add(1)
}

// Lookup returns the current schema, for some names that the program has given. It is nil if that is not known.
func (d *Database) Lookup(databases []string) *dbschema.Schema {
	d.Check(context.Background(), IfFree)
	d.Prepare(context.Background(), Use{Databases: databases, Access: IfFree})
	return d.Current()
}
