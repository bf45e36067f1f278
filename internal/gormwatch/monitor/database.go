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
	// Rows is what package rowdiff has learnt about the database.
	Rows rowdiff.Database

	monitor *Monitor
	pool    gorm.ConnPool
	db      *sql.DB // nil if the pool does not expose its *sql.DB
	isOwn   bool    // the pool is the handle's, or one of its resolver's

	starting sync.Once
	// firstIdentity and keyspace are set by start, if the database has answered by then.
	firstIdentity, keyspace string

	schema atomic.Pointer[dbschema.Schema]
	// altered counts the events that outdate the schema, such as DDL through this instance. readAfter is the count
	// at the start of the last successful read. The schema is out of date while the two differ.
	altered, readAfter atomic.Uint64
	// These are times in Unix milliseconds. After dueAt a statement checks the schema itself, since no background
	// check has. Before retryAt no statement does, since a check has failed. The pool counts as a replica's until a
	// check after replicaUntil finds otherwise, and sets it to 0.
	dueAt, retryAt, replicaUntil atomic.Int64
	inMemory, foundContextKeys   atomic.Bool

	usage       usage
	session     session
	temporaries temporaries

	polling chan struct{} // holds a value during a background check, so that Pause can wait for it
	// turn is a lock that can be waited for with a context. It holds a value during a check, and guards the fields
	// below.
	turn            chan struct{}
	identity        string
	databases       []string // on MySQL, the databases whose schemas are read
	stamp           string
	movedAt, readAt time.Time // when the stamp last changed, and when the schema was last read
	versions        map[dbschema.Object]dbschema.Version
	unrecorded      bool   // the first schema has yet to be compared with the record; see Monitor.unsettled
	flushes         uint32 // Config.Flushes when the record was last known to be in the store
	warnedOfFailure bool
}

func newDatabase(m *Monitor, pool gorm.ConnPool, db *sql.DB, isOwn bool) *Database {
	d := &Database{
		monitor: m, pool: pool, db: db, isOwn: isOwn,
		turn: make(chan struct{}, 1), polling: make(chan struct{}, 1),
	}
	d.Rows.Dialect = m.cfg.Dialect
	return d
}

// start makes the first check of one of the handle's own databases, and starts the background checks. Only the
// first call does anything.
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
			d.firstIdentity = d.identity
			d.keyspace = d.identity + d.session.first.Digest
		}
		<-d.turn
		if d.keyspace == "" && d == d.monitor.Main {
			d.keyspace = keytext.Random()
		}
		d.monitor.cfg.Tasks.Go(d.run)
	})
}

// Keyspace returns a text that is equal on the instances that get the same answers from this pool. If the database
// did not answer at the start, or there is no Store, the text is random for the main pool and "" for any other. It
// is also "" for a replica, unless that is the main pool.
func (d *Database) Keyspace() string {
	d.start()
	if d.isReplica() && d != d.monitor.Main {
		return ""
	}
	return d.keyspace
}

// Identity returns a text that is equal on the instances that reach this database, whatever their sessions are. It
// is "" if the database did not answer at the start, or there is no Store.
func (d *Database) Identity() string { return d.firstIdentity }

// Known reports whether the schema has been read.
func (d *Database) Known() bool { return d.Last() != nil }

// Last returns the schema as it was last read, or nil.
func (d *Database) Last() *dbschema.Schema { return d.schema.Load() }

// Current returns the schema as it was last read, or nil if that is known to be out of date.
func (d *Database) Current() *dbschema.Schema {
	if d.altered.Load() != d.readAfter.Load() {
		return nil
	}
	return d.Last()
}

func (d *Database) isReplica() bool { return d.replicaUntil.Load() != 0 }

// Access says how a statement may get a connection to check the schema on.
type Access int

// The kinds of Access.
const (
	// Wait is for a statement that holds no connection, and so may wait for one.
	Wait Access = iota
	// IfFree is for a statement that holds a connection, and so must not wait for another.
	IfFree
	// Never is for a statement that may hold SQLite's lock, or that counts on the pool's only connection.
	Never
)

// Use is a statement that needs the schema.
type Use struct {
	// Names holds the statement's tables and functions, and Databases the databases that it may name on MySQL.
	Names, Databases []string
	Writes           bool
	Access           Access
}

// Prepare returns the schema for a statement, or nil if none has been read. It checks the schema first if the
// statement has a new name, or if the schema is out of date or due for a check. If the schema that it returns is
// out of date all the same, the next check invalidates what the statement may have missed.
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

// Understand returns what a SELECT means in the current schema. It checks the schema first if the statement names
// something that a newer schema may have. It refuses any SELECT on a replica.
func (d *Database) Understand(ctx context.Context, stmt readset.Statement, access Access) *readset.Reading {
	s := d.Last()
	r := readset.Understand(stmt, s)
	use := Use{Access: access, Names: r.Sources.Tables}
	if r.Query != nil {
		use.Names = slices.Concat(use.Names, r.Query.Unknown)
		for _, table := range r.Query.Tables() {
			use.Names = append(use.Names, table.Name)
			use.Databases = append(use.Databases, table.Schema)
		}
	}
	if r.Outdated {
		isNew := d.usage.noteRefusal(r.Refusal.Because)
		if isNew {
			d.Check(ctx, access)
		}
	}
	d.Prepare(ctx, use)
	if current := d.Current(); current != s {
		r = readset.Understand(stmt, current)
		if s == nil && current != nil { // without a schema the statement was not parsed, so its names are not noted
			return d.Understand(ctx, stmt, access)
		}
	}
	if d.isReplica() && r.Refusal.Obstacle == "" {
		r.Refusal = readset.Finding{Obstacle: readset.Replica, Because: "the database is a replica"}
	}
	return r
}

// Altered marks the schema as out of date, because this instance has run DDL on some tables. programs is as in
// sqlscan.Write.
func (d *Database) Altered(tables []string, programs bool) {
	d.usage.altered(tables, programs)
	d.altered.Add(1)
}

// Lookup checks the schema and returns it, so that names from the program's configuration can be verified. On MySQL
// the schema covers the given databases too. Lookup returns nil if the current schema is not known.
func (d *Database) Lookup(databases []string) *dbschema.Schema {
	d.Check(context.Background(), IfFree)
	d.Prepare(context.Background(), Use{Databases: databases, Access: IfFree})
	return d.Current()
}
