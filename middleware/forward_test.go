package middleware

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime"
	"testing"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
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
		}, a.PerIP("site", perDay(3)...), func(c *gin.Context) { c.Request = c.Request.WithContext(context.Background()) })
		a.expect("- - -", "200 200 200")
		for i, c := range copies {
			if d, ok := DecisionOf(c); !ok || d.Remaining != 2-i {
				a.t.Errorf("request %d: %+v, %v", i, d, ok)
			}
		}
	})
}

func TestRepeatedCallsAndSubrequestsAreEachCharged(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		limit := a.PerIP("site", perDay(12)...)
		a.router.GET("/part", limit)
		a.route(limit, limit, func(c *gin.Context) {
			a.router.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(c.Request.Context(), http.MethodGet, "/part", nil))
		})
		a.expectPassing("", 4)
	})
}

func TestSubrequestsOfAForwardedRequestAreEachCharged(t *testing.T) {
	for name, subrequest := range map[string]func(c *gin.Context, path string) *http.Request{
		"new requests": func(_ *gin.Context, path string) *http.Request { return httptest.NewRequest(http.MethodGet, path, nil) },
		"its own":      func(c *gin.Context, path string) *http.Request { c.Request.URL.Path = path; return c.Request },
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
			if a.router.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)); handled != 2 {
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

func TestVisitsOfDroppedContextsAreForgotten(t *testing.T) {
	request := httptest.NewRequest(http.MethodGet, "/", nil)
	template, _ := gin.CreateTestContext(httptest.NewRecorder())
	var kept []*gin.Context // spreads the others over many addresses
	for i := range 20 * usualContexts {
		c := &gin.Context{Request: request, Writer: template.Writer}
		if remember(c, new(outcome)); i%1000 == 0 {
			kept = append(kept, c)
			runtime.GC()
		}
	}
	if n := visits.Len(); n > 4*usualContexts {
		t.Errorf("%d visits", n)
	}
	for _, c := range kept {
		shard, address := lockVisit(c)
		if _, found := shard.Get(address); !found {
			t.Error("a context that is in use has lost its visit")
		}
		shard.Unlock()
	}
}
