package middleware

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/ratelimit"
)

func (a app) rewrite(c *gin.Context) {
	c.Request.URL.Path = "/new"
	a.router.HandleContext(c)
	c.Abort()
}

func TestRewrittenRequestIsChargedOnceByEachRule(t *testing.T) {
	costOfNew := func(c *gin.Context) int { return map[string]int{"/": 1, "/new": 3}[c.FullPath()] }
	for name, c := range map[string]struct {
		rule    Rule
		passing int
	}{
		"tokens":          {Rule{Limits: perDay(10)}, 10},
		"the higher cost": {Rule{Limits: perDay(10), Cost: costOfNew}, 3},
		"a final cost":    {Rule{Limits: perDay(10), FinalCost: func(*gin.Context) int { return 2 }}, 5},
		"a slot":          {Rule{MaxInFlight: 1}, 20},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, Options{Headers: NoHeaders}, func(a app) {
				c.rule.Name = "site"
				a.router.Use(a.Limit(c.rule))
				a.route(a.rewrite)
				a.router.GET("/new", a.PerIP("new", perDay(20)...))
				a.expectPassing("", c.passing)
			})
		})
	}
	inBubble(t, Options{AutoBan: blacklist.AutoBan{Strikes: 2}}, func(a app) {
		a.router.Use(a.StrikeOn(404))
		a.route(a.rewrite)
		a.expect("- - -", "404 404 403")
	})
}

func TestRequestsThatReuseAResponseAreEachCharged(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		handled, w := 0, httptest.NewRecorder()
		a.router.GET("/:page", a.PerIP("site", perDay(3)...), func(*gin.Context) { handled++ })
		for page := range 20 {
			a.router.ServeHTTP(w, httptest.NewRequest(http.MethodGet, fmt.Sprint("/", page), nil))
		}
		if handled != 3 {
			a.t.Errorf("%d were admitted", handled)
		}
	})
}

func TestDecisionOutlastsItsHandlersAndTheirContext(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		var copies []*gin.Context
		a.route(func(c *gin.Context) {
			c.Next()
			copies = append(copies, c.Copy())
		}, a.PerIP("site", perDay(3)...), func(c *gin.Context) {
			c.Request = c.Request.WithContext(context.Background())
		})
		a.expect("- - -", "200 200 200")
		for i, c := range copies {
			if d, ok := DecisionOf(c); !ok || d.Remaining != 2-i {
				a.t.Errorf("request %d: %+v, %v", i, d, ok)
			}
		}
	})
}

func TestRequestPaysEachBucketOnce(t *testing.T) {
	costs := func(n int) func(*gin.Context) int { return func(*gin.Context) int { return n } }
	ten, both := perDay(10), []ratelimit.Limit{ratelimit.PerHour(20), ratelimit.PerDay(10)}
	planned := func(*gin.Context) []ratelimit.Limit { return both }
	for name, c := range map[string]struct {
		onRouter, onGroup Rule
		passing           int
	}{
		"the same rule":           {Rule{Limits: ten}, Rule{Limits: ten}, 10},
		"the same plan":           {Rule{By: ByUser, LimitsFor: planned}, Rule{By: ByUser, LimitsFor: planned}, 10},
		"one limit of two":        {Rule{Limits: ten}, Rule{Limits: both}, 10},
		"and the other too":       {Rule{Limits: both[:1]}, Rule{Limits: both}, 10},
		"a higher cost":           {Rule{Limits: ten}, Rule{Limits: both, Cost: costs(2)}, 5},
		"a lower cost":            {Rule{Limits: both, Cost: costs(2)}, Rule{Limits: ten}, 5},
		"a refund of one of them": {Rule{Limits: ten}, Rule{Limits: ten, FinalCost: costs(0)}, 10},
		"a refund of the other":   {Rule{Limits: ten, FinalCost: costs(0)}, Rule{Limits: ten}, 10},
		"a refund of both": {
			Rule{Limits: ten, FinalCost: costs(0)}, Rule{Limits: both, FinalCost: costs(0)}, 30,
		},
		"one slot":                 {Rule{MaxInFlight: 1}, Rule{MaxInFlight: 1}, 30},
		"buckets that are not one": {Rule{Limits: ten}, Rule{Limits: perDay(4)}, 4},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, Options{}, func(a app) {
				c.onRouter.Name, c.onGroup.Name = "site", "site"
				anotherContext := func(c *gin.Context) { c.Request = c.Request.WithContext(context.Background()) }
				a.router.Use(a.Limit(c.onRouter))
				a.router.Group("/", anotherContext, a.Limit(c.onGroup)).GET("/")
				a.expectPassing("user=1", c.passing)
			})
		})
	}
}

func TestSubrequestIsChargedThoughItSharesTheContext(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		limit := a.PerIP("site", perDay(12)...)
		a.router.GET("/part", limit)
		a.route(limit, func(c *gin.Context) {
			subrequest := httptest.NewRequestWithContext(c.Request.Context(), http.MethodGet, "/part", nil)
			a.router.ServeHTTP(httptest.NewRecorder(), subrequest)
			c.Request.URL.Path = "/part"
			a.router.ServeHTTP(httptest.NewRecorder(), c.Request)
		})
		a.expectPassing("", 4)
	})
}

func TestLaterRequestIsChargedThoughItSharesBothContexts(t *testing.T) {
	for name, later := range map[string]func(first *http.Request, end func()) *http.Request{
		"another": func(first *http.Request, _ func()) *http.Request {
			return httptest.NewRequestWithContext(first.Context(), http.MethodGet, "/later", nil)
		},
		"the same, after its end": func(first *http.Request, end func()) *http.Request {
			end()
			return first.WithContext(context.WithoutCancel(first.Context()))
		},
	} {
		inBubble(t, Options{}, func(a app) {
			limit := a.PerIP("site", one...)
			ctx, end := context.WithCancel(a.t.Context())
			defer end()
			c, _ := gin.CreateTestContext(httptest.NewRecorder())
			c.Request = httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil)
			c.Request.Header.Set("Authorization", "secret")
			limit(c)
			if strings.Contains(fmt.Sprint(c.Request.Context()), "secret") {
				t.Error("the context prints the request's headers")
			}
			c.Keys, c.Request = nil, later(c.Request, end) // as when Gin's pool hands it out again
			limit(c)
			if !c.IsAborted() {
				t.Errorf("%s: it was admitted", name)
			}
		})
	}
}

func TestRequestThatIsServedAgainIsChargedAgain(t *testing.T) {
	for _, contentType := range []string{"text/plain", "multipart/form-data; boundary=x"} {
		inBubble(t, Options{}, func(a app) {
			handled := 0
			a.router.POST("/:page", a.PerIP("site", perDay(4)...), func(*gin.Context) { handled++ })
			request := httptest.NewRequest(http.MethodPost, "/", nil)
			request.Header.Set("Content-Type", contentType)
			for page := range 10 {
				request.URL.Path = fmt.Sprint("/", page)
				a.router.ServeHTTP(httptest.NewRecorder(), request)
			}
			if handled != 4 {
				t.Errorf("%s: %d were admitted", contentType, handled)
			}
		})
	}
}

func TestForwardedRequestKeepsItsSlotUnderAnotherContext(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		a.router.Use(a.Limit(Rule{Name: "site", MaxInFlight: 1}))
		a.route(func(c *gin.Context) { c.Request = c.Request.WithContext(context.Background()) }, a.rewrite)
		a.router.GET("/new")
		a.expect("- -", "200 200")
	})
}

func TestSubrequestsOfAForwardedRequestAreEachCharged(t *testing.T) {
	for name, subrequest := range map[string]func(c *gin.Context, path string) *http.Request{
		"new requests": func(_ *gin.Context, path string) *http.Request {
			return httptest.NewRequest(http.MethodGet, path, nil)
		},
		"its own": func(c *gin.Context, path string) *http.Request {
			c.Request.URL.Path = path
			return c.Request
		},
	} {
		inBubble(t, Options{}, func(a app) {
			handled := 0
			a.route(a.rewrite)
			a.router.GET("/item/:id", a.PerIP("item", perDay(2)...), func(*gin.Context) { handled++ })
			a.router.GET("/new", func(c *gin.Context) {
				for id := range 20 {
					a.router.ServeHTTP(c.Writer, subrequest(c, fmt.Sprint("/item/", id)))
				}
			})
			a.router.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
			if handled != 2 {
				a.t.Errorf("%s: %d were admitted", name, handled)
			}
		})
	}
}

func TestForwardedRequestKeepsItsSlotAndItsDecision(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		a.route(a.Limit(Rule{Name: "site", MaxInFlight: 1, Limits: perDay(10)}), func(c *gin.Context) {
			if c.Query("again") != "" {
				a.rewrite(c)
				return
			}
			c.Request.URL.RawQuery = "again=1"
			a.router.HandleContext(c)
			c.Abort()
		})
		a.router.GET("/new", func(c *gin.Context) {
			if _, limited := DecisionOf(c); limited {
				c.Status(http.StatusAccepted)
			}
		})
		a.expect("-", "202")
	})
}
