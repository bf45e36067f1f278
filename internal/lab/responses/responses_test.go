// Package responses compares cached routes with the same routes uncached, beside gin-contrib's middlewares.
package responses

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/gin-contrib/cors"
	gingzip "github.com/gin-contrib/gzip"
	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware/pagecache"
)

const users, items = 20, 30

var origins = []string{"", "https://a.example", "https://b.example"}

func must[T any](v T, err error) T { return cachetest.Must(v, err) }

// userKey is a context key that is not a string, which Gin allows from version 1.11.
type userKey struct{}

// site has users, who are makers, and their items. Without a cache it is the same program, less one middleware.
func site(t *testing.T, db *gorm.DB, cache *cacheaside.Cache) *httptest.Server {
	public, private := func(*gin.Context) {}, func(*gin.Context) {}
	if cache != nil {
		pages := pagecache.New(cache)
		public, private = pages.Public(cacheaside.Policy{}), pages.Private(cacheaside.Policy{}, userKey{})
	}
	signIn := func(c *gin.Context) {
		c.Header("X-Request-Id", c.GetHeader("X-Request-Id"))
		var user cachetest.Maker
		if id, _ := strconv.Atoi(c.GetHeader("Authorization")); db.Take(&user, id).Error == nil {
			c.Set(userKey{}, user)
		}
	}
	showItem := func(c *gin.Context) {
		var item cachetest.Item
		if err := db.WithContext(c).Preload("Tags").Take(&item, must(strconv.Atoi(c.Param("id")))).Error; err != nil {
			c.JSON(http.StatusNotFound, gin.H{"error": err.Error()})
			return
		}
		c.Writer.Header().Add("Vary", "Accept-Language")
		c.JSON(http.StatusOK, gin.H{"item": item, "language": c.GetHeader("Accept-Language")})
	}
	showOwn := func(c *gin.Context) {
		stored, _ := c.Get(userKey{})
		user, _ := stored.(cachetest.Maker)
		must(0, db.Where("maker_id = ?", user.ID).Order("id").Find(&user.Items).Error)
		c.Header("Cache-Control", "private, no-cache")
		c.JSON(http.StatusOK, user)
	}
	router, compress := gin.New(), gingzip.Gzip(gingzip.DefaultCompression)
	router.Use(cors.New(cors.Config{AllowOrigins: origins[1:], AllowMethods: []string{http.MethodGet}}), signIn)
	for _, r := range []struct {
		path            string
		cached, handler gin.HandlerFunc
	}{{"/items/:id", public, showItem}, {"/own", private, showOwn}} {
		router.GET("/plain"+r.path, r.cached, r.handler)
		router.GET("/before"+r.path, compress, r.cached, r.handler)
		router.GET("/after"+r.path, r.cached, compress, r.handler)
	}
	server := httptest.NewServer(router)
	t.Cleanup(server.Close)
	server.Client().Transport.(*http.Transport).DisableCompression = true
	return server
}

type reply struct {
	status int
	header http.Header
	body   string // decompressed
}

func get(server *httptest.Server, path string, header http.Header) reply {
	request := must(http.NewRequest(http.MethodGet, server.URL+path, nil))
	request.Host, request.Header = "shop.example", header
	response := must(server.Client().Do(request)) //nolint:bodyclose // closed below, which it does not see through must
	defer response.Body.Close()
	var body io.Reader = response.Body
	if response.Header.Get("Content-Encoding") == "gzip" {
		body = must(gzip.NewReader(body))
	}
	return reply{response.StatusCode, response.Header, string(must(io.ReadAll(body)))}
}

// String leaves out the headers that the cache adds, and those of the transport.
func (r reply) String() string {
	header := maps.Clone(r.header)
	for _, name := range []string{"Etag", "Cache-Status", "Date", "Content-Length"} {
		delete(header, name)
	}
	if r.status == http.StatusNotFound { // on which gzip removes CORS's Vary too, unless the cache is between them
		delete(header, "Vary")
	}
	return fmt.Sprint(r.status, header, r.body)
}

type fleet struct {
	dbs      []*gorm.DB
	cached   []*httptest.Server
	uncached *httptest.Server
}

func newFleet(t *testing.T, database cachetest.Database) (f fleet) {
	connect, rdb := database(t), testutil.Client(t, testutil.Redis(t).Addr)
	truth := testutil.Connect(t, connect(), gorm.Config{})
	cachetest.Seed(t, truth, items)
	must(0, truth.Create(make([]cachetest.Maker, users)).Error)
	f.uncached = site(t, truth, nil)
	for range 2 {
		db := testutil.Connect(t, connect(), gorm.Config{})
		cache := cachetest.Open(t, db, rdb, cacheaside.Options{})
		cachetest.Ready(t, cache)
		f.dbs = append(f.dbs, db)
		f.cached = append(f.cached, site(t, db, cache))
	}
	return f
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func write(r *rand.Rand, db *gorm.DB) error {
	item, user := &cachetest.Item{ID: 1 + r.Int64N(4)}, 1+r.Int64N(users)
	return pick(r,
		func() error { return db.Model(item).Update("stock", r.IntN(100)).Error },
		func() error { return db.Model(item).Update("maker_id", user).Error },
		func() error { return db.Model(&cachetest.Maker{ID: user}).Update("name", fmt.Sprint(r.Int())).Error },
		func() error { return db.Model(item).Association("Tags").Replace(&cachetest.Tag{ID: 1 + r.Int64N(2)}) },
		func() error { return db.Delete(item).Error },
		func() error { return db.Unscoped().Model(item).Update("deleted_at", nil).Error },
	)()
}

// browse makes some requests as a user, or for 0 as nobody. It returns how many have hit.
func (f fleet) browse(r *rand.Rand, user, requests int) (hits int, err error) {
	for range requests {
		path := pick(r, "/plain", "/before", "/after") + pick(r, "/own", fmt.Sprint("/items/", 1+r.IntN(4)))
		header := http.Header{
			"Authorization":   {strconv.Itoa(user)},
			"Cookie":          {fmt.Sprint("user=", user)},
			"X-Request-Id":    {fmt.Sprint(r.Int())},
			"Origin":          {pick(r, origins...)},
			"Accept-Encoding": pick(r, nil, []string{"gzip"}),
			"Accept-Language": pick(r, nil, []string{"de"}),
		}
		got, want := get(pick(r, f.cached...), path, header), get(f.uncached, path, header)
		if got.String() != want.String() {
			err = errors.Join(err, fmt.Errorf("%s with %v:\n  cached   %v\n  uncached %v", path, header, got, want))
		}
		if got.header.Get("Cache-Status") == "ginshield; hit" {
			hits++
		}
	}
	return hits, err
}

func TestNoResponseDiffersFromAnUncachedInstances(t *testing.T) {
	const rounds, requestsEach = 40, 6
	f, writes := newFleet(t, servers.Postgres(t)), rand.New(rand.NewPCG(1, 1))
	hits := make([]int, 1+users)
	for round := range rounds {
		must(0, write(writes, pick(writes, f.dbs...)))
		var browsing sync.WaitGroup
		for user := range hits {
			browsing.Go(func() {
				n, err := f.browse(rand.New(rand.NewPCG(uint64(round), uint64(user))), user, requestsEach)
				hits[user] += n
				if err != nil {
					t.Error(err)
				}
			})
		}
		browsing.Wait()
	}
	t.Logf("%d requests, and each user's hits: %v", rounds*requestsEach*len(hits), hits)
	if fewest := slices.Min(hits[1:]); fewest < rounds*requestsEach/2 {
		t.Errorf("some user has had only %d hits, so little has been compared", fewest)
	}
}

func TestEachEncodingHasItsOwnETag(t *testing.T) {
	f := newFleet(t, testutil.SQLite)
	for _, path := range []string{"/before/items/1", "/after/items/1"} {
		tags := map[string]string{}
		for _, encoding := range []string{"gzip", "identity"} {
			header := http.Header{"Accept-Encoding": {encoding}, "Origin": {origins[1]}}
			whole := get(f.cached[0], path, header)
			tags[encoding] = whole.header.Get("Etag")
			isCompressed := whole.header.Get("Content-Encoding") == "gzip"
			if !strings.HasPrefix(tags[encoding], `"`) || isCompressed != (encoding == "gzip") {
				t.Errorf("%s in %s: %v", path, encoding, whole.header)
			}
			header.Set("If-None-Match", tags[encoding])
			again := get(f.cached[1], path, header)
			if again.status != http.StatusNotModified || again.body != "" {
				t.Errorf("%s in %s, with its ETag: %v", path, encoding, again)
			}
			for _, name := range []string{"Etag", "Vary", "Access-Control-Allow-Origin"} {
				if !slices.Equal(again.header[name], whole.header[name]) {
					t.Errorf("%s in %s: the 304 has %s %q, want %q",
						path, encoding, name, again.header[name], whole.header[name])
				}
			}
		}
		if tags["gzip"] == tags["identity"] {
			t.Errorf("%s: both have %s", path, tags["gzip"])
		}
	}
}
