package gormwatch

import (
	"database/sql"
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// SQLTx returns the transaction of database/sql that a handle is in. The plugin does not see
// what is sent through that, and so is told here which tables may be written.
func SQLTx(db *gorm.DB, tables []string) (*sql.Tx, error) {
	conn := db.Statement.ConnPool
	tx, isOfSQL := bareTx(conn).(*sql.Tx)
	switch {
	case !isTransaction(conn):
		return nil, errors.New("the *gorm.DB is not in a transaction")
	case !isOfSQL:
		return nil, fmt.Errorf("the transaction is a %T, and not a *sql.Tx", bareTx(conn))
	}
	if tracked, isTracked := unprepared(conn).(*transaction); isTracked {
		tracked.noteUse()
	}
	if p, installed := db.Plugins[pluginName].(*Plugin); installed && len(tables) > 0 {
		p.mayWrite(db, tables)
	}
	return tx, nil
}

// mayWrite follows a write that is not sent, as if it had done anything to some tables.
func (p *Plugin) mayWrite(db *gorm.DB, tables []string) {
	if cache := p.cache.Load(); cache != nil {
		s := (&call{plugin: p, cache: cache, db: db.Session(&gorm.Session{}), kind: writes}).newStatement(db.Statement.ConnPool)
		s.hasRun = true
		_, _ = s.plan(db.Statement.Context, sqlscan.Write{Tables: tables, Inserts: true, Updates: true, Deletes: true}) // as in detour.finish
		s.end(false)
	}
}
