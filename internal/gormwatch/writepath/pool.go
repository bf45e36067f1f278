package writepath

import (
	"context"
	"database/sql"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// pool wraps a connection pool, so that the transactions that begin on it are wrapped too, and the plugin sees
// their commits.
type pool struct{ direct }

// WrapPool returns the pool to give GORM in place of inner, so that commits are seen.
func (w *Watcher) WrapPool(inner gorm.ConnPool) gorm.ConnPool {
	switch inner := inner.(type) {
	case *pool:
		return inner
	case *gorm.PreparedStmtDB: // GORM looks for this type on the outside
		inner.ConnPool = w.WrapPool(inner.ConnPool)
		return inner
	}
	wrapped := &pool{direct{watcher: w}}
	wrapped.Inner, wrapped.Outer, wrapped.DB = inner, wrapped, conns.PoolOf(inner)
	return wrapped
}

// BeginTx implements gorm.ConnPoolBeginner. It returns a wrapped transaction even while no cache is attached, since
// one may be attached before the commit.
func (p *pool) BeginTx(ctx context.Context, opts *sql.TxOptions) (gorm.ConnPool, error) {
	cache := p.watcher.Cache()
	ctx, _ = conns.Unmark(ctx)
	if cache == nil {
		return p.watcher.begin(ctx, p.Inner, opts)
	}
	p.watcher.beforeTransaction(ctx, p, "")
	ended := cache.Journal.Begin(ctx)
	conn, err := p.watcher.begin(ctx, p.Inner, opts)
	if err != nil {
		readpath.NoteFailure(ctx, err)
	}
	if tx, ok := conns.Unprepared(conn).(*transaction); ok {
		tx.afterEnd(ended)
		db, isPlain := p.Inner.(*sql.DB) // the BeginTx of any other type may have sent SQL
		isLoose := tx.isolation == sql.LevelDefault || tx.isolation == sql.LevelReadCommitted
		tx.IsLikePool = isPlain && db == conns.PoolOf(p.watcher.handle.Pool) && isLoose && !cache.BeginLocks
	} else {
		ended()
	}
	return conn, err
}

// GetDBConn implements gorm.GetDBConnector.
func (p *pool) GetDBConn() (*sql.DB, error) { return conns.SQLDB(p.Inner) }

// Ping is what gorm.Open calls on a pool that it is handed.
func (p *pool) Ping() error {
	db, err := p.GetDBConn()
	if err != nil {
		return err
	}
	return db.PingContext(context.Background())
}

// dbresolver looks for the next four methods on each of its pools.

func (p *pool) SetMaxOpenConns(n int) { p.configure(func(db *sql.DB) { db.SetMaxOpenConns(n) }) }

func (p *pool) SetMaxIdleConns(n int) { p.configure(func(db *sql.DB) { db.SetMaxIdleConns(n) }) }

func (p *pool) SetConnMaxLifetime(d time.Duration) {
	p.configure(func(db *sql.DB) { db.SetConnMaxLifetime(d) })
}

func (p *pool) SetConnMaxIdleTime(d time.Duration) {
	p.configure(func(db *sql.DB) { db.SetConnMaxIdleTime(d) })
}

func (p *pool) configure(set func(*sql.DB)) {
	if p.DB != nil {
		set(p.DB)
	}
}

// begin starts a transaction on a pool or a connection, and wraps it. If on has no transactions, the error is
// gorm.ErrInvalidTransaction.
func (w *Watcher) begin(ctx context.Context, on gorm.ConnPool, opts *sql.TxOptions) (tx gorm.ConnPool, err error) {
	switch on := on.(type) {
	case gorm.TxBeginner:
		tx, err = on.BeginTx(ctx, opts)
	case gorm.ConnPoolBeginner:
		tx, err = on.BeginTx(ctx, opts)
	default:
		err = gorm.ErrInvalidTransaction
	}
	if err != nil {
		return (*sql.Tx)(nil), err // GORM's Rollback expects a typed nil here
	}
	return w.adopt(tx, opts), nil
}

// adopt wraps a transaction that has just begun, unless it is wrapped already.
func (w *Watcher) adopt(conn gorm.ConnPool, opts *sql.TxOptions) gorm.ConnPool {
	switch tx := conn.(type) {
	case *transaction:
	case *gorm.PreparedStmtTX:
		tx.Tx, _ = w.adopt(tx.Tx, opts).(gorm.Tx)
	case gorm.Tx:
		return newTransaction(w, tx, opts)
	case committer:
		return newTransaction(w, unpreparable{tx}, opts)
	}
	return conn
}

// committer is a transaction that lacks the StmtContext method of gorm.Tx.
type committer interface {
	gorm.ConnPool
	gorm.TxCommitter
}

// unpreparable makes a gorm.Tx of a transaction of the program's own type, in which GORM would not use prepared
// statements.
type unpreparable struct{ committer }

// StmtContext returns a statement that always fails, since the pool's statement would run outside the transaction.
func (unpreparable) StmtContext(ctx context.Context, _ *sql.Stmt) *sql.Stmt {
	ended, cancel := context.WithCancel(ctx)
	cancel()
	return new(sql.Tx).StmtContext(ended, nil)
}

func (u unpreparable) GetDBConn() (*sql.DB, error) { return conns.SQLDB(u.committer) }

// AroundBegin wraps GORM's callback that begins a transaction for a single write. It wraps that transaction if it
// began on a connection that WrapPool has not seen: a pool of dbresolver's, the connection of db.Connection, or the
// pool of a handle that was derived before the plugin was installed.
func (w *Watcher) AroundBegin(next func(*gorm.DB)) func(*gorm.DB) {
	return func(db *gorm.DB) {
		Undisguise(db)
		conn := db.Statement.ConnPool
		begins := !conns.IsTransaction(conn) && db.Error == nil && !db.DryRun && !db.SkipDefaultTransaction
		if begins {
			w.beforeTransaction(db.Statement.Context, conn, db.Statement.Table)
		}
		next(db)
		if !conns.IsTransaction(conn) && db.Error == nil {
			db.Statement.ConnPool = w.adopt(db.Statement.ConnPool, nil)
		}
	}
}

// beforeTransaction checks the schema if a check is due, since inside a transaction the check may not get a
// connection. Table is the one that is about to be written, or "" if that is not known.
func (w *Watcher) beforeTransaction(ctx context.Context, conn gorm.ConnPool, table string) {
	if cache := w.Cache(); cache != nil {
		cache.Monitor.Observe(ctx)
		use := monitor.Use{Names: []string{sqlscan.TableName(table)}, Writes: true, Access: w.handle.AccessBeside(conn)}
		w.handle.DatabaseOn(cache.Monitor, conn).Prepare(ctx, use)
	}
}
