package readpath

import (
	"context"
	"database/sql"
	"maps"
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const scopeKey = "ginshield:scope"

// Scope is offered the queries that are marked with it, and may answer them in place of the database.
type Scope struct {
	Owner  *conns.Handle
	Answer func(context.Context, Select) (Answer, error)
	Player replay.Player
	Scans  *replay.Scans
	// LeavesOut reports whether its rules keep a query on some tables from being cached.
	LeavesOut     func(tables []string) bool
	SecretColumns readset.Columns
	// InTransactions lets it answer in a transaction that has sent nothing yet.
	InTransactions bool
	// DryRun has its loads go where their queries would have gone, and not to the primary.
	DryRun bool
}

// Answer is what a Scope makes of a query.
type Answer struct {
	Result replay.Result
	// Answered is false for a query that is to run as usual. Spent, unless it is nil, is given the nanoseconds of that.
	Answered bool
	Spent    *atomic.Int64
}

// Name implements gorm.Plugin, for Session.
func (*Scope) Name() string { return scopeKey }

// Initialize implements gorm.Plugin, for Session.
func (*Scope) Initialize(*gorm.DB) error { return nil }

// Mark marks a query, and so its preloads, to which GORM copies its settings.
func (s *Scope) Mark(db *gorm.DB) *gorm.DB { return db.Set(scopeKey, s) }

// Session returns a handle on which every query is marked. Settings would not do for
// that, since GORM's generics API and its hooks start afresh from a handle's plugins.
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
	Obstacle readset.Obstacle // "" unless there is one in the way that it is sent
	// Load is that of the handler which has sent it, or nil.
	Load *Load
	// InTransaction is true if its caller holds a connection, on which it can run if a load cannot get another.
	InTransaction bool
	// Prepared is true on MySQL under PrepareStmt, where a FLOAT then comes with other digits.
	Prepared bool
	// OnReplica is true if Send may read old rows.
	OnReplica bool

	primary       gorm.ConnPool
	sender        sender // for loads
	callersAccess monitor.Access
}

// Shape is equal for the queries that Understand reads alike.
type Shape struct {
	sql    string
	args   int
	model  *schema.Schema
	schema *dbschema.Schema
}

// Shape returns the query's, which changes with the database's schema.
func (s *Select) Shape() Shape {
	return Shape{s.SQL, len(s.Args), s.sender.model, s.sender.database.Current()}
}

// IsIn reports whether it is the shape in a schema that is known.
func (s Shape) IsIn(schema *dbschema.Schema) bool { return schema != nil && s.schema == schema }

// Understand reads the query, whatever its arguments are.
func (s *Select) Understand(ctx context.Context) *readset.Reading {
	caller := s.sender
	caller.access = s.callersAccess
	return caller.understand(ctx, s.SQL, sqlscan.Places(len(s.Args)))
}

// Send runs the query for the load that ctx belongs to. It may outlive the query's caller.
func (s *Select) Send(ctx context.Context) (*sql.Rows, error) {
	return (&loadConn{ConnPool: s.primary, sender: s.sender, load: LoadOf(ctx)}).QueryContext(conns.MarkSeen(ctx), s.SQL, s.Args...)
}
