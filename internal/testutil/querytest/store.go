// Package querytest is the part of the tests of queries and foreign keys that runs on
// every database and in every kind of deployment. Its tables are those of a small store.
//
// Most tests cache a query as a [Page], run a write, and check whether the query was loaded again and whether its
// answer equals the database's. [Differential] does the same with random queries and writes. Start at [Store], in
// store.go, and then at [Run].
package querytest

import (
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// The models.
type (
	// Brand has products, which outlive it.
	Brand struct {
		ID            int64
		Name, Country string
	}
	// Product has a category that is not case-sensitive.
	Product struct {
		ID             int64
		Name, Category string
		Price, Stock   int64
		BrandID        *int64
		Brand          *Brand
		Tags           []Tag `gorm:"many2many:product_tags"`
		Reviews        []Review
		DeletedAt      gorm.DeletedAt
	}
	// Tag is many-to-many with products.
	Tag struct {
		ID   int64
		Name string
	}
	// Author has reviews, which outlive it.
	Author struct {
		ID   int64
		Name string
	}
	// Review is deleted with its product, and with the review that it answers.
	Review struct {
		ID, ProductID      int64
		AuthorID, ParentID *int64
		Author             *Author
		Rating             int64
		Body               string
		DeletedAt          gorm.DeletedAt
	}
	// Vote is deleted with its review.
	Vote struct {
		ID, ReviewID int64
		Token        string `gorm:"uniqueIndex"`
	}
)

const tablesSQL = `
	CREATE TABLE brands (id KEY, name TEXT, country TEXT);
	CREATE TABLE tags (id KEY, name TEXT);
	CREATE TABLE authors (id KEY, name TEXT);
	CREATE TABLE products (id KEY, name TEXT, category ANYCASE DEFAULT 'lamps', ` +
	`price bigint DEFAULT 0, stock bigint DEFAULT 0, brand_id bigint, deleted_at TIME,
		FOREIGN KEY (brand_id) REFERENCES brands (id) ON DELETE SET NULL ON UPDATE CASCADE);
	CREATE TABLE product_tags (product_id bigint, tag_id bigint, PRIMARY KEY (product_id, tag_id),
		FOREIGN KEY (product_id) REFERENCES products (id) ON DELETE CASCADE ON UPDATE CASCADE,
		FOREIGN KEY (tag_id) REFERENCES tags (id) ON DELETE CASCADE ON UPDATE CASCADE);
	CREATE TABLE reviews (id KEY, product_id bigint NOT NULL, author_id bigint, parent_id bigint, ` +
	`rating bigint DEFAULT 3, body TEXT, deleted_at TIME,
		FOREIGN KEY (product_id) REFERENCES products (id) ON DELETE CASCADE ON UPDATE CASCADE,
		FOREIGN KEY (author_id) REFERENCES authors (id) ON DELETE SET NULL ON UPDATE SET NULL,
		FOREIGN KEY (parent_id) REFERENCES reviews (id) ON DELETE CASCADE);
	CREATE TABLE votes (id KEY, review_id bigint NOT NULL, token varchar(64) UNIQUE,
		FOREIGN KEY (review_id) REFERENCES reviews (id) ON DELETE CASCADE ON UPDATE CASCADE)`

const text = "varchar(64) NOT NULL DEFAULT ''"

// columnTypes turns the placeholders in tablesSQL into each dialect's types.
var columnTypes = map[string]*strings.Replacer{
	"sqlite": strings.NewReplacer(
		"id KEY", "id integer PRIMARY KEY",
		"TEXT", text,
		"ANYCASE", "text COLLATE NOCASE",
		"TIME", "datetime",
	),
	"postgres": strings.NewReplacer(
		"id KEY", "id bigserial PRIMARY KEY",
		"TEXT", text,
		"ANYCASE", "citext",
		"TIME", "timestamptz",
	),
	"mysql": strings.NewReplacer(
		"id KEY", "id bigint AUTO_INCREMENT PRIMARY KEY",
		"TEXT", text,
		"ANYCASE", "varchar(64)",
		"TIME", "datetime(3) NULL",
	),
}

// Exec runs statements that are separated by semicolons, one by one.
func Exec(db *gorm.DB, statements string) error {
	for statement := range strings.SplitSeq(statements, ";") {
		if err := db.Exec(statement).Error; err != nil {
			return fmt.Errorf("%s: %w", statement, err)
		}
	}
	return nil
}

// CreateTables creates the store's tables, without rows.
func CreateTables(t testing.TB, db *gorm.DB) {
	if db.Name() == "postgres" {
		cachetest.Check(t, Exec(db, "CREATE EXTENSION citext"))
	}
	cachetest.Check(t, Exec(db, columnTypes[db.Name()].Replace(tablesSQL)))
}

// Seed fills the tables. Odd products are lamps, and even ones desks. Product 7 has
// brand 2, tags 1 and 2, and reviews 1 to 12, of which the first two are by author 4.
// Product 8 has tag 3 and reviews 13 to 15. Review n has vote n.
func Seed(t testing.TB, db *gorm.DB, products int64) {
	cachetest.Check(t, Exec(db, `
		INSERT INTO brands (name, country) VALUES ('a', 'de'), ('b', 'fr'), ('c', 'it');
		INSERT INTO tags (name) VALUES ('a'), ('b'), ('c');
		INSERT INTO authors (name) VALUES ('a'), ('b'), ('c'), ('d')`))
	rows := make([]Product, products)
	for i := range rows {
		id := int64(i + 1)
		rows[i] = Product{
			Name:     fmt.Sprint("p", id),
			Category: []string{"desks", "lamps"}[id%2],
			Price:    10 * id,
			Stock:    5,
			BrandID:  testutil.Ptr(1 + id%3),
		}
	}
	cachetest.Check(t, db.CreateInBatches(rows, 1000).Error)
	cachetest.Check(t, Exec(db, "INSERT INTO product_tags VALUES (7, 1), (7, 2), (8, 3)"))
	for id := int64(1); id <= 15; id++ {
		review := Review{ProductID: 7 + id/13, AuthorID: testutil.Ptr(1 + id%2), Rating: id % 5}
		if id <= 2 {
			review.AuthorID = testutil.Ptr(int64(4))
		}
		cachetest.Check(t, db.Create(&review).Error)
		cachetest.Check(t, db.Create(&Vote{ReviewID: id, Token: fmt.Sprint("v", id)}).Error)
	}
}

// Deployment is the servers and settings that a Store's cache uses.
type Deployment struct {
	Redis   redis.UniversalClient
	Options cacheaside.Options
	Near    cacheaside.Near
}

// Store is a database with an instance that reads it. Truth is a handle on that database without a cache.
type Store struct {
	Truth *gorm.DB
	Cache *cacheaside.Cache
	// Writers holds the instance's own handle. With Redis and no near cache, where the instance sees another's
	// writes at once, it also holds the handle of a worker: a second instance without lookups.
	Writers []*gorm.DB
	Policy  cacheaside.Policy
	Connect func() gorm.Dialector
}

// NewStore creates and seeds the tables in a new database, and opens the cache.
func NewStore(t testing.TB, database cachetest.Database, d Deployment, products int64) *Store {
	s := &Store{Connect: database(t), Policy: cacheaside.Policy{TTL: time.Hour, NullTTL: time.Hour, Near: d.Near}}
	s.Truth = testutil.Connect(t, s.Connect(), gorm.Config{})
	CreateTables(t, s.Truth)
	Seed(t, s.Truth, products)
	d.Options.Prefix = fmt.Sprint("p", stores.Add(1)) // the deployment's servers may be in use for other stores
	s.Writers = []*gorm.DB{testutil.Connect(t, s.Connect(), gorm.Config{})}
	// GORM has a data race when related models are first used side by side. Parsing Product parses those too.
	cachetest.Check(t, (&gorm.Statement{DB: s.Writers[0]}).Parse(&Product{}))
	s.Cache = cachetest.Open(t, s.Writers[0], d.Redis, d.Options)
	if d.Redis != nil && d.Near == cacheaside.NearOff {
		prepared := gorm.Config{PrepareStmt: true, SkipDefaultTransaction: true}
		s.Writers = append(s.Writers, testutil.Connect(t, s.Connect(), prepared))
		cachetest.Open(t, s.Writers[1], d.Redis, d.Options)
	}
	cachetest.Ready(t, s.Cache)
	return s
}

var stores atomic.Int64

// Writer returns the worker's handle if there is a worker, and otherwise the instance's own.
func (s *Store) Writer() *gorm.DB { return s.Writers[len(s.Writers)-1] }

// Loader runs a query, and returns its result as text.
type Loader func(tx *gorm.DB) (string, error)

// Finding returns the Loader of a query that is scanned into a T.
func Finding[T any](query func(tx *gorm.DB) *gorm.DB) Loader {
	return func(tx *gorm.DB) (string, error) {
		var found T
		if err := query(tx).Find(&found).Error; err != nil {
			return "", err
		}
		encoded, err := json.Marshal(found)
		return string(encoded), err
	}
}

// Raw returns the Loader of some SQL, whose rows it reads one by one.
func Raw(query string, args ...any) Loader {
	return func(tx *gorm.DB) (answer string, err error) {
		rows, err := tx.Raw(query, args...).Rows()
		if err != nil {
			return "", err
		}
		defer rows.Close()
		cells := make([]sql.NullString, len(cachetest.Must(rows.Columns())))
		into := make([]any, len(cells))
		for i := range cells {
			into[i] = &cells[i]
		}
		for err == nil && rows.Next() {
			err = rows.Scan(into...)
			answer += fmt.Sprintln(cells)
		}
		return answer, errors.Join(err, rows.Err())
	}
}

// Page is one cached query of a store.
type Page struct {
	*cacheaside.Lookup[string, int]
	t     testing.TB
	store *Store
	load  Loader
}

var pages atomic.Int64

// Page declares a Query with one key, 0, whose loader is load.
func (s *Store) Page(t testing.TB, load Loader) Page {
	name := fmt.Sprint("page", pages.Add(1))
	loadKey := func(tx *gorm.DB, _ int) (string, error) { return load(tx) }
	lookup := cachetest.Must(cacheaside.Query(s.Cache, name, loadKey, s.Policy))
	return Page{lookup, t, s, load}
}

// Reloads reads the page, checks it against the database, and reports whether that took a load.
func (p Page) Reloads() bool {
	p.t.Helper()
	before := p.Stats().Loads
	got, err := p.Get(p.t.Context(), 0)
	cachetest.Check(p.t, err)
	loaded := p.Stats().Loads > before
	if want := cachetest.Must(p.load(p.store.Truth)); got != want {
		p.t.Errorf("the cache has\n%s\nand the database\n%s", got, want)
	}
	return loaded
}

// AwaitHit reads the page until it is cached. That usually takes one load. But a write's intent ends in the
// background, and on a busy machine it can outlast the moment for which a reader waits, which then caches nothing.
func (p Page) AwaitHit() {
	p.t.Helper()
	testutil.Eventually(p.t, "the page is cached", func() bool { return !p.Reloads() })
}

// StaysAfter checks that the page is a hit after each write.
func (p Page) StaysAfter(writes ...string) { p.t.Helper(); p.after(writes, false) }

// ReloadsAfter checks that the page is loaded again after each write.
func (p Page) ReloadsAfter(writes ...string) { p.t.Helper(); p.after(writes, true) }

func (p Page) after(writes []string, reloads bool) {
	p.t.Helper()
	for _, write := range writes {
		p.AwaitHit()
		cachetest.Check(p.t, Exec(p.store.Writer(), write))
		if p.Reloads() != reloads {
			p.t.Errorf("after %s: reloaded is %v; whole tables: %v", write, !reloads, p.Stats().WholeTables)
		}
	}
}
