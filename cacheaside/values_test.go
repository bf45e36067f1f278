package cacheaside_test

import (
	"context"
	"database/sql/driver"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/gin-gonic/gin"
	"github.com/google/uuid"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// secret keeps its state private, and masks it in JSON.
type secret struct{ text string }

func (s secret) Value() (driver.Value, error) { return s.text, nil }
func (secret) MarshalJSON() ([]byte, error)   { return []byte(`"***"`), nil }
func (s *secret) Scan(v any) error            { s.text, _ = v.(string); return nil }

type awkward struct {
	ID       uuid.UUID `gorm:"type:uuid"`
	Hidden   string    `json:"-"`
	Zero     *int
	Absent   *int
	Secret   secret
	Settings map[string]any `gorm:"serializer:json"`
	Address  netip.Addr     `gorm:"serializer:json"`
	Bytes    []byte
	At       time.Time
	Tags     []cachetest.Tag `gorm:"many2many:awkward_tags"`
}

func TestHitEqualsTheQueryAndIsTheCallersOwn(t *testing.T) {
	t.Parallel()
	for _, near := range []cacheaside.Near{cacheaside.NearOff, cacheaside.NearAll} {
		onEither(t, 1, func(t *testing.T, w *world) {
			db, cache := w.open(defaults)
			row := awkward{
				ID: uuid.New(), Hidden: "bad \xff utf-8", Zero: testutil.Ptr(0), Secret: secret{"hunter2"},
				Bytes: []byte{0, 1}, Address: netip.MustParseAddr("10.1.2.3"),
				Settings: map[string]any{"list": []any{1, "two", nil}}, Tags: []cachetest.Tag{{Name: "a"}, {Name: "b"}},
				At: time.Date(2026, 3, 4, 5, 6, 7, 123456789, time.FixedZone("", 5*3600+1800)),
			}
			check(t, errors.Join(db.AutoMigrate(&row), db.Create(&row).Error))
			load := func(tx *gorm.DB, id uuid.UUID) (row awkward, err error) {
				err = tx.Preload("Tags").Take(&row, "id = ?", id).Error
				return row, err
			}
			onTags := cacheaside.Policy{DependsOn: []any{&cachetest.Tag{}}, Near: near}
			preloaded := must(cacheaside.Query(cache, "awkward", load, onTags))
			withFilter := cacheaside.Policy{Bloom: filtered.Bloom, Near: near}
			byID := must(cacheaside.ByID[awkward, uuid.UUID](cache, withFilter))
			cachetest.Ready(t, cache)
			truth := must(load(w.outside, row.ID))
			for range 3 {
				got := must(preloaded.Get(t.Context(), row.ID))
				if !reflect.DeepEqual(got, truth) || got.Address != truth.Address {
					t.Fatalf("got  %#v\nwant %#v", got, truth)
				}
				got.Tags[0].Name, *got.Zero, got.Bytes[0], got.Settings["list"] = "mine", 9, 9, nil
			}
			want(t, "loads", preloaded.Stats().Loads, 1)

			want(t, "by UUID", must(byID.Get(t.Context(), row.ID)).Secret, row.Secret)
			check(t, db.Model(&awkward{}).Where("id = ?", row.ID.String()).Update("hidden", "new").Error)
			want(t, "after a write", must(byID.Get(t.Context(), row.ID)).Hidden, "new")
		})
	}
}

func checkEmptyIsAHit[V any](t *testing.T, cache *cacheaside.Cache, name string, empty V) {
	lookup := must(cacheaside.Query(cache, name, func(*gorm.DB, string) (V, error) { return empty, nil }, onItems))
	for range 2 {
		want(t, name, reflect.DeepEqual(must(lookup.Get(t.Context(), "")), empty), true)
	}
	want(t, name+" hits", lookup.Stats().Hits, 1)
}

func TestEmptyValuesAreHits(t *testing.T) {
	t.Parallel()
	onEither(t, 1, func(t *testing.T, w *world) {
		_, cache := w.open(defaults)
		checkEmptyIsAHit(t, cache, "string", "")
		checkEmptyIsAHit(t, cache, "zero", 0)
		checkEmptyIsAHit(t, cache, "empty", []item{})
		checkEmptyIsAHit(t, cache, "nil", []item(nil))
	})
}

func TestStructKeysAndCounts(t *testing.T) {
	t.Parallel()
	type filter struct {
		Category string
		MinStock *int
	}
	db, cache := inProcess(t, 9).open(defaults)
	count := must(cacheaside.Query(cache, "count", func(tx *gorm.DB, f filter) (n int64, err error) {
		err = tx.Model(&item{}).Where("category = ? AND stock >= ?", f.Category, *f.MinStock).Count(&n).Error
		return n, err
	}, onItems))
	get := func(least int) int64 { return must(count.Get(t.Context(), filter{"c0", &least})) }
	want(t, "counts", [3]int64{get(0), get(4), get(4)}, [3]int64{3, 2, 2})
	want(t, "loads: keys are equal by value", count.Stats().Loads, 2)
	check(t, db.Delete(&item{}, 7).Error)
	want(t, "after a delete", get(4), 1)
}

func TestLargeValueIsServedAndNotCached(t *testing.T) {
	t.Parallel()
	_, cache := inProcess(t, 1).open(cacheaside.Options{MaxValueBytes: 1000})
	text := must(cacheaside.Query(cache, "text", func(_ *gorm.DB, n int) (string, error) {
		return strings.Repeat("x", n), nil
	}, onItems))
	for _, n := range []int{900, 900, 1100, 1100} {
		want(t, "length", len(must(text.Get(t.Context(), n))), n)
	}
	want(t, "loads and oversized", [2]int64{text.Stats().Loads, text.Stats().Oversized}, [2]int64{3, 2})
}

func TestHostileKeysStayText(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	_, cache := w.open(defaults)
	bySKU := must(cacheaside.ByColumn[item, string](cache, "sku", plain))
	for _, key := range []string{"", "1 OR 1=1", "p1' --", "}{ \r\n*", strings.Repeat("k", 1<<20)} {
		if _, err := bySKU.Get(t.Context(), key); !errors.Is(err, gorm.ErrRecordNotFound) {
			t.Errorf("%.20q: %v", key, err)
		}
	}
	for _, key := range must(w.redis.Keys(t.Context(), "*").Result()) {
		want(t, "a short, plain key", len(key) < 250 && !strings.ContainsAny(key, " \n"), true)
	}
}

func TestTenantsAndGinContexts(t *testing.T) {
	t.Parallel()
	onEither(t, 3, func(t *testing.T, w *world) {
		db, cache := w.open(defaults)
		check(t, db.Callback().Query().Before("gorm:query").Register("test:tenant", func(tx *gorm.DB) {
			if tx.Statement.Context.Value("role") != nil {
				t.Error("a value that Partition did not read reached the load")
			}
			tx.Where("category = ?", tx.Statement.Context.Value("tenant"))
		}))
		policy := filtered
		policy.Partition = func(ctx context.Context) string { return ctx.Value("tenant").(string) }
		lookup := must(cacheaside.ByID[item, int64](cache, policy))
		cachetest.Ready(t, cache)

		gin.SetMode(gin.TestMode)
		router := gin.New()
		router.GET("/:tenant", func(c *gin.Context) {
			c.Set("tenant", c.Param("tenant"))
			c.Set("role", "admin")
			if _, err := lookup.Get(c, 1); err != nil {
				c.Status(http.StatusNotFound)
			}
		})
		sees := func(tenant string) bool {
			response := httptest.NewRecorder()
			router.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/"+tenant, nil))
			return response.Code == http.StatusOK
		}
		together(100, func(i int) { want(t, "only c0 sees row 1", sees([]string{"c0", "c1"}[i%2]), i%2 == 0) })
		check(t, db.Model(&item{ID: 1}).Update("category", "c1").Error)
		want(t, "after it moved", [2]bool{sees("c0"), sees("c1")}, [2]bool{false, true})
	})
}

func failure[T any](_ T, err error) error { return err }

func TestBadSetUpFailsAtStartUp(t *testing.T) {
	t.Parallel()
	type pair struct {
		A, B int `gorm:"primaryKey"`
	}
	type hooked struct {
		ID     int
		Notify func() `gorm:"-"`
	}
	type network struct {
		ID string `gorm:"type:inet"`
	}
	w := inProcess(t, 1)
	db, cache := w.open(defaults)
	_, isolated := w.open(cacheaside.Options{Memcached: memcache.New("127.0.0.1:" + testutil.FreePort(t))})
	byID := func(p cacheaside.Policy) error { return failure(cacheaside.ByID[item, int64](cache, p)) }
	count := func(*gorm.DB, string) (int, error) { return 0, nil }
	must(cacheaside.Query(cache, "taken", count, onItems))
	for cause, err := range map[string]error{
		"2 primary key fields": failure(cacheaside.ByID[pair, int](cache, plain)),
		"hooked.Notify":        failure(cacheaside.ByID[hooked, int](cache, plain)),
		"SQL type inet":        failure(cacheaside.ByID[network, string](cache, plain)),
		"key type string":      failure(cacheaside.ByID[item, string](cache, plain)),
		"must be a struct":     failure(cacheaside.ByID[*item, int64](cache, plain)),
		"not declared unique":  failure(cacheaside.ByColumn[item, string](cache, "category", plain)),
		`no column "nope"`:     failure(cacheaside.ByColumn[item, string](cache, "nope", plain)),
		"name is taken":        failure(cacheaside.Query(cache, "taken", count, onItems)),
		"Bloom.Column": failure(cacheaside.Query(cache, "q", count, cacheaside.Policy{
			DependsOn: onItems.DependsOn, Bloom: filtered.Bloom,
		})),
		"TTL -1s":                   byID(cacheaside.Policy{TTL: -time.Second}),
		"Jitter 1.5":                byID(cacheaside.Policy{Jitter: 1.5}),
		"HardTTL and StaleOnError":  byID(cacheaside.Policy{HardTTL: time.Hour}),
		"Bloom.Keys 0":              byID(cacheaside.Policy{Bloom: cacheaside.Bloom{FalsePositiveRate: 0.1}}),
		"FalsePositiveRate -1":      byID(cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 1, FalsePositiveRate: -1}}),
		"need Redis beside":         failure(cacheaside.ByID[item, int64](isolated, filtered)),
		"already has an open cache": failure(cacheaside.Open(db, nil, defaults)),
		"MaxLoads -1":               failure(cacheaside.Open(w.outside, nil, cacheaside.Options{MaxLoads: -1})),
		`Prefix "{a}"`:              failure(cacheaside.Open(w.outside, nil, cacheaside.Options{Prefix: "{a}"})),
	} {
		if err == nil || !strings.HasPrefix(err.Error(), "cacheaside: ") || !strings.Contains(err.Error(), cause) {
			t.Errorf("want an error that names %q, got %v", cause, err)
		}
	}
}

func TestCacheCanBeClosedAndOpenedAgain(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	n := w.node(defaults, plain)
	n.stock(1)
	check(t, n.cache.Close())
	n.setStock(1, 50)
	if _, err := n.Get(t.Context(), 1); err == nil {
		t.Error("a closed cache answered")
	}
	n.Lookup = must(cacheaside.ByID[item, int64](cachetest.Open(t, n.db, nil, defaults), plain))
	n.stock(1)
	n.setStock(1, 51)
	want(t, "stock", n.stock(1), 51)
}
