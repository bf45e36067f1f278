package readpath

import (
	"context"
	"database/sql"
	"maps"
	"sync/atomic"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const scopeKey = "ginshield:scope"

// Scope is offered the queries that are marked with it, and may answer them in place of the database.
type Scope struct {
	// Owner identifies the scope's cache. Queries on another cache's handle are not offered to the scope.
	Owner *conns.Handle
	// Answer is called with each marked query. Its error fails the query.
	Answer func(context.Context, Select) (Answer, error)
	Player replay.Player
	Scans  *replay.Scans
	// LeavesOut reports whether the scope's rules keep a query on these tables from being cached.
	LeavesOut     func(tables []string) bool
	SecretColumns readset.Columns
	// InTransactions lets the scope answer in a transaction that has sent nothing yet.
	InTransactions bool
	// DryRun sends the scope's loads to where their queries would have gone, and not to the primary.
	DryRun bool
}

// Answer is a Scope's reply to a query.
type Answer struct {
	Result replay.Result
	// Answered is false if the query is to run on the database as usual.
	Answered bool
	// Spent, unless it is nil, is increased by the nanoseconds that the query then takes.
	Spent *atomic.Int64
}

// Name implements gorm.Plugin, for Session.
func (*Scope) Name() string { return scopeKey }

// Initialize implements gorm.Plugin, for Session.
func (*Scope) Initialize(*gorm.DB) error { return nil }

// Mark marks db's query with the scope. Its preloads are marked too, since GORM copies the settings to them.
func (s *Scope) Mark(db *gorm.DB) *gorm.DB { return db.Set(scopeKey, s) }

// Session returns a handle on which every query is marked. It stores the scope among the handle's plugins and not
// its settings, since GORM's generics API and its hooks start new statements that keep only the plugins.
func (s *Scope) Session(db *gorm.DB) *gorm.DB {
	tx := db.Session(&gorm.Session{})
	tx.Plugins = maps.Clone(tx.Plugins)
	tx.Plugins[scopeKey] = s
	return tx
}

// ScopeOn returns the scope of a query, or else that of its handle, or else nil.
func ScopeOn(db *gorm.DB) *Scope {
	mark, _ := db.Get(scopeKey)
	if s, marked := mark.(*Scope); marked {
		return s
	}
	s, _ := db.Plugins[scopeKey].(*Scope)
	return s
}

// Select is a marked query, as GORM and every callback have left it.
type Select struct {
	SQL      string
	Args     []any
	Database string           // "" unless the program has chosen one by name
	Obstacle readset.Obstacle // "" unless the way in which the query is sent keeps it from being cached
	// Load is the load of the handler that has sent the query, or nil.
	Load *Load
	// InTransaction is true if the caller holds a connection, on which the query can run if a load cannot get
	// another.
	InTransaction bool
	// Prepared is true on MySQL under PrepareStmt, where a FLOAT is returned with different digits.
	Prepared bool
	// OnReplica is true if Send may read old rows.
	OnReplica bool

	primary       gorm.ConnPool  // where Send runs the query
	sender        sender         // describes the primary
	callersAccess monitor.Access // for a check of the schema on the caller's goroutine, which may hold a connection
}

// Shape is a comparable key that is equal for the queries for which Understand gives the same result.
type Shape struct {
	sql    string
	args   int
	model  *schema.Schema
	schema *dbschema.Schema
}

// Shape returns the query's Shape, which changes when the database's schema does.
func (s *Select) Shape() Shape {
	return Shape{sql: s.SQL, args: len(s.Args), model: s.sender.model, schema: s.sender.database.Current()}
}

// IsIn reports whether the Shape was taken under the given schema. It is false for a nil schema.
func (s Shape) IsIn(schema *dbschema.Schema) bool { return schema != nil && s.schema == schema }

// Understand analyses the query with placeholders for its arguments, so that the result holds for any arguments.
func (s *Select) Understand(ctx context.Context) *readset.Reading {
	caller := s.sender
	caller.access = s.callersAccess
	return caller.understand(ctx, s.SQL, sqlscan.Places(len(s.Args)))
}

// Send runs the query for the load that ctx belongs to. It may outlive the query's caller.
func (s *Select) Send(ctx context.Context) (*sql.Rows, error) {
	conn := &loadConn{ConnPool: s.primary, sender: s.sender, load: LoadOf(ctx)}
	return conn.QueryContext(conns.MarkSeen(ctx), s.SQL, s.Args...)
}
