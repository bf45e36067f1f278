package cachetest

import (
	"context"
	"database/sql"
	"testing"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/testutil"
)

// HookedPool is a connection pool that sits under the plugin, and lets a test
// act around statements and commits. Its hooks may be nil.
type HookedPool struct {
	*sql.DB
	Statement    func(query string) // before each statement
	Failed       func()             // after a statement in a transaction has failed
	BeforeCommit func(*sql.Tx)      // before each commit
	AfterCommit  func()             // after each commit
}

func (h *HookedPool) see(query string) {
	if h.Statement != nil {
		h.Statement(query)
	}
}

func (h *HookedPool) seeError(err error) error {
	if err != nil && h.Failed != nil {
		h.Failed()
	}
	return err
}

// ExecContext implements gorm.ConnPool.
func (h *HookedPool) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	h.see(query)
	return h.DB.ExecContext(ctx, query, args...)
}

// GetDBConn implements gorm.GetDBConnector.
func (h *HookedPool) GetDBConn() (*sql.DB, error) { return h.DB, nil }

// BeginTx implements gorm.ConnPoolBeginner.
func (h *HookedPool) BeginTx(ctx context.Context, opts *sql.TxOptions) (gorm.ConnPool, error) {
	tx, err := h.DB.BeginTx(ctx, opts)
	return &hookedTx{tx, h}, err
}

type hookedTx struct {
	*sql.Tx
	hook *HookedPool
}

func (t *hookedTx) GetDBConn() (*sql.DB, error) { return t.hook.DB, nil }

func (t *hookedTx) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	t.hook.see(query)
	result, err := t.Tx.ExecContext(ctx, query, args...)
	return result, t.hook.seeError(err)
}

func (t *hookedTx) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	t.hook.see(query)
	rows, err := t.Tx.QueryContext(ctx, query, args...)
	return rows, t.hook.seeError(err)
}

func (t *hookedTx) Commit() error {
	if t.hook.BeforeCommit != nil {
		t.hook.BeforeCommit(t.Tx)
	}
	err := t.Tx.Commit()
	if t.hook.AfterCommit != nil {
		t.hook.AfterCommit()
	}
	return err
}

// OverSQLite returns a new handle on db's connections, with the hooks of pool in between.
func OverSQLite(t testing.TB, db *gorm.DB, pool *HookedPool) *gorm.DB {
	pool.DB = Must(db.DB())
	return testutil.Connect(t, sqlite.Dialector{Conn: pool}, gorm.Config{})
}
