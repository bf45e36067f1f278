package gormwatch

import (
	"context"
	"database/sql"

	"gorm.io/gorm"
)

// pool wraps a connection pool so that its transactions are wrapped too.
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
	p.plugin.beforeTransaction(ctx, p.ConnPool)
	cache := p.plugin.cache.Load()
	if cache == nil {
		return p.plugin.begin(ctx, p.ConnPool, opts)
	}
	ended := cache.Journal.Begin(ctx)
	conn, err := p.plugin.begin(ctx, p.ConnPool, opts)
	if tx, ok := unprepared(conn).(*transaction); ok {
		tx.onEnd = ended
	} else {
		ended()
	}
	return conn, err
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

// barePool returns a pool without this plugin's wrapper and GORM's statement cache.
func barePool(conn gorm.ConnPool) gorm.ConnPool {
	switch conn := conn.(type) {
	case *pool:
		return barePool(conn.ConnPool)
	case *gorm.PreparedStmtDB:
		return barePool(conn.ConnPool)
	}
	return conn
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
