package gormwatch

import (
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/gormwatch/journal"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/testutil"
)

var byID = cluster.Item{Table: "items", Column: cluster.Column{Name: "id", Integer: true, Primary: true, Keyed: true}}

// recording is a store that notes each Prepare and Finish, with the stock of row
// 1 that other connections see at that moment. The stock tells on which side of
// the commit each one came.
type recording struct {
	store.Store
	outside *gorm.DB
	catalog atomic.Pointer[cluster.Catalog]
	mu      sync.Mutex // guards steps
	steps   []string
}

// It stands in for the membership too.
func (r *recording) Catalog() *cluster.Catalog { return r.catalog.Load() }
func (*recording) Current() bool               { return true }
func (*recording) Wake()                       {}

func (r *recording) Apply(ops []store.Op) error {
	var keys []string
	for _, op := range ops {
		keys = append(keys, strings.TrimPrefix(op.Key, "p:"))
	}
	var stock string
	r.outside.Raw("SELECT stock FROM items WHERE id = 1").Scan(&stock)
	step := map[store.Verb]string{store.AddIntent: "prepare", store.RemoveIntent: "finish"}[ops[0].Verb]
	r.mu.Lock()
	defer r.mu.Unlock()
	r.steps = append(r.steps, step+" "+strings.Join(slices.Sorted(slices.Values(keys)), " ")+" at "+stock)
	return nil
}

func watched(t *testing.T) (*gorm.DB, *recording) {
	connect := testutil.SQLite(t)
	db, r := testutil.Connect(t, connect(), gorm.Config{}), &recording{outside: testutil.Connect(t, connect(), gorm.Config{})}
	r.catalog.Store(cluster.NewCatalog([]cluster.Item{byID}))
	tasks := background.NewGroup()
	t.Cleanup(func() { tasks.Stop(); tasks.Wait() })
	route := invalidate.Route{
		Store:   r,
		Publish: func(...invalidate.Event) (depend.Position, error) { return 0, nil },
		Record:  func(_, _ string, ops []store.Op) (bool, error) { return true, r.Apply(ops) },
	}
	inv := invalidate.New(invalidate.Config{
		Requests: route, Background: route, Member: r, Prefix: "p", MaxKeys: invalidate.MaxKeys, Tasks: tasks, Apply: func(invalidate.Event) {},
		KeepsIntents: func() bool { return false },
	})
	err := db.Exec("CREATE TABLE items (id integer PRIMARY KEY, stock integer); INSERT INTO items VALUES (1, 0), (2, 0); CREATE TABLE notes (id integer)").Error
	cfg := monitor.Config{Dialect: sqlscan.SQLite, Invalidate: func([]string, bool) {}, Tasks: tasks, Logger: testutil.Quiet}
	if _, attachErr := Attach(db, &Cache{Invalidator: inv, Monitor: monitor.Start(cfg, db.ConnPool, poolOf(db.ConnPool)), Journal: journal.Open(nil, "", testutil.Quiet), Tasks: tasks, Logger: testutil.Quiet}); errors.Join(err, attachErr) != nil {
		t.Fatal(err, attachErr)
	}
	return db, r
}

func restock(db *gorm.DB) error { return db.Exec("UPDATE items SET stock = 5 WHERE id = 1").Error }

func TestEveryCommitComesBetweenOnePrepareAndOneFinish(t *testing.T) {
	const row1 = "prepare k:items:id:1 at 0; finish k:items:id:1 at 5"
	undo := errors.New("undo")
	for name, c := range map[string]struct {
		write func(*gorm.DB, *recording) error
		want  string
	}{
		"a lone statement": {func(db *gorm.DB, _ *recording) error { return restock(db) }, row1},
		"GORM's own transaction": {func(db *gorm.DB, _ *recording) error {
			return db.Table("items").Where("id = 1").Update("stock", 5).Error
		}, row1},
		"a lone statement whose rows must be read": {func(db *gorm.DB, _ *recording) error {
			return db.Exec("UPDATE items SET stock = 5 WHERE id < 2").Error
		}, row1},
		"nested transactions": {func(db *gorm.DB, _ *recording) error {
			return db.Transaction(func(tx *gorm.DB) error {
				return errors.Join(tx.Transaction(restock), tx.Exec("DELETE FROM items WHERE id = 2").Error)
			})
		}, "prepare k:items:id:1 k:items:id:2 at 0; finish k:items:id:1 k:items:id:2 at 5"},
		"a rollback": {func(db *gorm.DB, _ *recording) error {
			return db.Transaction(func(tx *gorm.DB) error { return errors.Join(restock(tx), undo) })
		}, ""},
		"a table that is not cached": {func(db *gorm.DB, _ *recording) error { return db.Exec("DELETE FROM notes").Error }, ""},
		"SQL that is not understood": {func(db *gorm.DB, _ *recording) error {
			return db.Exec("REPLACE INTO items VALUES (1, 5)").Error
		}, "prepare g:items:id at 0; finish g:items:id at 5"},
		"a commit out of sight": {func(db *gorm.DB, _ *recording) error {
			return db.Connection(func(conn *gorm.DB) error {
				return conn.Session(&gorm.Session{}).Transaction(func(tx *gorm.DB) error {
					defer synctest.Wait() // until the plugin has found the transaction open
					return restock(tx)
				})
			})
		}, "prepare k:items:id:1 at 0; prepare k:items:id:1 at 5; finish k:items:id:1 at 5"}, // again, in case it was evicted
		"rows that are read later": {func(db *gorm.DB, _ *recording) error {
			row := db.Raw("UPDATE items SET stock = 5 WHERE id = 1 RETURNING id").Row()
			return row.Scan(new(int))
		}, row1},
		"a lookup declared during the transaction": {func(db *gorm.DB, r *recording) error {
			cached := r.catalog.Swap(cluster.NewCatalog(nil))
			return db.Transaction(func(tx *gorm.DB) error {
				defer r.catalog.Store(cached)
				return restock(tx)
			})
		}, "prepare g:items:id at 0; finish g:items:id at 5"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				db, r := watched(t)
				if err := c.write(db, r); err != nil && !errors.Is(err, undo) {
					t.Fatal(err)
				}
				time.Sleep(commitDelay + 100*time.Millisecond)
				r.mu.Lock()
				defer r.mu.Unlock()
				if got := strings.Join(r.steps, "; "); got != c.want {
					t.Errorf("got  %q\nwant %q", got, c.want)
				}
			})
		})
	}
}

func TestLoadMayReadOnlyItsTables(t *testing.T) {
	db, _ := watched(t)
	load := &Load{Tables: []string{"items"}}
	tx := load.Session(t.Context(), db)
	if err := tx.Table("items").Count(new(int64)).Error; err != nil || load.Err() != nil {
		t.Error(err, load.Err())
	}
	if tx.Raw("SELECT count(*) FROM notes").Scan(new(int64)); load.Err() == nil || !strings.Contains(load.Err().Error(), `"notes"`) {
		t.Errorf("got %v", load.Err())
	}
}
