package testutil

import (
	"path/filepath"
	"testing"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
)

// SQLite returns a function that gives a dialector for one new database in a temporary file. Transactions are
// deferred, as they are by default, so that a test fails if the plugin carelessly reads before a write.
func SQLite(t testing.TB) func() gorm.Dialector {
	dsn := filepath.Join(t.TempDir(), "db") + "?_journal_mode=WAL&_busy_timeout=60000&_sync=OFF&_foreign_keys=1"
	return func() gorm.Dialector { return sqlite.Open(dsn) }
}

// Connect opens a GORM handle that closes with the test. The handle logs nothing, and its migrations create no
// foreign keys.
func Connect(t testing.TB, dialector gorm.Dialector, cfg gorm.Config) *gorm.DB {
	t.Helper()
	cfg.Logger = logger.Discard
	cfg.DisableForeignKeyConstraintWhenMigrating = true
	db, err := gorm.Open(dialector, &cfg)
	if err != nil {
		t.Fatal(err)
	}
	pool, err := db.DB()
	if err != nil {
		t.Fatal(err)
	}
	pool.SetMaxIdleConns(16)
	t.Cleanup(func() { pool.Close() })
	return db
}

// Ptr returns a pointer to a copy of v.
func Ptr[T any](v T) *T { return &v }
