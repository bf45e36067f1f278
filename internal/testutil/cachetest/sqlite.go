package cachetest

import (
	"path/filepath"
	"testing"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
)

// SQLite is a Database in a temporary file. Its transactions are deferred, the
// default, under which a careless read before a write fails.
func SQLite(t testing.TB) func() gorm.Dialector {
	dsn := filepath.Join(t.TempDir(), "db") + "?_journal_mode=WAL&_busy_timeout=60000&_sync=OFF"
	return func() gorm.Dialector { return sqlite.Open(dsn) }
}

// OverSQLite returns a new handle on db's connections, with the hooks of pool in between.
func OverSQLite(t testing.TB, db *gorm.DB, pool *HookedPool) *gorm.DB {
	pool.DB = Must(db.DB())
	return Connect(t, sqlite.Dialector{Conn: pool}, gorm.Config{})
}
