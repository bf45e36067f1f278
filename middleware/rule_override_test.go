package middleware

import (
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/middleware/internal/override"
	"github.com/ginshield/ginshield/ratelimit"
)

// setOverride sets an override, and waits the second within which every instance must have it.
func (a app) setOverride(body string) {
	a.t.Helper()
	a.admin("PUT", "/limits/overrides", body, 204, "")
	time.Sleep(time.Second)
}

func tenADay(a app) { a.route(a.PerUser("api", perDay(10)...)) }

func TestOverrideKeepsUsage(t *testing.T) {
	inFleet(t, Options{}, tenADay, func(a, b app) {
		a.expectPassing("user=all", 10)
		a.expect("user=half user=half user=half user=half user=half", "200 200 200 200 200")
		a.setOverride(`{"rule": "api", "everyone": true, "limits": ["8/d"]}`)
		b.expectPassing("user=all", 0)
		b.expectPassing("user=half", 3)
		b.expectPassing("user=none", 8)

		b.setOverride(`{"rule": "api", "subject": "user:all", "limits": ["25/d", "100/h"]}`)
		a.expectPassing("user=all", 15)
		a.admin("GET", "/limits/overrides", "", 200, `[{"rule":"api","everyone":true,"limits":["8/d"]},`+
			`{"rule":"api","subject":"user:all","limits":["100/h","25/d"]}]`)

		b.admin("DELETE", "/limits/overrides?rule=api&everyone=true", "", 204, "")
		b.admin("DELETE", "/limits/overrides?rule=api&everyone=true", "", 200, `"matched":false`)
		time.Sleep(time.Second)
		a.expectPassing("user=none", 2)

		a.admin("POST", "/limits/reset", `{"rule": "api", "subject": "user:all"}`, 204, "")
		a.expectPassing("user=all", 25)
	})
}

func TestUsageIsKeptThroughSeveralOverrides(t *testing.T) {
	inFleet(t, Options{}, tenADay, func(a, _ app) {
		remove := func() {
			a.admin("DELETE", "/limits/overrides?rule=api&everyone=true", "", 204, "")
			time.Sleep(2 * time.Minute)
		}
		a.expect("user=1 user=1", "200 200")
		a.setOverride(`{"rule": "api", "everyone": true, "limits": ["8/d"]}`)
		a.expectPassing("user=2", 8)
		a.setOverride(`{"rule": "api", "everyone": true, "limits": ["100/s"]}`)
		a.expect("user=3", "200")
		remove()
		a.expectPassing("user=1", 8)
		a.expectPassing("user=2", 2)
		a.setOverride(`{"rule": "api", "everyone": true, "limits": ["8/d"]}`)
		a.expectPassing("user=1", 0)
	})
}

func TestRetryAfterHoldsWhileUsageIsCarriedAgain(t *testing.T) {
	for _, limit := range []string{"5/d", "1000/d burst 5", "1/12h", "1/h"} {
		inBubble(t, Options{}, func(a app) {
			a.route(a.PerIP("api", perDay(25)...))
			a.expectPassing("", 25)
			a.setOverride(`{"rule": "api", "everyone": true, "limits": ["` + limit + `"]}`)
			for range 3 {
				a.passing("")
				retryAfter := must(strconv.Atoi(a.do(http.MethodGet, "/", "").Header().Get("Retry-After")))
				time.Sleep(time.Duration(retryAfter) * time.Second)
				a.expect("limit="+strings.Fields(limit)[0], "200")
			}
		})
	}
}

// crowd sends 40 requests at once for each query, each to its own app, and counts those that pass.
func crowd(apps []app, queries ...string) int {
	var passed atomic.Int64
	var callers sync.WaitGroup
	for range 40 {
		for i, query := range queries {
			callers.Go(func() {
				if apps[i].do(http.MethodGet, "/?"+query, "").Code == http.StatusOK {
					passed.Add(1)
				}
			})
		}
	}
	callers.Wait()
	return int(passed.Load())
}

func TestLimitIsExactWhileInstancesDisagreeAboutIt(t *testing.T) {
	override := func(a app, n int) {
		must(0, a.SetOverride(a.t.Context(), Override{Rule: "api", Everyone: true, Limits: perDay(n)}))
	}
	hundredADay := func(a app) { a.route(a.PerUser("api", perDay(100)...)) }
	for name, c := range map[string]struct {
		setUp  func(app)
		change func(a, b app, round int)
		pause  time.Duration
	}{
		"overrides back to back": {hundredADay, func(a, b app, round int) {
			if round == 1 {
				override(a, 149)
				override(b, 150)
			}
		}, 0},
		"an override that one has not heard of": {hundredADay, func(a, _ app, _ int) { override(a, 150) }, 0},
		"an override that keeps changing": {hundredADay, func(a, b app, round int) {
			override([]app{a, b}[round%2], 145+round)
			if round%3 == 1 {
				must(a.RemoveOverride(a.t.Context(), Override{Rule: "api", Everyone: true}))
			}
		}, 600 * time.Millisecond},
		"two plans": {plans, func(app, app, int) {}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			onTwoInstances(t, Options{}, c.setUp, func(a, b app, _ *testutil.Link) {
				passed := 0
				for round := range 6 {
					c.change(a, b, round)
					passed += crowd([]app{a, b}, "user=1&plan=100", "user=1&plan=150")
					time.Sleep(c.pause)
				}
				if passed != 150 {
					t.Errorf("%d passed", passed)
				}
			})
		})
	}
}

func TestRuleTakesOneRoundTripWhateverItsLimits(t *testing.T) {
	onTwoInstances(t, Options{}, func(a app) {
		plans(a)
		a.router.GET("/two", a.PerUser("two", ratelimit.PerHour(10), ratelimit.PerDay(10)))
	}, func(a, _ app, link *testutil.Link) {
		expectOneTrip := func(target string) {
			a.do(http.MethodGet, target+"&user=first", "") // which checks for overrides, and has Redis load the script
			if trips := link.RoundTrips(func() { a.do(http.MethodGet, target+"&user=1", "") }); trips != 1 {
				t.Errorf("%s: %d round trips", target, trips)
			}
		}
		expectOneTrip("/two?")
		expectOneTrip("/?plan=10")
		expectOneTrip("/?plan=20")
		a.setOverride(`{"rule": "two", "everyone": true, "limits": ["8/m", "20/d"]}`)
		expectOneTrip("/two?")
	})
}

func TestLimitsByMethodAreNoChangeOfPlan(t *testing.T) {
	onTwoInstances(t, Options{}, func(a app) {
		byMethod := map[string][]ratelimit.Limit{
			http.MethodGet:  perDay(25),
			http.MethodPost: {{Rate: 1, Period: time.Hour}},
		}
		limitsFor := func(c *gin.Context) []ratelimit.Limit { return byMethod[c.Request.Method] }
		a.router.Any("/", a.Limit(Rule{Name: "api", By: ByUser, LimitsFor: limitsFor}))
	}, func(a, _ app, link *testutil.Link) {
		post := func() int { return a.do(http.MethodPost, "/?user=1", "").Code }
		a.expectPassing("user=1", 25)
		if post() != http.StatusOK {
			a.t.Error("the reads have spent the writes' bucket")
		}
		trips := link.RoundTrips(func() {
			a.expect("user=1", "429")
			post()
			a.expect("user=1", "429")
		})
		if trips != 0 {
			a.t.Errorf("%d round trips for refusals", trips)
		}
	})
}

func TestReadsDoNotSpendTheWritesLimit(t *testing.T) {
	inFleet(t, Options{}, func(a app) {
		byPlan := map[string]int{"GET free": 25, "POST free": 2, "GET pro": 250, "POST pro": 25}
		a.router.Any("/", a.Limit(Rule{Name: "api", By: ByUser, LimitsFor: func(c *gin.Context) []ratelimit.Limit {
			return perDay(byPlan[c.Request.Method+" "+c.Query("plan")])
		}}))
	}, func(a, fresh app) {
		a.do(http.MethodPost, "/?user=pro&plan=pro", "") // the limit of free reads is now known for writes too
		a.expectPassing("user=1&plan=free", 25)
		for _, writer := range []app{fresh, a} {
			if code := writer.do(http.MethodPost, "/?user=1&plan=free", "").Code; code != http.StatusOK {
				t.Errorf("a write got %d", code)
			}
		}
	})
}

func TestChangeOfPlanKeepsUsageThoughTheMethodChangesToo(t *testing.T) {
	inFleet(t, Options{}, func(a app) {
		a.router.Any("/", a.Limit(Rule{Name: "api", By: ByUser, LimitsFor: planInQuery}))
	}, func(a, b app) {
		b.expect("user=other&plan=8", "200")
		a.expectPassing("user=1&plan=10", 10)
		a.do(http.MethodPost, "/?user=third&plan=10", "")
		if code := b.do(http.MethodPost, "/?user=1&plan=8", "").Code; code != http.StatusTooManyRequests {
			t.Errorf("the write got %d", code)
		}
	})
}

func TestOverrideOfAnAddressOrAKey(t *testing.T) {
	inFleet(t, Options{}, func(a app) {
		a.route(a.Limit(Rule{Name: "api", By: ByKey, Key: query("key"), Limits: perDay(10)}))
	}, func(a, b app) {
		a.setOverride(`{"rule": "api", "key": "secret", "limits": ["2/d"]}`)
		a.setOverride(`{"rule": "api", "subject": "2001:db8::1", "limits": ["3/d"]}`)
		b.expectPassing("key=secret", 2)
		b.expectPassing("ip=2001:db8::2", 3)
		listed := b.Overrides()[0]
		b.expectPassing("key="+listed.Key[:3]+"%23"+listed.Key[4:], 10) // a client cannot use the digest
		if !keyDigest.MatchString(listed.Key) || !must(b.RemoveOverride(a.t.Context(), listed)) {
			a.t.Errorf("%+v was not removed", listed)
		}
		b.expectPassing("key=secret", 8)
	})
}

// planInQuery gives a request as many tokens a day as its parameter "plan" says.
func planInQuery(c *gin.Context) []ratelimit.Limit { return perDay(number("plan")(c)) }

func plans(a app) { a.route(a.Limit(Rule{Name: "api", By: ByUser, LimitsFor: planInQuery})) }

func TestChangeOfPlanKeepsUsage(t *testing.T) {
	inFleet(t, Options{}, plans, func(a, b app) {
		a.expectPassing("user=1&plan=10", 10)
		b.expectPassing("user=1&plan=8", 0)
		b.expectPassing("user=1&plan=15", 5)
		a.admin("GET", "/limits/explain?subject=user:1", "", 200,
			`[{"rule":"api","limit":"15/d","overridden":false,"remaining":0,`)
		a.expectPassing("plan=10", 10)
		a.expectPassing("plan=8", 8) // those behind one address may have different plans
		a.expect("user=1&plan=0", "500")
	})
}

func TestUsageIsKeptForAsLongAsItTakesToRefill(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		plans(a)
		a.expectPassing("user=1&plan=24", 24)
		time.Sleep(20 * time.Hour)
		a.expectPassing("user=1&plan=10", 6)
	})
}

func TestParallelRequestsGetNothingFromAChangeOfPlan(t *testing.T) {
	inFleet(t, Options{}, plans, func(a, b app) {
		for user := range 10 {
			a.expectPassing(fmt.Sprint("plan=10&user=", user), 10)
			query := fmt.Sprint("plan=12&user=", user)
			if passed := crowd([]app{a, b}, query, query); passed != 2 {
				a.t.Fatalf("%d passed", passed)
			}
		}
	})
}

func TestRulesOfOneNameKeepTheirUsageApart(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		small, large := a.PerIP("api", perDay(5)...), a.PerIP("api", perDay(20)...)
		a.route(func(c *gin.Context) { map[string]gin.HandlerFunc{"small": small, "large": large}[c.Query("rule")](c) })
		a.setOverride(`{"rule": "api", "everyone": true, "limits": ["1/d"]}`)
		a.admin("DELETE", "/limits/overrides?rule=api&everyone=true", "", 204, "")
		a.expectPassing("rule=large", 20)
		a.expectPassing("rule=small", 5)
	})
}

func TestOverridesSurviveTheLossOfRedisData(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		a := newApp(t, link.Client, Options{})
		defer a.Close()
		tenADay(a)
		a.setOverride(`{"rule": "api", "everyone": true, "limits": ["2/d"]}`)
		must(link.Client.FlushAll(t.Context()).Result())
		a.expectPassing("user=1", 2)

		later := newApp(t, connect().Client, Options{})
		defer later.Close()
		tenADay(later)
		later.expectPassing("user=2", 2)

		must(link.Client.Set(t.Context(), "ginshield:overrides", "2 from a later version", 0).Result())
		a.admin("PUT", "/limits/overrides", `{"rule": "api", "everyone": true, "limits": ["3/d"]}`,
			503, "not confirmed")
		time.Sleep(time.Second)
		a.expectPassing("user=3", 2)
	})
}

func TestOverridesCostARequestNoSecondBudget(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		a := newApp(t, link.Client, Options{})
		defer a.Close()
		plans(a)
		a.setOverride(`{"rule": "api", "everyone": true, "limits": ["2/d"]}`)
		link.CheckBudget(t, func() { a.expectPassing("user=1", 2) }, func() {
			a.expectPassing("user=1", 0)
			err := a.SetOverride(t.Context(), Override{Rule: "api", Everyone: true, Limits: one})
			if !errors.Is(err, override.ErrNotStored) {
				t.Errorf("got %v", err)
			}
		})
	})
}

func TestChangesAtOnceAreAllKept(t *testing.T) {
	inFleet(t, Options{}, tenADay, func(a, b app) {
		var operators sync.WaitGroup
		for i := range 20 {
			operators.Go(func() {
				o := Override{Rule: "api", Subject: blacklist.User(strconv.Itoa(i)), Limits: one}
				must(0, []app{a, b}[i%2].SetOverride(a.t.Context(), o))
			})
		}
		operators.Wait()
		time.Sleep(time.Second)
		if len(a.Overrides()) != 20 || len(b.Overrides()) != 20 {
			a.t.Errorf("%d and %d overrides", len(a.Overrides()), len(b.Overrides()))
		}
	})
}

func TestBadOverridesAreNamed(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		a.route(a.PerIP("site", one...))
		a.admin("PUT", "/limits/overrides", `{"rule": "nope", "everyone": true, "limits": ["1/s"]}`, 404, "nope")
		for body, cause := range map[string]string{
			`"everyone": true, "limits": []`:                     "give 1 to 8 limits",
			`"limits": ["1/fortnight"]`:                          "fortnight",
			`"everyone": true, "limits": [null]`:                 "rate 0",
			`"limits": ["1/s"], "subject": "user:1"`:             "not limit by user",
			`"limits": ["1/s"], "key": "k"`:                      "not limit by key",
			`"limits": ["1/s"], "subject": "10.0.0.0/8"`:         "more than one client",
			`"limits": ["1/s"], "subject": "::1", "key": "k"`:    "exactly one",
			`"limits": ["1/s"], "key": ""`:                       "exactly one",
			`"limits": ["1/s"], "subjetc": "meant for one only"`: "subjetc",
		} {
			a.admin("PUT", "/limits/overrides", `{"rule": "site", `+body+`}`, 400, cause)
		}
		a.admin("DELETE", "/limits/overrides?rule=site&subjet=::1", "", 400, "exactly one")
		a.admin("DELETE", "/limits/overrides?rule=nope&everyone=true", "", 404, "nope")
		a.admin("GET", "/limits/overrides", "", 200, `{"overrides":[]}`)
	})
}

func TestExplain(t *testing.T) {
	inFleet(t, Options{AutoBan: blacklist.AutoBan{Strikes: 3, Window: time.Hour}}, func(a app) {
		a.Keyed("login", one...)
		a.route(a.PerIP("site", perDay(24)...), a.PerUser("api", one...))
	}, func(a, b app) {
		a.expect("ip=2001:db8::1 ip=2001:db8::1 ip=2001:db8::1", "200 429 429")
		time.Sleep(200 * time.Millisecond) // the strikes are sent
		b.admin("GET", "/limits/explain?subject=2001:db8::2", "", 200, `{"buckets":[`+
			`{"rule":"api","limit":"1/h","overridden":false,"remaining":0,"retry_after":3600,"reset_after":3600},`+
			`{"rule":"site","limit":"24/d","overridden":false,"remaining":21,"retry_after":0,"reset_after":10800}],`+
			`"in_flight":{},"strikes":{"count":2,`)
		a.expect("ip=2001:db8::1 ip=2001:db8::1", "429 403")
		a.admin("GET", "/limits/explain?subject=2001:db8::2", "", 200,
			`"strikes":{"count":0,"past_bans":1},"bans":[{"subject":"2001:db8::/64"`)
		b.admin("GET", "/limits/explain?key=ann", "", 200,
			`{"buckets":[{"rule":"login","limit":"1/h","overridden":false,"remaining":1,`)
		b.admin("GET", "/limits/explain", "", 400, "give a subject")
		b.admin("GET", "/limits/explain?subject=10.0.0.0/8", "", 400, "more than one client")
	})
}
