package writepath

import (
	"context"
	"database/sql"

	"gorm.io/gorm"
)

// Another plugin that wraps a statement's connection may go by the type of what it wraps. gorm.io/sharding passes
// BeginTx on to a gorm.ConnPoolBeginner, and Commit to anything but a *sql.Tx. Around this package's types it would
// drop its own wrapper, and commit the program's transaction. So until GORM's first callback, those types are
// disguised.

// disguisedPool begins transactions as a *sql.DB does.
type disguisedPool struct{ *pool }

func (d disguisedPool) BeginTx(ctx context.Context, opts *sql.TxOptions) (*sql.Tx, error) {
	if beginner, ok := d.Inner.(gorm.TxBeginner); ok {
		return beginner.BeginTx(ctx, opts)
	}
	return nil, gorm.ErrInvalidTransaction
}

// disguisedTx is a transaction that began before the chain, and so is not the chain's to end.
type disguisedTx struct{ *transaction }

func (disguisedTx) Commit() error { return nil }

func (disguisedTx) Rollback() error { return nil }

// Disguise hides the type of a statement's connection, if it is the plugin's pool or transaction.
func Disguise(db *gorm.DB) {
	switch conn := db.Statement.ConnPool.(type) {
	case *pool:
		if _, needsNone := conn.Inner.(gorm.ConnPoolBeginner); !needsNone {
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
