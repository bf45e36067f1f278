package cachetest

import (
	"context"
	"database/sql"

	"gorm.io/gorm"
)

// HookedPool is a connection pool that sits under the plugin, and lets a test
// act at the instants that matter. Its hooks may be nil.
type HookedPool struct {
	*sql.DB
	Statement   func(query string) // before each statement
	AfterCommit func()             // after each commit
}

func (h *HookedPool) see(query string) {
	if h.Statement != nil {
		h.Statement(query)
	}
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

func (t *hookedTx) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	t.hook.see(query)
	return t.Tx.ExecContext(ctx, query, args...)
}

func (t *hookedTx) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	t.hook.see(query)
	return t.Tx.QueryContext(ctx, query, args...)
}

func (t *hookedTx) Commit() error {
	err := t.Tx.Commit()
	if t.hook.AfterCommit != nil {
		t.hook.AfterCommit()
	}
	return err
}
