package bench

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/example/shop"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/ratelimit"
)

const shopProducts = 2000

var categories = []string{"books", "games", "garden", "kitchen", "music", "shoes", "tools", "toys"}

// page is one of the shop's pages, named after its lookup. Its keys are numbered from 0, the most popular first.
type page struct {
	name  string
	keys  uint64
	path  func(n uint64) string
	truth func(db *gorm.DB, n uint64) []byte
}

func pageOf[V, K any](name, path string, keys uint64, key func(uint64) K, load func(*gorm.DB, K) (V, error)) page {
	return page{
		name:  name,
		keys:  keys,
		path:  func(n uint64) string { return fmt.Sprintf(path, key(n)) },
		truth: func(db *gorm.DB, n uint64) []byte { return must(json.Marshal(must(load(db, key(n))))) },
	}
}

// productOf spreads the popular products over the table.
func productOf(n uint64) int64 { return int64(1 + n*997%shopProducts) }

var pages = []page{
	pageOf("GET /products/:id/details", "/products/%d/details", shopProducts, productOf, shop.LoadDetails),
	pageOf("reviews", "/products/%d/reviews", shopProducts, productOf, shop.LoadReviews),
	pageOf("review-count", "/products/%d/reviews/count", shopProducts, productOf, shop.LoadReviewCount),
	pageOf("shelf", "/products?category=%s", 8, func(n uint64) string { return categories[n] }, shop.LoadShelf),
	pageOf("catalog", "/catalog?page=%d", shopProducts/20, func(n uint64) int { return int(n + 1) }, shop.LoadCatalog),
}

// A mix is the shares of sales, reviews, moves between categories, renames, new products and deletes.
type mix [6]int

var usualMix, evenMix = mix{70, 20, 3, 3, 2, 2}, mix{1, 1, 1, 1, 1, 1}

// visitor reads one shop and writes through another, on the same database and Redis.
type visitor struct {
	tb             testing.TB
	reader, writer *shop.Shop
	random         *rand.Rand
	created        int
	seen           map[string]string // by path; it is what an ideal cache holds
	reads, changed map[string]int64  // by page
}

func newVisitor(tb testing.TB) *visitor {
	unlimited := ratelimit.PerSecond(1_000_000)
	cfg := shop.Config{
		DBFile:     filepath.Join(tb.TempDir(), "db"),
		Products:   shopProducts,
		Redis:      testutil.Client(tb, testutil.Redis(tb).Addr),
		IPLimit:    unlimited,
		UserLimit:  unlimited,
		AdminToken: "admin",
		TTL:        time.Hour,
		Logger:     testutil.Quiet,
	}
	v := &visitor{
		tb:      tb,
		random:  rand.New(rand.NewPCG(1, 1)),
		seen:    map[string]string{},
		reads:   map[string]int64{},
		changed: map[string]int64{},
	}
	for _, s := range []**shop.Shop{&v.writer, &v.reader} {
		*s = must(shop.New(tb.Context(), cfg))
		tb.Cleanup(func() { must(0, (*s).Close()) })
		must(0, (*s).Cache.Ready(tb.Context()))
	}
	must(0, v.writer.DB.Exec("UPDATE products SET stock = 1000000").Error)
	return v
}

func (v *visitor) send(to *shop.Shop, method, path, token, body string) *httptest.ResponseRecorder {
	request, response := httptest.NewRequest(method, path, strings.NewReader(body)), httptest.NewRecorder()
	request.Header.Set("Authorization", "Bearer "+token)
	to.Router.ServeHTTP(response, request)
	if response.Code >= 300 && response.Code != http.StatusNotFound {
		v.tb.Fatalf("%s %s: %d %s", method, path, response.Code, response.Body)
	}
	return response
}

func (v *visitor) zipf(keys uint64) uint64 { return rand.NewZipf(v.random, 1.1, 1, keys-1).Uint64() }

func (v *visitor) read(p page, n uint64) {
	response := v.send(v.reader, http.MethodGet, p.path(n), "", "")
	if response.Code == http.StatusNotFound { // the product is gone, and the page's lookup was not asked
		return
	}
	answer := string(p.truth(v.writer.DB.DB, n))
	if response.Body.String() != answer {
		v.tb.Fatalf("%s is stale", p.path(n))
	}
	v.reads[p.name]++
	if v.seen[p.path(n)] != answer {
		v.seen[p.path(n)] = answer
		v.changed[p.name]++
	}
}

// write makes one random write. It sells and reviews products in proportion to how often they are read, and moves
// and deletes all products equally often.
func (v *visitor) write(shares mix) {
	var kinds []int
	for kind, share := range shares {
		for range share {
			kinds = append(kinds, kind)
		}
	}
	popular := fmt.Sprint("/products/", productOf(v.zipf(shopProducts)))
	random := fmt.Sprint("/products/", 1+v.random.IntN(shopProducts))
	user, category := fmt.Sprint("user-", 1+v.random.IntN(500)), categories[v.random.IntN(len(categories))]
	v.created++
	newProduct := fmt.Sprintf(`{"sku": "new-%d", "category": "%s"}`, v.created, category)
	w := [][4]string{
		{http.MethodPost, popular + "/buy", user, ""},
		{http.MethodPost, popular + "/reviews", user, `{"text": "Good"}`},
		{http.MethodPatch, random, "admin", `{"category": "` + category + `"}`},
		{http.MethodPatch, "/me", user, fmt.Sprintf(`{"name": "Name %d"}`, v.created)},
		{http.MethodPost, "/products", "admin", newProduct},
		{http.MethodDelete, random, "admin", ""},
	}[kinds[v.random.IntN(len(kinds))]]
	v.send(v.writer, w[0], w[1], w[2], w[3])
}

// hitRates returns each page's hit rate in percent, and that of an ideal cache. It reads every key before it counts.
func hitRates(tb testing.TB, requests, percentWrites int, shares mix) (ours, ideal map[string]float64) {
	v := newVisitor(tb)
	for _, p := range pages {
		for n := range p.keys {
			v.read(p, n)
		}
	}
	clear(v.reads)
	clear(v.changed)
	warm := v.reader.Cache.Stats().Lookups
	for range requests {
		p := pages[v.random.IntN(len(pages))]
		if v.random.IntN(100) >= percentWrites {
			v.read(p, v.zipf(p.keys))
		} else {
			v.write(shares)
		}
	}
	ours, ideal = map[string]float64{}, map[string]float64{}
	for name, reads := range v.reads {
		loads := v.reader.Cache.Stats().Lookups[name].Loads - warm[name].Loads
		ours[name] = 100 - 100*float64(loads)/float64(reads)
		ideal[name] = 100 - 100*float64(v.changed[name])/float64(reads)
	}
	return ours, ideal
}

func TestPagesHitNearlyAsOftenAsAnIdealCache(t *testing.T) {
	ours, ideal := hitRates(t, 20_000, 5, usualMix)
	for _, p := range pages {
		if ours[p.name] < ideal[p.name]-5 || ideal[p.name] > 99.9 {
			t.Errorf("%s: %.1f%% hits, and %.1f%% in an ideal cache", p.name, ours[p.name], ideal[p.name])
		}
	}
}

func BenchmarkPages(b *testing.B) {
	for _, run := range []struct {
		percent int
		shares  mix
	}{{1, usualMix}, {5, usualMix}, {20, usualMix}, {5, evenMix}} {
		ours, ideal := hitRates(b, 30_000, run.percent, run.shares)
		fmt.Printf("%2d%% writes %-16v hits, and ideal:", run.percent, fmt.Sprint(run.shares))
		for _, p := range pages {
			fmt.Printf("  %s %.1f %.1f", p.name, ours[p.name], ideal[p.name])
		}
		fmt.Println()
	}
}
