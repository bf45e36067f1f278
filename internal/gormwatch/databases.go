package gormwatch

import (
	"context"
	"database/sql"
	"slices"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// databaseOn returns the database that a connection is to. One that does not tell is taken to be to the handle's own.
func (p *Plugin) databaseOn(cache *Cache, conn gorm.ConnPool) *monitor.Database {
	db := poolOf(conn)
	return cache.Monitor.Of(db, func() bool {
		return slices.ContainsFunc(p.resolversPools(), func(pool gorm.ConnPool) bool { return poolOf(pool) == db })
	})
}

// Databases returns the handle's own, and then those of dbresolver.
func (p *Plugin) Databases() (all []*monitor.Database) {
	cache := p.cache.Load()
	if cache == nil {
		return nil
	}
	for _, pool := range append([]gorm.ConnPool{p.pool}, p.resolversPools()...) {
		if d := p.databaseOn(cache, pool); !slices.Contains(all, d) {
			all = append(all, d)
		}
	}
	return all
}

// accessBeside says how the schema may be checked for a statement on a connection.
func (p *Plugin) accessBeside(conn gorm.ConnPool) monitor.Access {
	_, holdsOne := conn.(*sql.Conn)
	inTransaction := isTransaction(conn) || holdsOne && p.handWrittenBegin.Load()
	switch {
	case p.inHandWritten.Load(), inTransaction && p.dialect == sqlscan.SQLite:
		return monitor.Never
	case inTransaction, holdsOne:
		return monitor.IfFree
	}
	return monitor.Wait
}

// beforeTransaction checks the schema if that is due, since it is harder inside one. Table may be "".
func (p *Plugin) beforeTransaction(ctx context.Context, conn gorm.ConnPool, table string) {
	if cache := p.cache.Load(); cache != nil {
		cache.Monitor.Observe(ctx)
		use := monitor.Use{Names: []string{sqlscan.TableName(table)}, Writes: true, Access: p.accessBeside(conn)}
		p.databaseOn(cache, conn).Prepare(ctx, use)
	}
}
