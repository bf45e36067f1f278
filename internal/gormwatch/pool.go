package gormwatch

import (
	"context"
	"database/sql"
	"sync"

	"gorm.io/gorm"
)

// pool exists to see commits: no GORM callback runs after an explicit one.
type pool struct {
	gorm.ConnPool
	plugin *Plugin
}

func (p *Plugin) wrapPool(inner gorm.ConnPool) gorm.ConnPool {
	switch inner := inner.(type) {
	case *pool:
		return inner
	case *gorm.PreparedStmtDB: // GORM looks for this type on the outside
		inner.ConnPool = p.wrapPool(inner.ConnPool)
		return inner
	}
	return &pool{ConnPool: inner, plugin: p}
}

func (p *pool) BeginTx(ctx context.Context, opts *sql.TxOptions) (gorm.ConnPool, error) {
	return p.plugin.begin(ctx, p.ConnPool, opts)
}

func (p *pool) GetDBConn() (*sql.DB, error) { return sqlDB(p.ConnPool) }

// Ping is what gorm.Open calls on a pool that it is handed.
func (p *pool) Ping() error {
	db, err := p.GetDBConn()
	if err != nil {
		return err
	}
	return db.PingContext(context.Background())
}

func sqlDB(conn gorm.ConnPool) (*sql.DB, error) {
	return (&gorm.DB{Config: &gorm.Config{ConnPool: conn}}).DB()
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
		t := &transaction{Tx: tx}
		if opts != nil {
			t.isolation = opts.Isolation
		}
		return t
	}
	return conn
}

// unprepared returns the transaction under GORM's statement cache, or nil outside one.
func unprepared(conn gorm.ConnPool) gorm.ConnPool {
	if prepared, ok := conn.(*gorm.PreparedStmtTX); ok {
		return unprepared(prepared.Tx)
	}
	if _, ok := conn.(gorm.TxCommitter); ok {
		return conn
	}
	return nil
}

// transaction is an outermost transaction. What a savepoint rolls back stays
// in its journal, and is invalidated for nothing.
type transaction struct {
	gorm.Tx
	isolation sql.IsolationLevel

	// turn lets one write at a time use the connection, which takes no statement
	// while the plugin has rows open on it. It guards ended.
	turn  sync.Mutex
	ended bool // MySQL has committed implicitly, and commits each statement from here on

	mu      sync.Mutex // guards journal
	journal *journal   // nil until the first write
}

func (t *transaction) journalFor(sink Sink) *journal {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.journal == nil {
		t.journal = newJournal(sink)
	}
	return t.journal
}

func (t *transaction) Commit() error {
	t.mu.Lock()
	j := t.journal
	t.journal = nil
	t.mu.Unlock()
	if j == nil {
		return t.Tx.Commit()
	}
	settle := j.hold(false)
	err := t.Tx.Commit()
	j.settleAfter(settle, err)
	return err
}

func (t *transaction) GetDBConn() (*sql.DB, error) { return sqlDB(t.Tx) }
