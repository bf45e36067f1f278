package gormwatch

import (
	"context"
	"database/sql"
	"time"

	"gorm.io/gorm"
)

// pool wraps a connection pool so that its transactions are wrapped too.
type pool struct {
	direct
	db *sql.DB // nil if the pool does not tell it
}

func (p *Plugin) wrapPool(inner gorm.ConnPool) gorm.ConnPool {
	switch inner := inner.(type) {
	case *pool:
		return inner
	case *gorm.PreparedStmtDB: // GORM looks for this type on the outside
		inner.ConnPool = p.wrapPool(inner.ConnPool)
		return inner
	}
	wrapped := &pool{direct: direct{inner: inner, plugin: p}, db: poolOf(inner)}
	wrapped.outer = wrapped
	return wrapped
}

func (p *pool) BeginTx(ctx context.Context, opts *sql.TxOptions) (gorm.ConnPool, error) {
	cache := p.plugin.cache.Load()
	if seen, isSeen := ctx.(followed); isSeen {
		ctx = seen.Context
	}
	if cache == nil {
		return p.plugin.begin(ctx, p.inner, opts)
	}
	p.plugin.beforeTransaction(ctx, p, "")
	ended := cache.Journal.Begin(ctx)
	conn, err := p.plugin.begin(ctx, p.inner, opts)
	if err != nil {
		noteFailure(ctx, err)
	}
	if tx, ok := unprepared(conn).(*transaction); ok {
		tx.afterwards(ended)
		db, isPlain := p.inner.(*sql.DB) // another's BeginTx may have sent something
		isLoose := tx.isolation == sql.LevelDefault || tx.isolation == sql.LevelReadCommitted
		tx.isLikePool = isPlain && db == poolOf(p.plugin.pool) && isLoose && !cache.BeginLocks
	} else {
		ended()
	}
	return conn, err
}

func (p *pool) GetDBConn() (*sql.DB, error) { return sqlDB(p.inner) }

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
	if p.db != nil {
		set(p.db)
	}
}

func (p *Plugin) begin(ctx context.Context, on gorm.ConnPool, opts *sql.TxOptions) (tx gorm.ConnPool, err error) {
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
	return p.adopt(tx, opts), nil
}

// adopt wraps a transaction that has just begun, unless it is wrapped already.
func (p *Plugin) adopt(conn gorm.ConnPool, opts *sql.TxOptions) gorm.ConnPool {
	switch tx := conn.(type) {
	case *transaction:
	case *gorm.PreparedStmtTX:
		tx.Tx, _ = p.adopt(tx.Tx, opts).(gorm.Tx)
	case gorm.Tx:
		return newTransaction(p, tx, opts)
	case committer:
		return newTransaction(p, unpreparable{tx}, opts)
	}
	return conn
}

type committer interface {
	gorm.ConnPool
	gorm.TxCommitter
}

// unpreparable is a transaction of the program's own type, which GORM would not use prepared statements in.
type unpreparable struct{ committer }

// StmtContext returns a statement that fails, since one of the pool's would run outside the transaction.
func (unpreparable) StmtContext(ctx context.Context, _ *sql.Stmt) *sql.Stmt {
	ended, cancel := context.WithCancel(ctx)
	cancel()
	return new(sql.Tx).StmtContext(ended, nil)
}

func (u unpreparable) GetDBConn() (*sql.DB, error) { return sqlDB(u.committer) }
