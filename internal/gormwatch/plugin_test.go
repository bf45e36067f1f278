package gormwatch

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/journal"
	"github.com/ginshield/ginshield/internal/testutil"
)

var byID = depend.Need{Role: depend.GiveKeys, Table: "items", Column: "id", Integer: true, Primary: true}

// recording is a Channel that notes each Begin and End, with the stock of row
// 1 that other connections see at that moment. The stock tells on which side of
// the commit each one came.
type recording struct {
	outside *gorm.DB
	needs   *fleet.Needs
	mu      sync.Mutex // guards steps
	steps   []string
}

// Current and Wake let a recording stand in for the fleet's membership too.
func (*recording) Current() bool { return true }
func (*recording) Wake()         {}

func (*recording) EndsLater() bool { return true }

func (*recording) NewName() string { return "intent" }

func (r *recording) Begin(_ invalidate.Route, _ string, report invalidate.Report) (invalidate.Receipt, error) {
	return r.note("begin", report), nil
}

func (r *recording) End(_ invalidate.Route, report invalidate.Report, _ []string) (invalidate.Receipt, error) {
	return r.note("end", report), nil
}

func (r *recording) note(step string, report invalidate.Report) invalidate.Receipt {
	var words []string
	for _, c := range report.Changes {
		if c.Whole {
			words = append(words, c.Table)
		}
		for _, id := range []string{"1", "2"} {
			if slices.Contains(c.Rows, depend.Where("items", "id", id)) {
				words = append(words, id)
			}
		}
	}
	slices.Sort(words)
	var stock string
	r.outside.Raw("SELECT stock FROM items WHERE id = 1").Scan(&stock)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.steps = append(r.steps, fmt.Sprint(step, " ", words, " at ", stock))
	return invalidate.Receipt{Recorded: true}
}

func watched(t *testing.T) (*gorm.DB, *recording) {
	connect := testutil.SQLite(t)
	db := testutil.Connect(t, connect(), gorm.Config{})
	r := &recording{outside: testutil.Connect(t, connect(), gorm.Config{}), needs: fleet.NewNeeds(0)}
	tasks := background.NewGroup()
	t.Cleanup(func() { tasks.Stop(); tasks.Wait() })
	inv := invalidate.New(invalidate.Config{Channel: r, Needs: r.needs, Member: r, Finishing: tasks})
	r.needs.Require([]depend.Need{byID})
	err := db.Exec("CREATE TABLE items (id integer PRIMARY KEY, stock integer); " +
		"INSERT INTO items VALUES (1, 0), (2, 0); CREATE TABLE notes (id integer)").Error
	if err != nil {
		t.Fatal(err)
	}
	cfg := monitor.Config{
		Dialect: sqlscan.SQLite, Invalidate: func([]string, bool) {}, Tasks: tasks, Logger: testutil.Quiet,
	}
	cache := &writepath.Cache{
		Invalidator: inv,
		Monitor:     monitor.Start(cfg, db.ConnPool, conns.PoolOf(db.ConnPool)),
		Journal:     journal.Open(nil, "", testutil.Quiet),
		Tasks:       tasks,
		Logger:      testutil.Quiet,
	}
	if _, err := Attach(db, cache); err != nil {
		t.Fatal(err)
	}
	return db, r
}

func restock(db *gorm.DB) error { return db.Exec("UPDATE items SET stock = 5 WHERE id = 1").Error }

func TestEveryCommitComesBetweenItsBeginAndItsEnd(t *testing.T) {
	const row1 = "begin [1] at 0; end [1] at 5"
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
		}, "begin [1] at 0; begin [2] at 0; end [1 2] at 5"},
		"a rollback": {func(db *gorm.DB, _ *recording) error {
			return db.Transaction(func(tx *gorm.DB) error { return errors.Join(restock(tx), undo) })
		}, "begin [1] at 0; end [] at 0"},
		"a table that is not cached": {func(db *gorm.DB, _ *recording) error {
			return db.Exec("DELETE FROM notes").Error
		}, ""},
		"SQL that is not understood": {func(db *gorm.DB, _ *recording) error {
			return db.Exec("REPLACE INTO items VALUES (1, 5)").Error
		}, "begin [items] at 0; end [items] at 5"},
		"a commit out of sight": {func(db *gorm.DB, _ *recording) error {
			return db.Connection(func(conn *gorm.DB) error {
				return conn.Session(&gorm.Session{}).Transaction(func(tx *gorm.DB) error {
					defer synctest.Wait() // until the plugin has found the transaction open
					return restock(tx)
				})
			})
		}, "begin [1] at 0; begin [1] at 5; end [1] at 5"}, // again, in case it was lost
		"rows that are read later": {func(db *gorm.DB, _ *recording) error {
			row := db.Raw("UPDATE items SET stock = 5 WHERE id = 1 RETURNING id").Row()
			return row.Scan(new(int))
		}, row1},
		"a lookup declared during the transaction": {func(db *gorm.DB, r *recording) error {
			return db.Transaction(func(tx *gorm.DB) error {
				defer r.needs.Require([]depend.Need{{Table: "notes"}})
				return tx.Exec("INSERT INTO notes VALUES (1)").Error
			})
		}, "begin [notes] at 0; end [notes] at 0"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				db, r := watched(t)
				if err := c.write(db, r); err != nil && !errors.Is(err, undo) {
					t.Fatal(err)
				}
				time.Sleep(6 * time.Second)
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
	load := &readpath.Load{Tables: []string{"items"}}
	tx := load.Session(t.Context(), db)
	if err := tx.Table("items").Count(new(int64)).Error; err != nil || load.Err() != nil {
		t.Error(err, load.Err())
	}
	tx.Raw("SELECT count(*) FROM notes").Scan(new(int64))
	if load.Err() == nil || !strings.Contains(load.Err().Error(), `"notes"`) {
		t.Errorf("got %v", load.Err())
	}
}
