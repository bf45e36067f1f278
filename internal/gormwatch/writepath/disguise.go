package writepath

import (
	"context"
	"database/sql"

	"gorm.io/gorm"
)

// Another plugin that wraps a statement's connection may behave differently by the type of what it wraps.
// gorm.io/sharding passes BeginTx on to a gorm.ConnPoolBeginner, and Commit to anything but a *sql.Tx. Around this
// package's types it would drop its own wrapper, and commit the program's transaction. So from the start of a chain
// until GORM's own first callback, those types are disguised as ones that behave like database/sql's.

// disguisedPool is a pool whose BeginTx has the signature of a *sql.DB's.
type disguisedPool struct{ *pool }

func (d disguisedPool) BeginTx(ctx context.Context, opts *sql.TxOptions) (*sql.Tx, error) {
	if beginner, ok := d.Inner.(gorm.TxBeginner); ok {
		return beginner.BeginTx(ctx, opts)
	}
	return nil, gorm.ErrInvalidTransaction
}

// disguisedTx is a transaction that ignores Commit and Rollback. It began before the chain, so the chain must not
// end it.
type disguisedTx struct{ *transaction }

func (disguisedTx) Commit() error { return nil }

func (disguisedTx) Rollback() error { return nil }

// Disguise hides the type of a statement's connection, if it is the plugin's pool or transaction.
func Disguise(db *gorm.DB) {
	switch conn := db.Statement.ConnPool.(type) {
	case *pool:
		if _, looksAlike := conn.Inner.(gorm.ConnPoolBeginner); !looksAlike {
			db.Statement.ConnPool = disguisedPool{conn}
		}
	case *transaction:
		db.Statement.ConnPool = disguisedTx{conn}
	}
}

// Undisguise undoes Disguise.
func Undisguise(db *gorm.DB) {
	switch conn := db.Statement.ConnPool.(type) {
	case disguisedPool:
		db.Statement.ConnPool = conn.pool
	case disguisedTx:
		db.Statement.ConnPool = conn.transaction
	}
}
