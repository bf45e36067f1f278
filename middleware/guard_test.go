package middleware

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/ratelimit"
)

func TestMain(m *testing.M) {
	gin.SetMode(gin.TestMode)
	goleak.VerifyTestMain(m, testutil.ClientGoroutines()...)
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// app is a router whose requests name their own address and user in the query.
type app struct {
	*Guard
	t      *testing.T
	router *gin.Engine
}

// inBubble runs a test on a clock that stands still unless the test sleeps.
func inBubble(t *testing.T, opts Options, test func(a app)) {
	synctest.Test(t, func(t *testing.T) {
		a := newApp(t, nil, opts)
		defer a.Close()
		test(a)
	})
}

func newApp(t *testing.T, rdb *redis.Client, opts Options) app {
	opts.User = query("user")
	opts.Logger = cmp.Or(opts.Logger, testutil.Quiet)
	a := app{must(New(rdb, opts)), t, gin.New()}
	a.MountAdmin(a.router.Group("/admin"))
	return a
}

// inFleet runs a test on two apps with one Redis, and in process on one app twice. The
// test's sleeps pass for Redis's buckets only in process.
func inFleet(t *testing.T, opts Options, setUp func(a app), test func(a, b app)) {
	t.Run("in process", func(t *testing.T) {
		inBubble(t, opts, func(a app) { setUp(a); test(a, a) })
	})
	t.Run("on Redis", func(t *testing.T) {
		onTwoInstances(t, opts, setUp, func(a, b app, _ *testutil.Link) { test(a, b) })
	})
}

func onTwoInstances(t *testing.T, opts Options, setUp func(app), test func(a, b app, linkOfA *testutil.Link)) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		a, b := newApp(t, link.Client, opts), newApp(t, connect().Client, opts)
		defer a.Close()
		defer b.Close()
		setUp(a)
		setUp(b)
		test(a, b, link)
	})
}

func (a app) route(handlers ...gin.HandlerFunc) { a.router.GET("/", handlers...) }

func (a app) do(method, target, body string) *httptest.ResponseRecorder {
	request, response := httptest.NewRequest(method, target, strings.NewReader(body)), httptest.NewRecorder()
	if ip := request.URL.Query().Get("ip"); ip != "" {
		request.RemoteAddr = ip
	}
	a.router.ServeHTTP(response, request)
	return response
}

// expect sends one GET for each query, and compares the statuses.
func (a app) expect(queries, statuses string) {
	a.t.Helper()
	var got []string
	for query := range strings.FieldsSeq(queries) {
		got = append(got, strconv.Itoa(a.do(http.MethodGet, "/?"+query, "").Code))
	}
	if strings.Join(got, " ") != statuses {
		a.t.Errorf("%s: got %v, want %s", queries, got, statuses)
	}
}

func (a app) expectHeaders(want string, names ...string) {
	a.t.Helper()
	response := a.do(http.MethodGet, "/", "")
	got := []string{strconv.Itoa(response.Code)}
	for _, name := range names {
		got = append(got, response.Header().Get(name))
	}
	if strings.Join(got, " ") != want {
		a.t.Errorf("got %q, want %s", got, want)
	}
}

var (
	one      = []ratelimit.Limit{ratelimit.PerHour(1)}
	xHeaders = []string{"X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset", "Retry-After"}
)

func query(name string) func(*gin.Context) string {
	return func(c *gin.Context) string { return c.Query(name) }
}

func TestHeadersDescribeTheTightestLimit(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		loose := a.PerIP("loose", ratelimit.PerSecond(10))
		tight := a.PerIP("tight", ratelimit.PerMinute(2))
		last := a.PerIP("last", ratelimit.PerMinute(100))
		a.route(loose, tight, last, func(c *gin.Context) {
			if d, ok := DecisionOf(c); !ok || d.Limit != ratelimit.PerMinute(2) {
				a.t.Errorf("the handler sees %+v", d)
			}
		})
		a.expectHeaders("200 2 1 30 ", xHeaders...)
		a.expectHeaders("200 2 0 60 ", xHeaders...)
		time.Sleep(500 * time.Millisecond)
		a.expectHeaders("429 2 0 60 30", xHeaders...)
		response := a.do(http.MethodGet, "/", "")
		var body struct {
			Status int
			Rule   string
		}
		err := json.Unmarshal(response.Body.Bytes(), &body)
		isProblem := response.Header().Get("Content-Type") == "application/problem+json"
		if err != nil || body.Status != 429 || body.Rule != "tight" || !isProblem {
			a.t.Errorf("%v %s", response.Header(), response.Body)
		}
		time.Sleep(30 * time.Second)
		a.expect("-", "200")
	})
}

func TestHeaderStyles(t *testing.T) {
	for style, want := range map[Headers]string{
		IETFDraft10: `200  "api";q=100;w=86400 "api";r=50;t=864`,
		IETFDraft12: `200  "api";q=100;w=86400 "api";a=50;w=864`,
		NoHeaders:   "200   ",
	} {
		inBubble(t, Options{Headers: style}, func(a app) {
			a.route(a.Limit(Rule{Name: "api", Limits: perDay(100), Cost: func(*gin.Context) int { return 50 }}))
			a.expectHeaders(want, "X-RateLimit-Limit", "RateLimit-Policy", "RateLimit")
		})
	}
}

func TestRefusedBurstDoesNotSpendTheDailyQuota(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		a.route(a.PerIP("api", ratelimit.PerDay(4), ratelimit.PerSecond(2)))
		a.expect("- - - - - -", "200 200 429 429 429 429")
		time.Sleep(time.Second)
		a.expect("- -", "200 200")
		time.Sleep(time.Second)
		a.expectHeaders("429 4", "X-RateLimit-Limit")
	})
}

func TestWhoSharesABucket(t *testing.T) {
	for _, c := range []struct {
		opts              Options
		rule              Rule
		queries, statuses string
	}{
		{Options{}, Rule{}, "ip=2001:db8::1 ip=2001:db8::ffff:2 ip=2001:db8:0:1::1 ip=@ ip=@2", "200 429 200 200 429"},
		{Options{IPv6Prefix: 48}, Rule{}, "ip=2001:db8::1 ip=2001:db8:0:1::1", "200 429"},
		{
			Options{}, Rule{By: ByUser},
			"user=1&ip=1.1.1.1 user=1&ip=2.2.2.2 ip=1.1.1.1 ip=2.2.2.2 ip=2.2.2.2 user=1.1.1.1 user=1%0A",
			"200 429 200 200 429 200 200",
		},
		{Options{}, Rule{Key: query("route")}, "route=a route=b route=a route=a&ip=2.2.2.2", "200 200 429 200"},
		{
			Options{}, Rule{By: ByKey, Key: query("key")},
			"key=a&ip=1.1.1.1 key=a&ip=2.2.2.2 ip=1.1.1.1 ip=2.2.2.2 key=1.1.1.1", "200 429 200 200 200",
		},
		{
			Options{}, Rule{Skip: func(c *gin.Context) bool { return c.Query("skip") != "" }},
			"skip=1 - skip=1 -", "200 200 200 429",
		},
	} {
		inBubble(t, c.opts, func(a app) {
			c.rule.Name, c.rule.Limits = "rule", one
			a.route(a.Limit(c.rule))
			a.expect(c.queries, c.statuses)
		})
	}
}

func TestPlansAndCosts(t *testing.T) {
	plans := map[string][]ratelimit.Limit{"free": one, "pro": {ratelimit.PerHour(5)}, "broken": {{}}}
	inBubble(t, Options{}, func(a app) {
		a.route(a.Limit(Rule{
			Name:      "plan",
			LimitsFor: func(c *gin.Context) []ratelimit.Limit { return plans[c.Query("p")] },
			Cost:      func(c *gin.Context) int { return must(strconv.Atoi(c.DefaultQuery("n", "1"))) },
		}))
		a.expect("p=free p=free p=free&n=0 p=pro&n=6 p=pro&n=-1 p=pro&n=4 p=pro&n=2 p=pro p=unlimited p=broken",
			"200 429 200 429 429 200 429 200 200 500")
	})
}

func TestShadowRuleOnlyCounts(t *testing.T) {
	inBubble(t, Options{AutoBan: blacklist.AutoBan{Strikes: 1}}, func(a app) {
		a.route(a.Blacklist(), a.Limit(Rule{Name: "trial", Limits: one, Shadow: true}))
		a.expect("- -", "200 200")
		a.expectHeaders("200    ", xHeaders...)
		if got := a.Stats().Rules["trial"]; got != (RuleStats{Allowed: 1, Shadowed: 2}) {
			a.t.Errorf("%+v", got)
		}
	})
}

func TestHookOwnsTheRefusal(t *testing.T) {
	teapot := func(c *gin.Context, r Refusal) { c.String(http.StatusTeapot, "%s %v", r.Rule, r.RetryAfter) }
	inBubble(t, Options{OnRefusal: teapot}, func(a app) {
		a.route(a.PerIP("site", one...), func(c *gin.Context) { c.String(http.StatusOK, "handler") })
		a.expect("-", "200")
		if r := a.do(http.MethodGet, "/", ""); r.Code != http.StatusTeapot || r.Body.String() != "site 1h0m0s" {
			a.t.Errorf("%d %s", r.Code, r.Body)
		}
	})
}

func TestKeyedInsideAHandler(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		logins := a.Keyed("login", ratelimit.PerHour(2))
		a.route(func(c *gin.Context) {
			if account := c.Query("account"); logins.Allow(c, account) && c.Query("right") != "" {
				must(0, logins.Reset(c, account))
			}
		})
		a.expect("account=a account=a&right=1 account=a account=a account=a account=b", "200 200 200 200 429 200")
		a.admin("POST", "/limits/reset", `{"rule": "login", "key": "a"}`, 204, "")
		a.expect("account=a", "200")
	})
}

func TestStrikes(t *testing.T) {
	opts := Options{AutoBan: blacklist.AutoBan{Strikes: 2, Duration: time.Minute}, TrustedProxies: []string{"10.0.0.2"}}
	inBubble(t, opts, func(a app) {
		a.route(a.Blacklist(), a.PerUser("api", one...))
		a.expect("ip=2001:db8::1 ip=2001:db8::2 ip=2001:db8::3 ip=2001:db8::4", "200 429 429 403")
		a.expect("user=1 user=1 user=1 user=1&ip=2.2.2.2 user=2", "200 429 429 403 200")
		a.expect("ip=10.0.0.2 ip=10.0.0.2 ip=10.0.0.2 ip=10.0.0.2", "200 429 429 429")
		a.admin("DELETE", "/bans?subject=2001:db8::9", "", 204, "")
		a.expect("ip=2001:db8::1 ip=2001:db8::1", "200 429")
		a.expect("- - -", "200 429 429")
		a.expectHeaders("403 60", "Retry-After")
	})
	inBubble(t, opts, func(a app) {
		a.route(a.Blacklist(), a.StrikeOn(401, 404), func(c *gin.Context) {
			c.Status(must(strconv.Atoi(c.Query("s"))))
			if c.Query("spam") != "" {
				a.Strike(c, "spam")
			}
		})
		a.expect("s=500 s=401 s=200 s=404 s=200", "500 401 200 404 403")
		a.expect("ip=2.2.2.2&s=200&spam=1 ip=2.2.2.2&s=200&spam=1 ip=2.2.2.2&s=200", "200 200 403")
	})
	inBubble(t, opts, func(a app) {
		global := Rule{Name: "global", By: ByKey, Key: func(*gin.Context) string { return "all" }, Limits: one}
		a.route(a.Blacklist(), a.StrikeOn(429), a.Limit(global))
		a.expect("- - - -", "200 429 429 429")
	})
}

func TestWhatBansAlsoRefusesWithoutBlacklist(t *testing.T) {
	perIP := func(a app) gin.HandlerFunc { return a.PerIP("r", one...) }
	perUser := func(a app) gin.HandlerFunc { return a.PerUser("r", one...) }
	strikeOn := func(a app) gin.HandlerFunc { return a.StrikeOn(401) }
	opts := Options{AutoBan: blacklist.AutoBan{Strikes: 2, Duration: time.Minute}}
	for name, c := range map[string]struct {
		guard  func(a app) gin.HandlerFunc
		caller string
		want   string
	}{
		"PerIP":             {perIP, "ip=2001:db8::1 ", "401 429 429 403"},
		"PerUser":           {perUser, "user=1 ", "401 429 429 403"},
		"PerUser anonymous": {perUser, "- ", "401 429 429 403"},
		"StrikeOn":          {strikeOn, "- ", "401 401 403 403"},
		"StrikeOn a user":   {strikeOn, "user=1 ", "401 401 403 403"},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, opts, func(a app) {
				a.route(c.guard(a), func(c *gin.Context) { c.Status(http.StatusUnauthorized) })
				a.expect(strings.Repeat(c.caller, 4), c.want)
				a.expect("ip=2.2.2.2", "401")
			})
		})
	}
}

func (a app) admin(method, path, body string, status int, contains string) {
	a.t.Helper()
	r := a.do(method, "/admin"+path, body)
	if r.Code != status || !strings.Contains(r.Body.String(), contains) {
		a.t.Errorf("%s %s: got %d %s, want %d with %s", method, path, r.Code, r.Body, status, contains)
	}
}

func TestAdminRoutes(t *testing.T) {
	inBubble(t, Options{Allowlist: []string{"9.9.9.9"}}, func(a app) {
		a.route(a.Blacklist(), a.PerUser("api", ratelimit.PerHour(2)))
		a.admin("GET", "/bans", "", 200, `{"bans":[],"total":0}`)
		a.admin("POST", "/bans", `{"subject": "user:7", "duration": "7d", "reason": "spam"}`, 201, `"until":"2000-01-0`)
		a.admin("POST", "/bans", `{"subject": "9.0.0.0/8"}`, 201, `"9.0.0.0/8"`)
		a.admin("POST", "/bans/import?source=drop", "9.1.1.1\n8.8.8.0/24\n", 200, `"imported":2`)
		a.expect("user=7 ip=9.1.2.3 ip=9.9.9.9 ip=8.8.8.1 user=8 user=8 user=8", "403 403 200 403 200 200 429")
		const next = "MSBkcm9wIDguOC44LjAvMjQ"
		a.admin("GET", "/bans?limit=3", "", 200, `"total":4,"next":"`+next)
		a.admin("GET", "/bans?limit=3&cursor="+next, "", 200,
			`[{"subject":"9.1.1.1","reason":"","automatic":false,"source":"drop"}],"total":4}`)
		a.admin("GET", "/bans/export", "", 200, "9.0.0.0/8\n8.8.8.0/24\n9.1.1.1\n")
		a.admin("DELETE", "/bans?subject=9.1.1.1", "", 200, `"still_banned_by":{"subject":"9.0.0.0/8"`)
		a.admin("DELETE", "/bans?subject=user:7", "", 204, "")
		a.admin("POST", "/limits/reset", `{"rule": "api", "subject": "user:8"}`, 204, "")
		a.expect("user=7 user=8", "200 200")
		a.admin("POST", "/limits/reset", `{"rule": "api", "subject": "user:9"}`, 200, `"matched":false`)
		a.admin("GET", "/bans/export?source=dorp%0A1.1.1.1", "", 200,
			`# nothing matched: there are no banned addresses with the source "dorp\n1.1.1.1"`)
		a.admin("GET", "/limits/stats", "", 200, `"refused_by_ban":3`)

		a.admin("POST", "/bans", `{"subject": "nobody"}`, 400, "nobody")
		a.admin("POST", "/bans", `{}`, 400, "subject")
		a.admin("POST", "/bans", `{"subject": "1.1.1.1", "duration": "0s"}`, 400, "0s")
		a.admin("POST", "/bans", `{"subject": "1.1.1.1", "duraton": "1h"}`, 400, "duraton")
		a.admin("POST", "/bans/import", "1.1.1.1\nnope", 400, "line 2")
		a.admin("GET", "/bans?limit=0", "", 400, "limit")
		a.admin("POST", "/limits/reset", `{"rule": "nope", "key": "k"}`, 404, "nope")
		a.admin("POST", "/bans/import?source=drop", "# a download that failed", 400, "no entries")
		a.expect("ip=1.1.1.1 ip=8.8.8.1", "200 403")
		a.admin("DELETE", "/bans/import?source=drop", "", 204, "")
		a.expect("ip=8.8.8.1", "200")
	})
}

func TestAdminRoutesForOperators(t *testing.T) {
	inBubble(t, Options{TrustedProxies: []string{"9.9.9.9"}}, func(a app) {
		a.route(a.Blacklist())
		a.admin("POST", "/bans", `{"subject": " User:7 ", "reason": "fraud"}`, 201, `"subject":"user:7"`)
		a.admin("POST", "/bans", `{"subject": "user:7", "duration": "15m "}`, 201,
			`"replaced":{"subject":"user:7","reason":"fraud","automatic":false}`)
		a.admin("POST", "/bans", `{"subject": "9.1.0.0/16", "reason": "scraping"}`, 201, "")
		for _, query := range []string{"dry_run=true", "dry_run"} {
			a.admin("POST", "/bans/import?"+query, "9.0.0.0/8", 200,
				`"imported":0,"dry_run":true,"entries":1,"added":1,"removed":0,`+
					`"ipv4_addresses":16777216,"ipv6_addresses":0,"warnings":["the list covers a trusted proxy`)
		}
		for _, query := range []string{"dry_run=maybe", "dryRun=true", "dry-run"} {
			a.admin("POST", "/bans/import?"+query, "9.0.0.0/8", 400, "dry_run=true")
		}
		a.expect("user=7 ip=9.2.2.2", "403 200")
		a.admin("POST", "/bans/import?dry_run=false", "9.0.0.0/8", 200, `"imported":1,"entries":1`)
		a.admin("GET", "/bans/import", "", 200, `{"sources":[{"source":"default","entries":1,`)

		a.admin("GET", "/bans?subject=+009.1.1.1", "", 200, `"total":2,"subject":"9.1.1.1"`)
		a.admin("GET", "/bans?subject=9.1.1.1&kind=imported", "", 200, `[{"subject":"9.0.0.0/8"`)
		a.admin("GET", "/bans?reason=SCRAP&subject=", "", 200, `"total":1}`)
		a.admin("GET", "/bans?subject=nobody", "", 400, "nobody")
		a.admin("GET", "/bans?kind=other", "", 400, "other")
		a.admin("GET", "/limits/explain?subject=9.1.1.1", "", 200,
			`"scraping","automatic":false},{"subject":"9.0.0.0/8"`)
	})
}

func TestBadSetUpFailsAtStartUp(t *testing.T) {
	for cause, opts := range map[string]Options{
		"10.0.0.0/33":      {TrustedProxies: []string{"10.0.0.0/33"}},
		"choose its own":   {TrustedProxies: []string{"0.0.0.0/0"}},
		"IPv6Prefix 129":   {IPv6Prefix: 129},
		"counts only from": {ProxyHeader: "X-Real-IP"},
		`"bob"`:            {Allowlist: []string{"bob"}},
		"TrustedHops -1":   {TrustedHops: -1},
		"only behind":      {TrustedHops: 1},
		"Strikes -1":       {AutoBan: blacklist.AutoBan{Strikes: -1}},
	} {
		if _, err := New(nil, opts); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %q, got %v", cause, err)
		}
	}
	g := must(New(nil, Options{}))
	defer g.Close()
	for cause, setUp := range map[string]func(){
		"rate 0":            func() { g.PerIP("a", ratelimit.PerSecond(0)) },
		"one of Limits":     func() { g.PerIP("a") },
		"the name":          func() { g.PerIP("a b", one...) },
		"Options.User":      func() { g.PerUser("a", one...) },
		"AutoBan":           func() { g.StrikeOn(404) },
		"HTTP statuses":     func() { CountOnly() },
		"MaxInFlight is -1": func() { g.Limit(Rule{Name: "a", MaxInFlight: -1}) },
		"without a cost":    func() { g.Limit(Rule{Name: "a", MaxInFlight: 1, FinalCost: CountOnly(401)}) },
	} {
		func() {
			defer func() {
				if got := fmt.Sprint(recover()); !strings.Contains(got, cause) {
					t.Errorf("want a panic with %q, got %s", cause, got)
				}
			}()
			setUp()
		}()
	}
}
