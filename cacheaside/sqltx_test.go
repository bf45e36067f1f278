package cacheaside_test

import (
	"context"
	"database/sql"
	"errors"
	"testing"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
)

func TestSQLTxIsTheHandlesTransaction(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	on, _ := w.open(defaults)
	off, _ := w.open(cacheaside.Options{Off: true})
	handles := map[string]*gorm.DB{
		"on":       on,
		"off":      off,
		"no cache": w.outside,
		"prepared": on.Session(&gorm.Session{PrepareStmt: true}),
	}
	for name, db := range handles {
		undo := errors.New("undo")
		err := db.Transaction(func(tx *gorm.DB) error {
			must(must(cacheaside.SQLTx(tx, &item{})).Exec("UPDATE items SET stock = 50 WHERE id = 1"))
			want(t, name+": inside", stockIn(tx, 1), 50)
			return undo
		})
		want(t, name, err, undo)
		want(t, name+": after the rollback", stockIn(db, 1), 1)
		_, err = cacheaside.SQLTx(db)
		wantError(t, err, "not in a transaction")
	}
}

func TestSQLTxInvalidatesTheTablesThatItIsGiven(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		w := onRedis(t, 3)
		reader := w.nodeOf(declare, defaults, filtered)
		writer, _ := w.open(defaults)
		for i, table := range []any{&item{}, "items"} {
			id := int64(10 + i)
			want(t, "before", reader.stock(id), missing)
			check(t, writer.Transaction(func(tx *gorm.DB) error {
				_, err := must(cacheaside.SQLTx(tx, table)).Exec("INSERT INTO items (id, stock) VALUES (?, 50)", id)
				want(t, "before the commit", reader.stock(id), missing)
				return err
			}))
			want(t, "after", reader.stock(id), 50)
		}
	})
}

type ownPool struct{ *sql.DB }

func (p ownPool) GetDBConn() (*sql.DB, error) { return p.DB, nil }

type poolThatCommits struct{ ownPool }

func (poolThatCommits) Commit() error { return nil }

func (poolThatCommits) Rollback() error { return nil }

type poolWithoutCommits struct{ ownPool }

func (p poolWithoutCommits) BeginTx(context.Context, *sql.TxOptions) (gorm.ConnPool, error) {
	return p.DB, nil
}

func TestPoolThatCannotBeWrappedFaithfullyIsRefused(t *testing.T) {
	t.Parallel()
	bare := ownPool{must(inProcess(t, 1).outside.DB())}
	for words, pool := range map[string]gorm.ConnPool{
		"a Commit method of its own": poolThatCommits{bare},
		"no Commit method":           poolWithoutCommits{bare},
	} {
		db := testutil.Connect(t, sqlite.Dialector{Conn: pool}, gorm.Config{})
		_, err := cacheaside.Open(db, nil, defaults)
		wantError(t, err, words)
		want(t, "the handle's pool", db.ConnPool, pool)
	}
}
