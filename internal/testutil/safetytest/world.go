// Package safetytest checks guarantee G11 on any database: that each reader gets what the
// database would give it, across migrations, sessions, and writes that their SQL does not show.
//
// A test creates a [World], warms a query on an [Instance], changes something, and then compares the instance's
// answer with the database's through [Instance.Read]. Start in world.go.
package safetytest

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// Run runs every case that applies to a database.
func Run(t *testing.T, database cachetest.Database) {
	t.Run("Migrations", func(t *testing.T) { testMigrations(t, database) })
	t.Run("Stops", func(t *testing.T) { testStops(t, database) })
	t.Run("SameColumns", func(t *testing.T) { testMigrationsThatKeepTheColumns(t, database) })
	t.Run("AddOns", func(t *testing.T) { testMigrationsOfAddOns(t, database) })
	t.Run("OtherDatabase", func(t *testing.T) { testStopBesideAnotherDatabase(t, database) })
	t.Run("UnreadCode", func(t *testing.T) { testSessionsThatUnreadCodeChanges(t, database) })
	t.Run("Sessions", func(t *testing.T) { testSessions(t, database) })
	t.Run("Reads", func(t *testing.T) { testReads(t, database) })
	t.Run("Writes", func(t *testing.T) { testWrites(t, database) })
	t.Run("Triggers", func(t *testing.T) { testTriggersThatAssign(t, database) })
	t.Run("Transactions", func(t *testing.T) { testReadsInTransactions(t, database) })
	t.Run("DirectWrites", func(t *testing.T) { testDirectWrites(t, database) })
}

// Product is the model. The World has 1 and 2, called "lamp" and "desk", with a stock of 10.
type Product struct {
	ID    int64
	Name  string `gorm:"uniqueIndex;size:8"`
	Stock int64
}

// World is a database and a Redis. Truth is a handle on that database without a cache.
type World struct {
	T       *testing.T
	Connect func() gorm.Dialector
	Truth   *gorm.DB
	Redis   *redis.Client
	// Kind is "sqlite", "postgres", "mysql" or "mysql mariadb".
	Kind string
}

// NewWorld creates the products in a new database, and then runs the setUp statements.
func NewWorld(t *testing.T, database cachetest.Database, setUp ...string) *World {
	w := &World{T: t, Connect: database(t), Redis: testutil.Client(t, testutil.AnyRedis(t))}
	w.Truth = testutil.Connect(t, w.Connect(), gorm.Config{})
	w.Kind = kindOf(w.Truth)
	cachetest.Check(t, w.Truth.AutoMigrate(&Product{}))
	cachetest.Check(t, w.Truth.Create([]Product{{Name: "lamp", Stock: 10}, {Name: "desk", Stock: 10}}).Error)
	w.Exec(w.Truth, setUp...)
	return w
}

// kindOf returns the value of World.Kind for a database.
func kindOf(db *gorm.DB) string {
	if db.Name() != "mysql" {
		return db.Name()
	}
	var version string
	err := db.Raw("SELECT version()").Scan(&version).Error
	if err == nil && strings.Contains(version, "MariaDB") {
		return "mysql mariadb"
	}
	return db.Name()
}

// appliesTo returns a function that reports whether a case applies to the database. Its argument lists the kinds of
// database that the case is for, separated by spaces. An empty list stands for all kinds.
func appliesTo(t *testing.T, database cachetest.Database) func(only string) bool {
	kind := kindOf(testutil.Connect(t, database(t)(), gorm.Config{}))
	return func(only string) bool {
		for word := range strings.FieldsSeq(only) {
			if strings.Contains(kind, word) {
				return true
			}
		}
		return only == ""
	}
}

// Exec runs statements one by one.
func (w *World) Exec(db *gorm.DB, statements ...string) {
	w.T.Helper()
	for _, statement := range statements {
		if err := db.Exec(statement).Error; err != nil {
			w.T.Fatalf("%s: %v", statement, err)
		}
	}
}

// Instance stands for one process with a cache.
type Instance struct {
	*World
	DB     *gorm.DB
	Cache  *cacheaside.Cache
	Scoped *gorm.DB // DB with a scope on every query
}

// Lasting is a policy under which nothing expires during a test.
var Lasting = cacheaside.Policy{TTL: time.Hour, NullTTL: time.Hour}

// Open starts an instance.
func (w *World) Open() Instance { return w.OpenOn(testutil.Connect(w.T, w.Connect(), gorm.Config{})) }

// OpenOn starts an instance on a given handle.
func (w *World) OpenOn(db *gorm.DB) Instance {
	cache := cachetest.Open(w.T, db, w.Redis, cacheaside.Options{})
	return Instance{w, db, cache, cache.Scope(Lasting).On(db)}
}

// Products returns a lookup by id.
func (in Instance) Products() *cacheaside.Lookup[Product, int64] {
	return cachetest.Must(cacheaside.ByID[Product, int64](in.Cache, Lasting))
}

// Stats returns the figures of the reads through scopes.
func (in Instance) Stats() cacheaside.LookupStats { return in.Cache.Stats().Lookups["(scope)"] }

// Answer returns a query's rows as text, or "error".
func Answer(db *gorm.DB, query string, args ...any) string {
	var rows []map[string]any
	if db.Raw(query, args...).Find(&rows).Error != nil {
		return "error"
	}
	for _, row := range rows {
		for name, value := range row {
			if pointer, isPointer := value.(*any); isPointer { // as SQLite's driver has it for a computed column
				row[name] = *pointer
			}
		}
	}
	return fmt.Sprint(rows)
}

// Read compares the scope's answer with that of a handle without a cache, and reports whether it was a hit.
func (in Instance) Read(truth *gorm.DB, query string, args ...any) (hit bool) {
	in.T.Helper()
	before := in.Stats()
	got := Answer(in.Scoped, query, args...)
	after := in.Stats()
	if want := Answer(truth, query, args...); got != want {
		in.T.Errorf("%s:\n got %s\nwant %s", query, got, want)
	}
	return after.Hits+after.NullHits > before.Hits+before.NullHits
}

// Warm reads a query until it is a hit, and fails the test if four reads are not enough. It does not count the reads
// that find the cache unavailable, as it is while a background check takes in a change of the schema.
func (in Instance) Warm(query string, args ...any) {
	in.T.Helper()
	for range 4 {
		hit := false
		testutil.Eventually(in.T, "the cache is available", func() bool {
			before := in.Stats().MissReasons.Unavailable
			hit = in.Read(in.Truth, query, args...)
			return in.Stats().MissReasons.Unavailable == before
		})
		if hit {
			return
		}
	}
	in.T.Fatalf("%s is not cached: %+v", query, in.Stats())
}
