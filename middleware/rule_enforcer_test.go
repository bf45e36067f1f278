package middleware

import (
	"bytes"
	"context"
	"errors"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/ratelimit"
)

func perDay(n int) []ratelimit.Limit { return []ratelimit.Limit{ratelimit.PerDay(n)} }

// number reads a query parameter, which is 1 if it is left out.
func number(name string) func(*gin.Context) int {
	return func(c *gin.Context) int { return must(strconv.Atoi(c.DefaultQuery(name, "1"))) }
}

// passing sends many requests, and counts those that pass.
func (a app) passing(query string) (count int) {
	for range 30 {
		if a.do(http.MethodGet, "/?"+query, "").Code == http.StatusOK {
			count++
		}
	}
	return count
}

func (a app) expectPassing(query string, want int) {
	a.t.Helper()
	if got := a.passing(query); got != want {
		a.t.Errorf("%s: %d passed, want %d", query, got, want)
	}
}

func TestOnlyFailuresCountEvenInParallel(t *testing.T) {
	var tried atomic.Int64
	inFleet(t, Options{}, func(a app) {
		a.route(a.Limit(Rule{Name: "login", Limits: perDay(5), FinalCost: CountOnly(401)}), func(c *gin.Context) {
			time.Sleep(time.Second)
			if c.Query("right") == "" {
				tried.Add(1)
				c.Status(http.StatusUnauthorized)
			}
		})
	}, func(a, b app) {
		a.expectPassing("right=1", 30)
		var guesses sync.WaitGroup
		for i := range 100 {
			guesses.Go(func() { []app{a, b}[i%2].do(http.MethodGet, "/", "") })
		}
		guesses.Wait()
		if tried.Swap(0) != 5 {
			a.t.Error("not exactly 5 passwords were tried")
		}
		a.expect("right=1", "429")
	})
}

func TestFailureThatAnEarlierMiddlewareAnswersCounts(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		answerErrors := func(c *gin.Context) { c.Next(); c.Status(http.StatusUnauthorized) }
		fail := func(c *gin.Context) { _ = c.Error(os.ErrPermission) }
		a.route(answerErrors, a.Limit(Rule{Name: "login", Limits: one, FinalCost: CountOnly(401)}), fail)
		a.expect("- -", "401 429")
	})
}

func TestDebtRefusesUntilItIsRepaid(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		free := func(*gin.Context) int { return 0 }
		limits := []ratelimit.Limit{ratelimit.PerSecond(100)}
		a.route(a.Limit(Rule{Name: "bytes", Limits: limits, Cost: free, FinalCost: number("bytes")}))
		a.expect("bytes=0 bytes=-5 bytes=99 bytes=901", "200 200 200 200")
		a.expectHeaders("429 10", "Retry-After")
		time.Sleep(9 * time.Second)
		a.expect("-", "429")
		time.Sleep(time.Second)
		a.expect("-", "200")
	})
}

func TestKeyedSettlesAndPeeks(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		sends := a.Keyed("send", ratelimit.PerDay(5))
		a.route(func(c *gin.Context) {
			if sends.Allow(c, "ann") {
				must(0, sends.Settle("ann", number("n")(c)))
			}
		})
		a.expect("n=0 n=0 n=3", "200 200 200")
		if left := must(sends.Peek(t.Context(), "ann")); len(left) != 1 || left[0].Remaining != 2 {
			a.t.Errorf("%+v", left)
		}
		a.expect("n=9 n=0", "200 429")
		c, _ := gin.CreateTestContext(httptest.NewRecorder())
		if !sends.Allow(c, "bob") || sends.Settle("bob", -1) == nil {
			a.t.Error("bob was refused, or got a negative cost")
		}
	})
}

func TestPeekSpendsNothing(t *testing.T) {
	inFleet(t, Options{}, func(a app) {
		a.route(a.PerUser("api", ratelimit.PerDay(10), ratelimit.PerHour(5)))
		a.router.GET("/admin/usage", func(c *gin.Context) {
			left, err := a.Peek(c, c.Query("rule"))
			for _, d := range left {
				c.String(http.StatusOK, "%d of %v; ", d.Remaining, d.Limit)
			}
			c.String(http.StatusOK, "%v", err)
		})
	}, func(a, b app) {
		b.admin("GET", "/usage?rule=api&user=1", "", 200, "5 of 5/h; 10 of 10/d; <nil>")
		a.expect("user=1 user=1", "200 200")
		b.admin("GET", "/usage?rule=api&user=1", "", 200, "3 of 5/h; 8 of 10/d; <nil>")
		b.admin("GET", "/usage?rule=nope", "", 200, `no rule "nope"`)
	})
}

func TestRuleWithNoStrikesBansNobody(t *testing.T) {
	inBubble(t, Options{AutoBan: blacklist.AutoBan{Strikes: 1}}, func(a app) {
		a.route(a.Blacklist(), a.Limit(Rule{Name: "quota", By: ByUser, Limits: one, NoStrikes: true}))
		a.expect("user=1 user=1 user=1 - - -", "200 429 429 200 429 429")
	})
}

func TestRetryAfterCoversEveryLimit(t *testing.T) {
	for name, c := range map[string]struct {
		limits     []ratelimit.Limit
		passing    int
		pause      time.Duration
		retryAfter int
	}{
		"a later one": {[]ratelimit.Limit{ratelimit.PerMinute(2), ratelimit.PerDay(2)}, 2, 0, 43200},
		"an earlier one": {
			[]ratelimit.Limit{ratelimit.PerMinute(1), {Rate: 40, Period: time.Hour, Burst: 1}}, 1, 80 * time.Second, 60,
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, Options{}, func(a app) {
				a.route(a.PerIP("api", c.limits...))
				a.expectPassing("", c.passing)
				time.Sleep(c.pause)
				a.expectHeaders("429 "+strconv.Itoa(c.retryAfter), "Retry-After")
				time.Sleep(time.Duration(c.retryAfter) * time.Second)
				a.expect("-", "200")
			})
		})
	}
}

func TestFloodOnSeveralLimitsCostsRedisLittle(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		a := newApp(t, link.Client, Options{})
		defer a.Close()
		plan := func(*gin.Context) []ratelimit.Limit {
			return []ratelimit.Limit{ratelimit.PerHour(2), ratelimit.PerDay(2)}
		}
		a.route(a.Limit(Rule{Name: "api", By: ByUser, Cost: number("n"), LimitsFor: plan}))
		a.expect("user=1 user=1 user=1", "200 200 429")
		if trips := link.RoundTrips(func() { a.expectPassing("user=1&n=2", 0) }); trips != 0 {
			t.Errorf("%d round trips", trips)
		}
	})
}

func TestPreflightsHaveBucketsOfTheirOwn(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		a.router.Any("/", a.PerIP("site", perDay(10)...))
		options := func(header http.Header) int {
			request, response := httptest.NewRequest(http.MethodOptions, "/", nil), httptest.NewRecorder()
			request.Header = header
			a.router.ServeHTTP(response, request)
			return response.Code
		}
		preflight := http.Header{"Origin": {"https://app.example"}, "Access-Control-Request-Method": {"GET"}}
		for range 10 {
			a.expect("-", "200")
			if options(preflight) != http.StatusOK {
				a.t.Error("a preflight was refused")
			}
		}
		if options(preflight) != http.StatusTooManyRequests || options(http.Header{}) != http.StatusTooManyRequests {
			a.t.Error("OPTIONS is not limited")
		}
		a.admin("POST", "/limits/reset", `{"rule": "site", "subject": "192.0.2.1"}`, 204, "")
		if options(preflight) != http.StatusOK {
			a.t.Error("a reset left the preflights' bucket empty")
		}
	})
}

func TestUploadLeavesNoTemporaryFile(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	a := newApp(t, nil, Options{})
	defer a.Close()
	a.router.MaxMultipartMemory = 1
	a.router.POST("/", a.PerIP("site", one...), func(c *gin.Context) {
		must(c.FormFile("file"))
		if len(must(os.ReadDir(dir))) != 1 {
			t.Error("the upload is not on disk")
		}
	})
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	must(must(form.CreateFormFile("file", "name")).Write(make([]byte, 100)))
	must(0, form.Close())
	server := httptest.NewServer(a.router)
	response, err := server.Client().Post(server.URL, "Multipart/Form-Data\t; boundary="+form.Boundary(), &body)
	must(0, errors.Join(err, response.Body.Close()))
	server.Close()
	if len(must(os.ReadDir(dir))) != 0 {
		t.Error("the file is still there")
	}
}

// begin starts a slow request of user 1, and returns once its handler waits.
func (a app) begin() (hangUp func()) {
	ctx, cancel := context.WithCancel(context.Background())
	request := httptest.NewRequestWithContext(ctx, http.MethodGet, "/?user=1&slow=1", nil)
	go a.router.ServeHTTP(httptest.NewRecorder(), request)
	synctest.Wait()
	return func() { cancel(); synctest.Wait() }
}

func TestRequestsInFlight(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		exports := a.Limit(Rule{Name: "export", By: ByUser, MaxInFlight: 2, Limits: perDay(20)})
		a.route(gin.RecoveryWithWriter(nil), exports, func(c *gin.Context) {
			if c.Query("panic") != "" {
				panic("out of paper")
			}
			time.Sleep(time.Duration(strings.Count(c.Query("slow"), "1")) * time.Minute)
		})
		a.expect("user=1&panic=1 user=1&panic=1 user=1&panic=1", "500 500 500")
		first, second := a.begin(), a.begin()
		a.expect("user=1 user=2", "429 200")
		a.admin("GET", "/limits/explain?subject=user:1", "", 200, `"remaining":15,`) // the refusal cost no token
		a.admin("GET", "/limits/explain?subject=user:1", "", 200, `"in_flight":{"export":2}`)

		first()
		a.expect("user=1", "200")
		second()
		a.begin()()
		a.begin()()
		a.expect("user=1", "429") // four handlers run for nobody
		time.Sleep(2 * time.Minute)
		a.expect("user=1", "200")
	})
}
