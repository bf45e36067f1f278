package querytest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"testing"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// sample has a column of each common type, and a hook.
type sample struct {
	ID      uint64
	Flag    bool
	Small   int8
	Ratio   float32
	Amount  float64 `gorm:"type:decimal(10,2)"`
	Label   string
	Maybe   *string
	Null    sql.NullInt64
	Blob    []byte
	At      time.Time
	Options map[string]any `gorm:"serializer:json"`
	Found   int            `gorm:"-"`
}

// AfterFind counts its own calls.
func (s *sample) AfterFind(*gorm.DB) error {
	s.Found++
	if s.Label == "refused" {
		return errors.New("the hook has refused")
	}
	return nil
}

// outcome is all that a read gives its caller.
type outcome struct {
	Value any
	Rows  int64
	Err   string
}

// form is one way to read through GORM.
type form func(db *gorm.DB) outcome

// into returns a form that reads into a new T.
func into[T any](read func(db *gorm.DB, dest *T) *gorm.DB) form {
	return func(db *gorm.DB) outcome {
		var dest T
		done := read(db, &dest)
		return outcome{dest, done.RowsAffected, fmt.Sprint(done.Error, errors.Is(done.Error, gorm.ErrRecordNotFound))}
	}
}

func finding[T any](query func(db *gorm.DB) *gorm.DB) form {
	return into(func(db *gorm.DB, dest *T) *gorm.DB { return query(db).Find(dest) })
}

func scanning[T any](query string, args ...any) form {
	return into(func(db *gorm.DB, dest *T) *gorm.DB { return db.Raw(query, args...).Scan(dest) })
}

func returning[T any](read func(ctx context.Context, db *gorm.DB) (T, error)) form {
	return func(db *gorm.DB) outcome {
		value, err := read(context.Background(), db)
		return outcome{Value: value, Err: fmt.Sprint(err)}
	}
}

type total struct {
	Category string
	Total    float64
}

var cachedForms = map[string]form{
	"First":                into(func(db *gorm.DB, p *Product) *gorm.DB { return db.First(p, 7) }),
	"First of none":        into(func(db *gorm.DB, p *Product) *gorm.DB { return db.First(p, 700) }),
	"First into a pointer": into(func(db *gorm.DB, p **Product) *gorm.DB { return db.First(p, 7) }),
	"First by its own key": into(func(db *gorm.DB, p *Product) *gorm.DB { p.ID = 8; return db.First(p) }),
	"Take into a used row": into(func(db *gorm.DB, p *Product) *gorm.DB {
		p.Stock = 99
		return db.Select("name").Take(p, 7)
	}),
	"Take of one column": into(func(db *gorm.DB, p *Product) *gorm.DB { return db.Select("name").Take(p, 7) }),
	"Last":               into(func(db *gorm.DB, p *Product) *gorm.DB { return db.Last(p) }),
	"FirstOrInit": into(func(db *gorm.DB, p *Product) *gorm.DB {
		return db.Attrs(Product{Stock: 3}).FirstOrInit(p, Product{Name: "new"})
	}),
	"Find": finding[[]Product](func(db *gorm.DB) *gorm.DB {
		return db.Where("category = ?", "LAMPS").Order("id").Limit(3).Offset(1)
	}),
	"Find of none": finding[[]Product](func(db *gorm.DB) *gorm.DB { return db.Where("price < ?", 0) }),
	"Find into a used list": into(func(db *gorm.DB, p *[]Product) *gorm.DB {
		*p = make([]Product, 4)
		return db.Order("id").Find(p, []int{1, 2})
	}),
	"Find into pointers": finding[[]*Product](func(db *gorm.DB) *gorm.DB { return db.Where(&Product{Price: 20}) }),
	"Find into an array": finding[[2]Product](byID),
	"Find into a map": finding[map[string]any](func(db *gorm.DB) *gorm.DB {
		return db.Model(&Product{}).Where("id = 7")
	}),
	"Find into a part": finding[[]struct{ Name string }](func(db *gorm.DB) *gorm.DB {
		return db.Model(&Product{}).Order("id")
	}),
	"Unscoped and Omit": finding[[]Product](func(db *gorm.DB) *gorm.DB {
		return db.Unscoped().Omit("name").Order("id")
	}),
	"MapColumns": finding[[]total](func(db *gorm.DB) *gorm.DB {
		return db.Table("tags").MapColumns(map[string]string{"name": "category"}).Order("id")
	}),
	"named arguments": finding[[]Tag](func(db *gorm.DB) *gorm.DB {
		return db.Where("name = @n OR id = @i", sql.Named("n", "a"), sql.Named("i", testutil.Ptr(3))).Order("id")
	}),
	"a subquery": finding[[]Product](func(db *gorm.DB) *gorm.DB {
		reviewed := db.Session(&gorm.Session{NewDB: true}).Model(&Review{}).Select("product_id")
		return db.Where("id IN (?)", reviewed).Order("id")
	}),
	"FindInBatches": into(func(db *gorm.DB, all *[]Product) *gorm.DB {
		var batch []Product
		return db.FindInBatches(&batch, 4, func(*gorm.DB, int) error { *all = append(*all, batch...); return nil })
	}),

	"Count": into(func(db *gorm.DB, n *int64) *gorm.DB {
		return db.Model(&Review{}).Where("product_id = ?", 7).Count(n)
	}),
	"Count of none": into(func(db *gorm.DB, n *int64) *gorm.DB {
		return db.Model(&Review{}).Where("product_id = ?", 1).Count(n)
	}),
	"Count distinct": into(func(db *gorm.DB, n *int64) *gorm.DB {
		return db.Model(&Review{}).Distinct("rating").Count(n)
	}),
	"Count groups": into(func(db *gorm.DB, n *int64) *gorm.DB {
		return db.Model(&Review{}).Group("product_id").Count(n)
	}),
	"Count and Find": into(func(db *gorm.DB, page *struct {
		N    int64
		Tags []Tag
	}) *gorm.DB {
		return db.Model(&Tag{}).Count(&page.N).Order("id").Limit(2).Find(&page.Tags)
	}),
	"Pluck": into(func(db *gorm.DB, names *[]string) *gorm.DB {
		return db.Model(&Tag{}).Order("id").Pluck("name", names)
	}),
	"Pluck NULLs": into(func(db *gorm.DB, ids *[]sql.NullInt64) *gorm.DB {
		return db.Model(&Review{}).Order("id").Pluck("parent_id", ids)
	}),

	"Scan": into(func(db *gorm.DB, totals *[]total) *gorm.DB {
		return db.Model(&Product{}).Select("category, avg(price) AS total").
			Group("category").Order("category").Scan(totals)
	}),
	"Scan of a number":       scanning[int]("SELECT max(price) FROM products"),
	"Scan of none":           scanning[[]total]("SELECT category FROM products WHERE id = ?", 0),
	"Scan of the first":      scanning[Tag]("SELECT * FROM tags ORDER BY id"),
	"Scan into a wrong type": scanning[int]("SELECT name FROM tags WHERE id = 1"),
	"Scan with WITH": scanning[[]string](
		"WITH some_tags (n) AS (SELECT name FROM tags) SELECT n FROM some_tags ORDER BY n"),
	"Scan of computed values": scanning[[]map[string]any](
		"SELECT count(*) AS n, avg(price) AS mean, min(name) AS least, NULL AS absent FROM products"),

	"Preload": finding[[]Product](func(db *gorm.DB) *gorm.DB {
		return db.Preload("Tags", byID).Preload("Brand").Order("id")
	}),
	"a nested Preload": into(func(db *gorm.DB, p *Product) *gorm.DB {
		return db.Preload("Reviews", byID).Preload("Reviews.Author").First(p, 7)
	}),
	"Preload with conditions": into(func(db *gorm.DB, p *Product) *gorm.DB {
		return db.Preload("Reviews", "id = ?", 3).First(p, 7)
	}),
	"Joins": finding[[]Review](func(db *gorm.DB) *gorm.DB {
		return db.Joins("Author").Order("reviews.id")
	}),
	"InnerJoins and Preload": finding[[]Product](func(db *gorm.DB) *gorm.DB {
		return db.InnerJoins("Brand").Preload("Tags", byID).Order("products.id")
	}),
	"a join in SQL": finding[[]Tag](func(db *gorm.DB) *gorm.DB {
		return db.Joins("JOIN product_tags ON tag_id = id AND product_id = ?", 7).Order("id")
	}),
	"Association": returning(func(_ context.Context, db *gorm.DB) (tags []Tag, err error) {
		err = db.Model(&Product{ID: 7}).Order("id").Association("Tags").Find(&tags)
		return tags, err
	}),

	"every type": finding[[]sample](func(db *gorm.DB) *gorm.DB { return db.Where("id < 3").Order("id") }),
	"every type, in maps": finding[[]map[string]any](func(db *gorm.DB) *gorm.DB {
		return db.Table("samples").Order("id")
	}),
	"every type as argument": finding[[]sample](func(db *gorm.DB) *gorm.DB {
		equal := map[string]any{"flag": true, "small": int8(-3), "null": sql.NullInt64{Int64: 4, Valid: true}}
		return db.Where(equal).Where("at <> ? AND amount > ?", time.Unix(5, 0), 0.5)
	}),
	"a hook that fails": into(func(db *gorm.DB, s *sample) *gorm.DB { return db.First(s, 3) }),
	"a hook that is left out": into(func(db *gorm.DB, s *sample) *gorm.DB {
		return db.Session(&gorm.Session{SkipHooks: true}).First(s, 3)
	}),
}

// genericForms returns reads through gorm.G. The scope is among the options, or else on the handle.
func genericForms(options ...clause.Expression) map[string]form {
	return map[string]form{
		"G.First": returning(func(ctx context.Context, db *gorm.DB) (Product, error) {
			return gorm.G[Product](db, options...).Preload("Brand", nil).Where("id = ?", 5).First(ctx)
		}),
		"G.Take of none": returning(func(ctx context.Context, db *gorm.DB) (Product, error) {
			return gorm.G[Product](db, options...).Where("id = ?", 500).Take(ctx)
		}),
		"G.Find": returning(func(ctx context.Context, db *gorm.DB) ([]Review, error) {
			author := clause.LeftJoin.Association("Author")
			return gorm.G[Review](db, options...).Joins(author, nil).Order("reviews.id").Find(ctx)
		}),
		"G.Count": returning(func(ctx context.Context, db *gorm.DB) (int64, error) {
			return gorm.G[Tag](db, options...).Count(ctx, "*")
		}),
		"G.Raw": returning(func(ctx context.Context, db *gorm.DB) ([]Tag, error) {
			return gorm.G[Tag](db, options...).Raw("SELECT * FROM tags WHERE id > ? ORDER BY id", 1).Find(ctx)
		}),
		"G with a result": returning(func(ctx context.Context, db *gorm.DB) (int64, error) {
			result := gorm.WithResult()
			_, err := gorm.G[Tag](db, append([]clause.Expression{result}, options...)...).Find(ctx)
			return result.RowsAffected, err
		}),
	}
}

// Scope checks that many forms of read give the same outcome with a scope as without, and which of them are cached.
func Scope(t *testing.T, database cachetest.Database, d Deployment) {
	s := NewStore(t, database, d, 10)
	at := time.Date(2026, 3, 4, 5, 6, 7, 0, time.UTC)
	cachetest.Check(t, s.Truth.AutoMigrate(&sample{}))
	cachetest.Check(t, s.Truth.Create([]sample{
		{
			Flag:    true,
			Small:   -3,
			Ratio:   0.1,
			Amount:  12.5,
			Label:   "ü\"'",
			Maybe:   testutil.Ptr(""),
			Null:    sql.NullInt64{Int64: 4, Valid: true},
			Blob:    []byte{0, 255},
			At:      at,
			Options: map[string]any{"a": 1},
		},
		{Blob: []byte{}, At: at}, {Label: "refused", At: at},
	}).Error)
	db, cached := s.Writers[0], s.Cache.Scope(s.Policy)
	onHandle := maps.Clone(cachedForms)
	maps.Copy(onHandle, genericForms())
	t.Run("on a query", func(t *testing.T) {
		s.compareCached(t, cachedForms, func() *gorm.DB { return db.Scopes(cached) })
	})
	t.Run("as an option", func(t *testing.T) {
		s.compareCached(t, genericForms(cached), func() *gorm.DB { return db })
	})
	t.Run("on a handle", func(t *testing.T) {
		s.compareCached(t, onHandle, func() *gorm.DB { return cached.On(db).Session(&gorm.Session{PrepareStmt: true}) })
	})
	t.Run("uncached", func(t *testing.T) { s.compareUncached(t, cached.On(db)) })
}

func (s *Store) scopeStats() cacheaside.LookupStats { return s.Cache.Stats().Lookups["(scope)"] }

func (s *Store) compareCached(t *testing.T, forms map[string]form, scoped func() *gorm.DB) {
	for name, read := range forms {
		want := read(s.Truth)
		var before cacheaside.LookupStats
		// Four rounds, since the first load may come before every writer knows of it, and the last hit is not scanned.
		for round := range 4 {
			before = s.scopeStats()
			if got := read(scoped()); !reflect.DeepEqual(got, want) {
				t.Errorf("%s, round %d:\n got %+v\nwant %+v", name, round, got, want)
			}
		}
		now := s.scopeStats()
		hits := now.Hits + now.NullHits + now.NearHits - before.Hits - before.NullHits - before.NearHits
		if hits == 0 || now.Loads > before.Loads || len(now.Uncached) > 0 {
			t.Fatalf("%s is not cached: %+v", name, now)
		}
	}
}

func (s *Store) compareUncached(t *testing.T, scoped *gorm.DB) {
	cachetest.Check(t, Exec(s.Truth, "CREATE VIEW german AS SELECT name FROM brands WHERE country = 'de'"))
	pick := func(sqlite, postgres, mysql string) string {
		return map[string]string{"sqlite": sqlite, "postgres": postgres, "mysql": mysql}[s.Truth.Name()]
	}
	inside := func(around func(db *gorm.DB, work func(*gorm.DB) error) error) form {
		return returning(func(_ context.Context, db *gorm.DB) (tag Tag, err error) {
			err = around(db, func(tx *gorm.DB) error { return tx.First(&tag).Error })
			return tag, err
		})
	}
	for reason, forms := range map[string][]form{
		"transaction": {
			inside(func(db *gorm.DB, work func(*gorm.DB) error) error { return db.Transaction(work) }),
			inside((*gorm.DB).Connection),
		},
		"locking clause": {scanning[Tag]("SELECT * FROM tags WHERE id = 1 FOR UPDATE")}, // an error on SQLite
		"clock or random function": {
			scanning[int]("SELECT count(*) FROM samples WHERE at < CURRENT_TIMESTAMP"),
			scanning[int]("SELECT count(*) FROM samples WHERE at < " + pick("date('now')", "'now'", "NOW()")),
			finding[[]Tag](func(db *gorm.DB) *gorm.DB {
				return db.Where("id = 1").Order(pick("random()", "random()", "rand()"))
			}),
		},
		"unknown function or variable": {
			scanning[string]("SELECT " + pick("sqlite_version", "version", "version") + "() FROM tags"),
		},
		"not an ordinary table": {
			scanning[[]string]("SELECT * FROM german"),
			scanning[int]("SELECT 1"),
			scanning[int]("SELECT 1 FROM no_such_table"),
			scanning[int]("SELECT 1 FROM " +
				pick("sqlite_master", "pg_class", "information_schema.tables") + " LIMIT 1"),
		},
		"not a SELECT": {scanning[[]Tag]("DELETE FROM tags WHERE id = 0")},
		"Rows or Row": {
			returning(func(_ context.Context, db *gorm.DB) (string, error) {
				return Raw("SELECT * FROM tags ORDER BY id")(db)
			}),
			returning(func(_ context.Context, db *gorm.DB) (n int, err error) {
				err = db.Table("tags").Select("max(id)").Row().Scan(&n)
				return n, err
			}),
		},
	} {
		for i, read := range forms {
			before, want := s.scopeStats(), read(s.Truth)
			for range 2 {
				if got := read(scoped); !reflect.DeepEqual(got, want) {
					t.Errorf("%s %d:\n got %+v\nwant %+v", reason, i, got, want)
				}
			}
			if now := s.scopeStats(); now.Uncached[reason] != before.Uncached[reason]+2 || now.LoadErrors > 0 {
				t.Errorf("%s %d: %+v", reason, i, now)
			}
		}
	}
	if wrong := scanning[int]("SELECT no_such_column FROM tags"); wrong(scoped) != wrong(s.Truth) {
		t.Errorf("got %v, want %v", wrong(scoped), wrong(s.Truth))
	}
}
