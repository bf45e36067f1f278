package ginshield_test

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

// instance is a whole application: router, limiter, blacklist, cache and SQLite.
type instance struct {
	*cachetest.Instance
	guard  *middleware.Guard
	router *gin.Engine
}

func newInstance(t *testing.T, db *gorm.DB, rdb *redis.Client, strikes int) instance {
	gin.SetMode(gin.TestMode)
	in := instance{Instance: cachetest.NewInstance(t, db, rdb, cacheaside.Options{}), router: gin.New()}
	in.guard = cachetest.Must(middleware.New(rdb, middleware.Options{
		User: middleware.UserFromContext("userID"), AutoBan: blacklist.AutoBan{Strikes: strikes},
		Budget: testutil.Patient, Logger: testutil.Quiet,
	}))
	t.Cleanup(func() { cachetest.Check(t, in.guard.Close()) })
	auth := func(c *gin.Context) { c.Set("userID", c.Query("user")) }
	item := func(c *gin.Context) {
		item, err := in.ByID.Get(c, cachetest.Must(strconv.ParseInt(c.Param("id"), 10, 64)))
		if errors.Is(err, gorm.ErrRecordNotFound) {
			c.Status(http.StatusNotFound)
			return
		}
		c.String(http.StatusOK, "stock %d", cachetest.Must(item, err).Stock)
	}
	in.router.Use(in.guard.Blacklist())
	in.router.GET("/ip/:id", in.guard.PerIP("site", ratelimit.PerHour(50)), item)
	in.router.Group("/user", auth, in.guard.PerUser("api", ratelimit.PerHour(50))).GET("/:id", item)
	return in
}

// get sends a request from the address from, with an X-Forwarded-For header that the number claim chooses.
func (in instance) get(path, from string, claim int) (int, string) {
	request, response := httptest.NewRequest(http.MethodGet, path, nil), httptest.NewRecorder()
	request.RemoteAddr = from + ":1234"
	request.Header.Set("X-Forwarded-For", fmt.Sprint("203.0.113.", claim%256))
	in.router.ServeHTTP(response, request)
	return response.Code, response.Body.String()
}

func aloneAndInAFleet(t *testing.T, strikes int, test func(t *testing.T, a, b instance)) {
	for _, name := range []string{"in process", "two instances on Redis"} {
		t.Run(name, func(t *testing.T) {
			connect := testutil.SQLite(t)
			db := testutil.Connect(t, connect(), gorm.Config{})
			cachetest.Seed(t, db, 10)
			if name == "in process" {
				only := newInstance(t, db, nil, strikes)
				test(t, only, only)
				return
			}
			addr := testutil.AnyRedis(t)
			test(t, newInstance(t, db, testutil.Client(t, addr), strikes),
				newInstance(t, testutil.Connect(t, connect(), gorm.Config{}), testutil.Client(t, addr), strikes))
		})
	}
}

func TestBurstOf200AdmitsExactly50(t *testing.T) {
	aloneAndInAFleet(t, 0, func(t *testing.T, a, b instance) {
		for path, from := range map[string]func(i int) string{
			"/ip/1":          func(int) string { return "198.51.100.4" },
			"/user/1?user=7": func(i int) string { return fmt.Sprint("198.51.100.", i) },
		} {
			var admitted, refused atomic.Int64
			var clients sync.WaitGroup
			for i := range 200 {
				clients.Go(func() {
					switch status, _ := []instance{a, b}[i%2].get(path, from(i), i); status {
					case http.StatusOK:
						admitted.Add(1)
					case http.StatusTooManyRequests:
						refused.Add(1)
					}
				})
			}
			clients.Wait()
			if admitted.Load() != 50 || refused.Load() != 150 {
				t.Errorf("%s: %d admitted, %d refused", path, admitted.Load(), refused.Load())
			}
		}
	})
}

func TestHammeringEarnsABanAndAnUnbanEndsIt(t *testing.T) {
	aloneAndInAFleet(t, 20, func(t *testing.T, a, b instance) {
		for subject, path := range map[string]string{"198.51.100.4": "/ip/1", "user:7": "/user/1?user=7"} {
			gets := func(in instance, want int) func() bool {
				return func() bool {
					status, _ := in.get(path, "198.51.100.4", 0)
					return status == want
				}
			}
			testutil.Eventually(t, "the hammering is banned", gets(a, http.StatusForbidden))
			banned := cachetest.Must(blacklist.ParseSubject(subject))
			hasBan := func(in instance) bool {
				_, ok := in.guard.Bans().Check(banned)
				return ok
			}
			testutil.Eventually(t, "the other instance has the ban", func() bool { return hasBan(b) })
			if status, _ := a.get("/ip/1", "198.51.100.5", 0); status != http.StatusOK {
				t.Errorf("%s: a bystander got %d", subject, status)
			}
			if !gets(b, http.StatusForbidden)() {
				t.Errorf("%s: the offender got in", subject)
			}
			cachetest.Check(t, b.guard.Bans().Unban(t.Context(), banned))
			if !gets(b, http.StatusOK)() {
				t.Errorf("%s: still refused after the unban", subject)
			}
			testutil.Eventually(t, "the first instance lets it in", func() bool { return !hasBan(a) })
			if !gets(a, http.StatusOK)() {
				t.Errorf("%s: the first instance still remembers its refusal", subject)
			}
		}
	})
}

func TestWriteOnOneInstanceReadsRightOnTheOther(t *testing.T) {
	aloneAndInAFleet(t, 0, func(t *testing.T, a, b instance) {
		expect := func(write *gorm.DB, want string) {
			t.Helper()
			cachetest.Check(t, write.Error)
			for range 2 {
				if status, body := b.get("/ip/11", "198.51.100.4", 0); fmt.Sprint(status, " ", body) != want {
					t.Errorf("got %d %s, want %s", status, body, want)
				}
			}
		}
		item := &cachetest.Item{Stock: 3}
		expect(a.DB, "404 ")
		expect(a.DB.Create(item), "200 stock 3")
		expect(a.DB.Model(item).Update("stock", 2), "200 stock 2")
		expect(a.DB.Delete(item), "404 ")
	})
}

func TestPackagesImportOnlyWhatTheyNeed(t *testing.T) {
	for pkg, barred := range map[string][]string{
		"ratelimit":  {"gin-gonic", "gorm.io", "sqlite"},
		"blacklist":  {"gin-gonic", "gorm.io", "sqlite"},
		"middleware": {"gorm.io", "sqlite"},
		"cacheaside": {"gin-gonic", "sqlite"},

		"middleware/pagecache": {"sqlite", "ginshield/blacklist"},
	} {
		deps := string(cachetest.Must(exec.Command("go", "list", "-deps", "./"+pkg).Output()))
		for _, name := range append(barred, "miniredis", "\ntesting\n") {
			if strings.Contains(deps, name) {
				t.Errorf("%s depends on %s", pkg, name)
			}
		}
	}
}
