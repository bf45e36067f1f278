package shop

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
)

func init() { gin.SetMode(gin.TestMode) }

// seeded opens a database file, and seeds it with a number of products.
func seeded(t *testing.T, file string, products int) *Database {
	t.Helper()
	db, err := OpenDatabase(file, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { db.Close() })
	if err := db.Seed(t.Context(), products); err != nil {
		t.Fatal(err)
	}
	return db
}

func TestReopenedDatabaseKeepsItsIDAndIsNotSeededAgain(t *testing.T) {
	dir := t.TempDir()
	first := seeded(t, filepath.Join(dir, "shop.db"), 3)
	again := seeded(t, filepath.Join(dir, "shop.db"), 10)
	other := seeded(t, filepath.Join(dir, "other.db"), 0)
	if again.id != first.id || other.id == first.id {
		t.Errorf("the ids are %q and %q for one file, and %q for another", first.id, again.id, other.id)
	}
	if products, err := LoadCatalog(again.DB, 1); len(products) != 3 || err != nil {
		t.Errorf("got %d products, %v", len(products), err)
	}
}

func TestOnlyQueriesOfProductsAreCounted(t *testing.T) {
	db := seeded(t, filepath.Join(t.TempDir(), "shop.db"), 3)
	before, _ := db.Queries()
	_, productsErr := LoadShelf(db.DB, "")
	_, reviewsErr := LoadReviews(db.DB, 1)
	if err := errors.Join(productsErr, reviewsErr); err != nil {
		t.Fatal(err)
	}
	if total, peak := db.Queries(); total != before+1 || peak != 1 {
		t.Errorf("%d queries, and %d at once", total-before, peak)
	}
	db.ResetPeak()
	if _, peak := db.Queries(); peak != 0 {
		t.Errorf("the peak is %d after a reset", peak)
	}
}

func TestPoolBoundsTheQueriesThatWaitOutTheirDelayAtOnce(t *testing.T) {
	for size, want := range map[int]time.Duration{0: time.Second, 1: 6 * time.Second, 2: 3 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			var db Database
			db.SetPool(size)
			began := time.Now()
			var queries sync.WaitGroup
			for range 6 {
				queries.Go(func() { db.wait(t.Context(), time.Second) })
			}
			queries.Wait()
			if took := time.Since(began); took != want {
				t.Errorf("six queries of a second on a pool of %d took %v, want %v", size, took, want)
			}
		})
	}
}

func TestRequestCountsUnderTheOneLayerThatAnsweredIt(t *testing.T) {
	type layers = []cacheaside.Layer
	const near, database = cacheaside.FromNearCache, cacheaside.FromDatabase
	for _, c := range []struct {
		met    layers
		status int
		hangUp bool
		want   cacheaside.Layer
	}{
		{status: http.StatusOK, want: byHandler},
		{met: layers{near}, status: http.StatusOK, want: near},
		{met: layers{near, database, near}, status: http.StatusOK, want: database},
		{status: http.StatusForbidden, want: byBan},
		{status: http.StatusTooManyRequests, want: byLimit},
		{status: http.StatusServiceUnavailable, want: byShed},
		{met: layers{database}, status: http.StatusServiceUnavailable, hangUp: true, want: byTimeout},
	} {
		var s Shop
		var own Tally
		ctx, hangUp := context.WithCancel(own.Context(t.Context()))
		router := gin.New()
		router.GET("/", s.countByLayer, func(request *gin.Context) {
			for _, layer := range c.met {
				reach(request, layer)
			}
			if c.hangUp {
				hangUp()
			}
			request.Status(c.status)
		})
		router.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
		hangUp()

		for _, tally := range []*Tally{&s.requests, &own} {
			got, total := tally.Counts()
			if total != 1 || !maps.Equal(got, map[cacheaside.Layer]int64{c.want: 1}) {
				t.Errorf("%+v: got %v", c, got)
			}
		}
	}
}

func TestErrorChoosesTheStatusAndIsNotShownToTheClient(t *testing.T) {
	for err, want := range map[error]int{
		gorm.ErrForeignKeyViolated: http.StatusNotFound,
		cacheaside.ErrOverloaded:   http.StatusServiceUnavailable,
		context.DeadlineExceeded:   http.StatusServiceUnavailable,
		errors.New("disk is full"): http.StatusInternalServerError,
	} {
		response := httptest.NewRecorder()
		c, _ := gin.CreateTestContext(response)
		failWith(c, fmt.Errorf("loading: %w", err))
		saysRetry := response.Header().Get("Retry-After") != ""
		if response.Code != want || saysRetry != (want == http.StatusServiceUnavailable) {
			t.Errorf("%v: got %d %v, want %d", err, response.Code, response.Header(), want)
		}
		if strings.Contains(response.Body.String(), err.Error()) {
			t.Errorf("the client sees %s", response.Body)
		}
	}
}

func TestBadConfigIsNamed(t *testing.T) {
	for cause, cfg := range map[string]Config{
		"products -1":       {Products: -1},
		"ban-after -1":      {BanAfter: -1},
		"db-delay -1ns":     {DBDelay: -1},
		"db-pool -1":        {DBPool: -1},
		"products 10000001": {Products: 10_000_001},
		"in :memory:":       {DBFile: ":memory:"},
	} {
		if _, err := New(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %q, got %v", cause, err)
		}
	}
}
