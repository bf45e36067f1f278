package cacheaside_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func send(cache *cacheaside.Cache, method, query string) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	cache.Handler().ServeHTTP(response, httptest.NewRequest(method, "/admin/cache?"+query, nil))
	return response
}

func TestHandlerPurgesOnEveryInstance(t *testing.T) {
	t.Parallel()
	type pair struct{ A, B int64 }
	w := onRedis(t, 3)
	start := func() (*cacheaside.Cache, func() string) {
		n := w.node(defaults, plain)
		bySKU := must(cacheaside.ByColumn[item, string](n.cache, "sku", plain))
		sum := must(cacheaside.Query(n.cache, "sum", func(tx *gorm.DB, p pair) (int64, error) {
			return stockIn(tx, p.A) + stockIn(tx, p.B), nil
		}, plain))
		scope := n.cache.Scope(plain).On(n.db)
		cachetest.Ready(t, n.cache)
		return n.cache, func() string {
			return fmt.Sprint(n.stock(1), n.stock(2), must(bySKU.Get(t.Context(), "p3")).Stock,
				must(sum.Get(t.Context(), pair{1, 2})), stockIn(scope, 1))
		}
	}
	admin, _ := start()
	_, read := start()
	for query, after := range map[string]string{
		"lookup=items.id&key=2":         "0 1 0 2 1", // like Invalidate, it also reaches the table's queries
		"lookup=items.sku&key=p3":       "0 0 1 2 1",
		`lookup=sum&key={"A":1,"B":2}`:  "0 0 0 2 0",
		`lookup=sum&key={"A":90,"B":2}`: "0 0 0 0 0",
		"lookup=items.id":               "1 1 0 0 0",
		"lookup=(scope)":                "0 0 0 0 1",
		"table=items":                   "1 1 1 2 1",
	} {
		check(t, w.outside.Exec("UPDATE items SET stock = 0").Error)
		check(t, admin.InvalidateTables(t.Context(), "items"))
		read()
		read()
		check(t, w.outside.Exec("UPDATE items SET stock = 1").Error)
		want(t, query, send(admin, http.MethodDelete, query).Code, http.StatusNoContent)
		want(t, "after "+query, read(), after)
	}
	for query, status := range map[string]int{
		"":                            400,
		"key=1":                       400,
		"lookup=items.id&kye=1":       400,
		"lookup=items.id&key=1&key=2": 400,
		"lookup=items.id&key=%zz":     400,
		"table=items&lookup=sum":      400,
		"lookup=items.id&key=x":       400,
		"lookup=items.id&key=1+2":     400,
		`lookup=sum&key={"C":1}`:      400,
		"lookup=(scope)&key=1":        400,
		"lookup=none":                 404,
		"table=none":                  404,
	} {
		want(t, query, send(admin, http.MethodDelete, query).Code, status)
	}
}

func TestHandlerPurgesEveryScopeOrOne(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 1)
	db, cache := w.open(defaults)
	first := cache.Scope(cacheaside.Policy{TTL: time.Minute}).On(db)
	second := cache.Scope(cacheaside.Policy{TTL: time.Hour}).On(db)
	read := func() string { return fmt.Sprint(stockIn(first, 1), stockIn(second, 1)) }
	read()
	check(t, w.outside.Exec("UPDATE items SET stock = 7").Error)
	send(cache, http.MethodDelete, "lookup=(scope)%232")
	want(t, "after a purge of the second", read(), "1 7")
	check(t, w.outside.Exec("UPDATE items SET stock = 8").Error)
	send(cache, http.MethodDelete, "lookup=(scope)")
	want(t, "after a purge of all", read(), "8 8")
}

func TestHandlerGivesStats(t *testing.T) {
	t.Parallel()
	n := inProcess(t, 3).node(defaults, plain)
	n.stock(1)
	var stats cacheaside.Stats
	check(t, json.Unmarshal(send(n.cache, http.MethodGet, "table=items").Body.Bytes(), &stats))
	want(t, "first reads", stats.Lookups["items.id"].MissReasons.First, 1)
	want(t, "POST", send(n.cache, http.MethodPost, "table=items").Code, http.StatusMethodNotAllowed)
	want(t, "purges", len(n.cache.Stats().Invalidations), 0)
	check(t, n.cache.Close())
	want(t, "a purge after Close", send(n.cache, http.MethodDelete, "table=items").Code, http.StatusServiceUnavailable)
}
