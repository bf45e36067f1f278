package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/example/shop"
	"github.com/ginshield/ginshield/internal/testutil"
)

const admin = testutil.AdminToken

type step struct {
	route, token, body string
	status             int
	contains           string
}

// play sends the steps to the shops in turn, so that each reads what another wrote.
func play(t *testing.T, shops []testutil.Shop, steps ...step) {
	t.Helper()
	for i, s := range steps {
		status, body := shops[i%len(shops)].Do(s.route, s.token, s.body)
		if status != s.status || !strings.Contains(body, s.contains) {
			t.Errorf("%s: got %d %.300s, want %d with %s", s.route, status, body, s.status, s.contains)
		}
	}
}

// firstProductGets returns a condition that holds when a request for product 1 is answered with a status.
func firstProductGets(s testutil.Shop, want int) func() bool {
	return func() bool {
		status, _ := s.Do("GET /products/1", "", "")
		return status == want
	}
}

var contract = []step{
	{"GET /products/1", "", "", 200,
		`{"id":1,"sku":"SKU-000001","name":"Product 1","category":"books","price":137,"stock":100}`},
	{"GET /products/1%20OR%201", "", "", 400, ""},
	{"GET /products/201", "", "", 404, ""},
	{"GET /products?category=new", "", "", 200, "[]"},
	{"POST /products", "user-1", `{"sku": "lamp"}`, 401, ""},
	{"POST /products", admin, `{"sku": "lamp", "category": "new", "price": 5, "stock": 1}`, 201, `"id":201`},
	{"GET /products/201", "", "", 200, `"sku":"lamp"`},
	{"GET /products?category=new", "", "", 200, `[{"id":201`},
	{"GET /products/sku/lamp", "", "", 200, `"id":201`},
	{"GET /products/search?q=duct+19", "", "", 200, `[{"id":19,`},
	{"GET /products/search?q=%25", "", "", 200, "[]"},
	{"POST /products", admin, `{"sku": "lamp"}`, 409, ""},
	{"POST /products", admin, `{"sku": "x", "price": 1.5}`, 400, "price"},
	{"POST /products", admin, `{"name": "` + strings.Repeat("x", 64<<10) + `"}`, 413, ""},
	{"PATCH /products/201", admin, `{"sku": ""}`, 400, "SKU"},
	{"PATCH /products/201", admin, `{"sku": "light", "price": 0}`, 200,
		`"sku":"light","name":"","category":"new","price":0,"stock":1`},
	{"GET /products/sku/light", "", "", 200, `"price":0`},
	{"GET /products/sku/lamp", "", "", 404, ""},
	{"PATCH /products/201", admin, `{}`, 200, `"light"`},
	{"PATCH /products/999", admin, `{"price": 1}`, 404, ""},
	{"POST /products/201/buy", "", "", 401, ""},
	{"POST /products/201/buy", "user-1", "", 200, `"stock":0`},
	{"GET /products/201", "", "", 200, `"stock":0`},
	{"POST /products/201/buy", "user-1", "", 409, ""},
	{"GET /products/1/details", "", "", 200,
		`"stock":100,"brand":{"id":1,"name":"Brand 1"},"tags":[{"id":1,"name":"Tag 1"},{"id":11,"name":"Tag 11"}]}`},
	{"GET /products/201/details", "", "", 200, `"stock":0,"brand":null,"tags":[]`},
	{"GET /products/999/reviews", "", "", 404, ""},
	{"GET /products/201/reviews", "", "", 200, "[]"},
	{"GET /products/201/reviews/count", "", "", 200, "0"},
	{"POST /products/201/reviews", "", `{"text": "Bright"}`, 401, ""},
	{"POST /products/201/reviews", "user-900", `{}`, 400, "Text"},
	{"POST /products/201/reviews", "user-900", `{"text": "Bright"}`, 201, `"text":"Bright"`},
	{"GET /products/201/reviews", "", "", 200, `"author":{"name":"User 900"},"text":"Bright"`},
	{"PATCH /me", "user-900", `{"name": "A buyer"}`, 200, ""},
	{"GET /products/201/reviews", "", "", 200, `"name":"A buyer"`},
	{"GET /products/201/reviews/count", "", "", 200, "1"},
	{"GET /catalog?page=11", "", "", 200, `[{"id":201`},
	{"GET /catalog?page=0", "", "", 400, "page"},
	{"DELETE /products/201", admin, "", 204, ""},
	{"GET /products/201", "", "", 404, ""},
	{"GET /catalog?page=11", "", "", 200, "[]"},
	{"POST /products", admin, `{"id": 201, "sku": "its reviews have gone with it"}`, 201, ""},
	{"GET /products/201/reviews", "", "", 200, "[]"},
	{"DELETE /products/1", admin, "", 204, ""},
	{"GET /products?category=books", "", "", 200, `[{"id":193,`},
	{"GET /me", "user-7", "", 200, `{"id":7}`},
	{"GET /admin/stats", "user-7", "", 401, ""},
	{"GET /metrics", "", "", 200, `ginshield_cache_reads_total{lookup="products.id",result="hit"}`},
	{"GET /", "", "", 200, "<canvas"},
}

func TestShop(t *testing.T) {
	start := testutil.BuildShop(t, testutil.ModuleDir(t))
	fleet := func(flags ...string) []testutil.Shop {
		file := filepath.Join(t.TempDir(), "db")
		flags = append(flags, "-products", "200", "-db", file, "-redis", "redis://"+testutil.AnyRedis(t))
		return []testutil.Shop{start(flags...), start(flags...)}
	}

	t.Run("alone", func(t *testing.T) {
		s := start("-products", "200", "-db", "")
		play(t, []testutil.Shop{s}, contract...)
		if !s.Stop(syscall.SIGTERM) || !strings.Contains(s.Output(), "curl -i http://"+s.Addr) {
			t.Errorf("no clean exit, or no welcome:\n%s", s.Output())
		}
	})
	t.Run("two instances", func(t *testing.T) { play(t, fleet(), contract...) })

	t.Run("the last item is sold once", func(t *testing.T) {
		shops := fleet("-ip-limit", "1000/s")
		statuses := make([]int, 150)
		var buyers sync.WaitGroup
		for i := range statuses {
			buyers.Go(func() { statuses[i], _ = shops[i%2].Do("POST /products/3/buy", "user-1", "") })
		}
		buyers.Wait()
		counts := map[int]int{}
		for _, status := range statuses {
			counts[status]++
		}
		if counts[200] != 100 || counts[409] != 50 {
			t.Error(counts)
		}
	})

	t.Run("a hammering client is banned everywhere", func(t *testing.T) {
		shops := fleet("-ip-limit", "5/h", "-ban-after", "10")
		for _, s := range shops {
			testutil.Eventually(t, "403", firstProductGets(s, 403))
		}
		play(t, shops,
			step{"GET /admin/bans", admin, "", 200, `"127.0.0.1"`},
			step{"DELETE /admin/bans?subject=127.0.0.1", admin, "", 204, ""})
		play(t, shops[1:], step{"GET /products/1", "", "", 200, ""})
		testutil.Eventually(t, "200", firstProductGets(shops[0], 200))
	})

	t.Run("another program's writes show", func(t *testing.T) {
		file := filepath.Join(t.TempDir(), "db")
		s := []testutil.Shop{start("-products", "200", "-db", file, "-ip-limit", "100000/s")}
		play(t, s, contract[0], contract[2], contract[3])
		other := testutil.Connect(t, sqlite.Open(file+"?_busy_timeout=30000"), gorm.Config{})
		const writes = "INSERT INTO products (sku, category) VALUES ('lamp', 'new'); DELETE FROM products WHERE id = 1"
		if err := other.Exec(writes).Error; err != nil {
			t.Fatal(err)
		}
		testutil.Eventually(t, "404", firstProductGets(s[0], 404))
		play(t, s, contract[6:9]...)
	})

	t.Run("a hit is no query", func(t *testing.T) {
		s := start("-products", "200")
		queries := func() int64 {
			var stats shop.Stats
			if _, body := s.Do("GET /admin/stats", admin, ""); json.Unmarshal([]byte(body), &stats) != nil {
				t.Fatal(body)
			}
			return stats.DBQueries
		}
		before := queries()
		play(t, []testutil.Shop{s}, contract[0], contract[0], contract[2])
		if got := queries() - before; got != 1 {
			t.Errorf("%d queries", got)
		}
	})
}

func TestBadFlagsFailAtStartUp(t *testing.T) {
	_, err := shop.New(t.Context(), shop.Config{DBFile: os.DevNull + "/db"})
	if err == nil || !strings.Contains(err.Error(), os.DevNull) {
		t.Errorf("got %v", err)
	}
}
