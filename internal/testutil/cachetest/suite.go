package cachetest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"sync"
	"testing"

	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"
	"pgregory.net/rapid"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
)

// SuiteRows is the number of items that the forms are written for.
const SuiteRows = 9

// Universe has every key that the forms may write.
var Universe = func() (keys Keys) {
	for i := range int64(30) {
		keys.IDs = append(keys.IDs, i, 500+i, 1000+i)
		keys.SKUs = append(keys.SKUs, SKU(i), SKU(i)+"x")
	}
	keys.Categories = []string{"", "c0", "c1", "c2", "c3", "raw", "none"}
	return keys
}()

// Run runs the whole suite on a database.
func Run(t *testing.T, database Database) {
	t.Run("Forms", func(t *testing.T) { testForms(t, database) })
	t.Run("Handles", func(t *testing.T) { testHandles(t, database) })
	t.Run("Property", func(t *testing.T) { testProperty(t, database) })
	t.Run("History", func(t *testing.T) { testHistory(t, database) })
	t.Run("TwoDatabases", func(t *testing.T) { testTwoDatabasesOnOnePrefix(t, database) })
	t.Run("SharedTransaction", func(t *testing.T) { testSharedTransaction(t, database) })
}

// FormArgs are arguments under which every form changes a table that Seed filled with 9 rows.
var FormArgs = Args{ID: 1, Other: 2, NewID: 501, SKU: SKU(2), NewSKU: SKU(20), Category: "c3", N: 77}

// testForms runs each form from a worker that has no lookups, against filled
// caches and built filters, and again without ginshield on a twin database.
func testForms(t *testing.T, database Database) {
	for _, form := range FormsOn(testutil.Connect(t, database(t)(), gorm.Config{})) {
		t.Run(form.Name, func(t *testing.T) {
			f := NewFleet(t, database, SuiteRows, gorm.Config{})
			reader, worker := f.Instances[0], testutil.Connect(t, f.Connect(), gorm.Config{})
			Open(t, worker, f.Redis, cacheaside.Options{})
			twin := testutil.Connect(t, database(t)(), gorm.Config{})
			Seed(t, twin, SuiteRows)
			for _, db := range []*gorm.DB{worker, twin} {
				Check(t, errors.Join(
					db.Delete(&Item{}, 5).Error,
					db.Model(&Item{ID: 1}).Association("Tags").Append(&Tag{ID: 1}),
				))
			}
			Check(t, f.Compare(Universe))
			before := Must(reader.Shelf.GetMany(t.Context(), Universe.Categories))

			Check(t, errors.Join(form.Write(worker, FormArgs), form.Write(twin, FormArgs)))

			if form.Wide.exactOn(f.Truth) {
				CheckStillCached(t, reader, SuiteRows)
			}
			Check(t, f.Compare(Universe))
			if got, want := dump(f.Truth), dump(twin); got != want {
				t.Errorf("the plugin changed the result:\n%s\nwithout it:\n%s", got, want)
			}
			after := Must(reader.Shelf.GetMany(t.Context(), Universe.Categories))
			if fmt.Sprint(after) == fmt.Sprint(before) {
				t.Error("the form changed nothing, so it tests nothing")
			}
		})
	}
}

// CheckStillCached fails the test if the item with this id has been invalidated, or if ByID's filter has been reset.
func CheckStillCached(t *testing.T, in *Instance, id int64) {
	t.Helper()
	loads := func() int64 { return in.ByID.Stats().Loads + in.BySKU.Stats().Loads }
	before := loads()
	Must(in.ByID.Get(t.Context(), id))
	Must(in.BySKU.Get(t.Context(), SKU(id)))
	if loads() != before {
		t.Errorf("row %d was invalidated, and the write did not touch it", id)
	}
	if _, err := in.ByID.Get(t.Context(), 987654); !errors.Is(err, gorm.ErrRecordNotFound) || loads() != before {
		t.Errorf("the filter was reset: %v", err)
	}
}

// dump returns all items as text, without their times.
func dump(db *gorm.DB) string {
	var rows []map[string]any
	const columns = "id, sku, category, stock, maker_id, deleted_at IS NULL AS alive"
	if err := db.Table("items").Select(columns).Order("id").Find(&rows).Error; err != nil {
		panic(err)
	}
	text := ""
	for _, row := range rows {
		if alive, ok := row["alive"].(*any); ok {
			row["alive"] = *alive
		}
		text += fmt.Sprintln(row)
	}
	return text
}

// testHandles writes through every kind of handle, those whose commit the plugin cannot see included.
func testHandles(t *testing.T, database Database) {
	type opener func(db *gorm.DB) // opens the cache on db
	inTransaction := func(db *gorm.DB, write func(*gorm.DB) error) error { return db.Transaction(write) }
	resolver := func(f *Fleet, sources bool) *dbresolver.DBResolver {
		cfg := dbresolver.Config{Replicas: []gorm.Dialector{f.Connect()}}
		if sources {
			cfg.Sources = []gorm.Dialector{f.Connect()}
		}
		return dbresolver.Register(cfg)
	}
	handles := map[string]func(f *Fleet, db *gorm.DB, open opener, write func(*gorm.DB) error) error{
		"transaction": func(_ *Fleet, db *gorm.DB, open opener, write func(*gorm.DB) error) error {
			open(db)
			return inTransaction(db, write)
		},
		"prepared session": func(_ *Fleet, db *gorm.DB, open opener, write func(*gorm.DB) error) error {
			open(db)
			return inTransaction(db.Session(&gorm.Session{PrepareStmt: true}), write)
		},
		"older handle": func(_ *Fleet, db *gorm.DB, open opener, write func(*gorm.DB) error) error {
			older := db.WithContext(context.Background())
			open(db)
			return write(older)
		},
		"older handle's transaction": func(_ *Fleet, db *gorm.DB, open opener, write func(*gorm.DB) error) error {
			older := db.WithContext(context.Background())
			open(db)
			return inTransaction(older, write)
		},
		"connection": func(_ *Fleet, db *gorm.DB, open opener, write func(*gorm.DB) error) error {
			open(db)
			return db.Connection(func(conn *gorm.DB) error {
				return inTransaction(conn.Session(&gorm.Session{}), write)
			})
		},
		"hand-written BEGIN": func(_ *Fleet, db *gorm.DB, open opener, write func(*gorm.DB) error) error {
			open(db)
			return db.Connection(func(conn *gorm.DB) error {
				conn = conn.Session(&gorm.Session{SkipDefaultTransaction: true})
				return errors.Join(conn.Exec("BEGIN").Error, write(conn), conn.Exec("COMMIT").Error)
			})
		},
		"dbresolver first": func(f *Fleet, db *gorm.DB, open opener, write func(*gorm.DB) error) error {
			err := db.Use(resolver(f, true))
			open(db)
			return errors.Join(err, write(db))
		},
		"dbresolver last": func(f *Fleet, db *gorm.DB, open opener, write func(*gorm.DB) error) error {
			open(db)
			return errors.Join(db.Use(resolver(f, false)), inTransaction(db, write))
		},
		"dbresolver's transaction": func(f *Fleet, db *gorm.DB, open opener, write func(*gorm.DB) error) error {
			open(db)
			return errors.Join(
				db.Use(resolver(f, true)),
				inTransaction(db.Clauses(dbresolver.Write).Session(&gorm.Session{}), write),
			)
		},
	}
	for name, handle := range handles {
		for _, cfg := range []gorm.Config{{}, {PrepareStmt: true, SkipDefaultTransaction: true}} {
			if cfg.PrepareStmt && name == "hand-written BEGIN" {
				continue // GORM cannot prepare on a bare connection
			}
			t.Run(fmt.Sprint(name, " prepared=", cfg.PrepareStmt), func(t *testing.T) {
				f := NewFleet(t, database, SuiteRows, gorm.Config{})
				open := func(db *gorm.DB) { Open(t, db, f.Redis, cacheaside.Options{}) }
				Check(t, handle(f, testutil.Connect(t, f.Connect(), cfg), open, func(db *gorm.DB) error {
					Check(t, f.Compare(Universe))
					err := errors.Join(FormArgs.bump(db, 1), db.Create(testutil.Ptr(FormArgs.fresh())).Error)
					// A reader between the statements and the commit must not cache what it sees.
					return errors.Join(err, f.Compare(Universe))
				}))
				Check(t, f.Compare(Universe))
				if item := Must(f.Instances[0].BySKU.Get(t.Context(), FormArgs.NewSKU)); item.Stock != FormArgs.N {
					t.Errorf("got %+v", item)
				}
			})
		}
	}
}

// seedRapid makes the property test short and repeatable. It leaves alone the flags that the command line has set.
var seedRapid = sync.OnceValue(func() (err error) {
	for name, value := range map[string]string{
		"rapid.seed":       "1",
		"rapid.checks":     "5",
		"rapid.steps":      "40",
		"rapid.nofailfile": "true",
		"rapid.shrinktime": "10s",
	} {
		if f := flag.Lookup(name); f.Value.String() == f.DefValue {
			err = errors.Join(err, f.Value.Set(value))
		}
	}
	return err
})

// testProperty runs random forms, alone and in transactions, on two instances.
func testProperty(t *testing.T, database Database) {
	Check(t, seedRapid())
	id, sku := rapid.Int64Range(1, 14), rapid.Map(rapid.IntRange(1, 29), SKU)
	succeeded := 0
	rapid.Check(t, func(r *rapid.T) {
		prepared := gorm.Config{PrepareStmt: true, SkipDefaultTransaction: true}
		f := NewFleet(t, database, SuiteRows, gorm.Config{}, prepared)
		forms := FormsOn(f.Truth)
		write := func(db *gorm.DB) error {
			form := forms[rapid.Uint32().Draw(r, "form")*2654435761>>8%uint32(len(forms))]
			r.Log(form.Name)
			err := form.Write(db, Args{
				ID:       id.Draw(r, "id"),
				Other:    id.Draw(r, "other"),
				NewID:    500 + id.Draw(r, "new id"),
				SKU:      sku.Draw(r, "sku"),
				NewSKU:   sku.Draw(r, "new sku"),
				Category: rapid.SampledFrom(Universe.Categories).Draw(r, "category"),
				N:        id.Draw(r, "n"),
			})
			if err == nil { // a write fails when it meets a taken key, which must be harmless too
				succeeded++
			}
			return err
		}
		db := rapid.Map(rapid.IntRange(0, 1), func(i int) *gorm.DB { return f.Instances[i].DB })
		r.Repeat(map[string]func(*rapid.T){
			"write": func(r *rapid.T) { _ = write(db.Draw(r, "instance")) },
			"transaction": func(r *rapid.T) {
				_ = db.Draw(r, "instance").Transaction(func(tx *gorm.DB) error {
					if err := write(tx); err != nil {
						return err
					}
					_ = tx.Transaction(write)
					Check(r, f.Compare(Universe))
					return rapid.SampledFrom([]error{nil, nil, errUndo}).Draw(r, "end")
				})
			},
			"": func(r *rapid.T) { Check(r, f.Compare(Universe)) },
		})
		for _, in := range f.Instances {
			Check(r, errors.Join(in.Cache.Close(), Must(in.DB.DB()).Close()))
		}
	})
	if succeeded < 20 {
		t.Errorf("only %d writes succeeded", succeeded)
	}
}

func testSharedTransaction(t *testing.T, database Database) {
	f := NewFleet(t, database, SuiteRows, gorm.Config{})
	Check(t, f.Compare(Universe))
	Check(t, f.Instances[0].DB.Transaction(func(tx *gorm.DB) error {
		var writers sync.WaitGroup
		errs := make([]error, SuiteRows)
		for i := range errs {
			writers.Go(func() { errs[i] = FormArgs.bump(tx, int64(i+1)) })
		}
		writers.Wait()
		return errors.Join(errs...)
	}))
	Check(t, f.Compare(Universe))
}

func testTwoDatabasesOnOnePrefix(t *testing.T, database Database) {
	production := NewFleet(t, database, 3, gorm.Config{}, gorm.Config{})
	Must(production.Instances[0].ByID.Warm(t.Context(), cacheaside.WarmUp[int64]{Keys: []int64{1}}))
	Must(production.Instances[1].ByID.Get(t.Context(), 1))
	if s := production.Instances[1].ByID.Stats(); s.Hits != 1 || s.FilterScans != 0 {
		t.Errorf("the instances of one database do not share entries and filters: %+v", s)
	}
	Check(t, production.Compare(Universe))

	connect := database(t)
	staging := &Fleet{Truth: testutil.Connect(t, connect(), gorm.Config{})}
	Seed(t, staging.Truth, SuiteRows) // more than production's filters know
	Check(t, staging.Truth.Exec("UPDATE items SET stock = -stock").Error)
	staging.Instances = []*Instance{
		NewInstance(t, testutil.Connect(t, connect(), gorm.Config{}), production.Redis, cacheaside.Options{}),
	}
	Check(t, errors.Join(staging.Compare(Universe), production.Compare(Universe)))
}
