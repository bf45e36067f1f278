package soak

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

// No limit of any rule is above these.
const burst, ratePerSecond = 50, 20

// rules names the three rules: one with a fixed limit, one that all processes keep overriding, and one with a new
// plan for each request.
var rules = [...]string{"fixed", "overridden", "plan"}

func limitOf(burst int) []ratelimit.Limit {
	return []ratelimit.Limit{{Rate: ratePerSecond, Period: time.Second, Burst: burst}}
}

func anyLimit(*gin.Context) []ratelimit.Limit { return limitOf(burst - rand.IntN(10)) }

// sendRequests asks for more than each rule's limit, and checks the admissions against G1. Those that Redis decided
// count for the whole fleet, and those decided without Redis for this process alone.
func (s *shared) sendRequests(running context.Context, guard *middleware.Guard, log *slog.Logger) {
	var decision ratelimit.Decision
	gin.SetMode(gin.ReleaseMode)
	router := gin.New()
	for name, rule := range map[string]middleware.Rule{
		"fixed":      {Limits: limitOf(burst)},
		"overridden": {Limits: limitOf(burst - 5)},
		"plan":       {LimitsFor: anyLimit},
	} {
		rule.Name, rule.By, rule.Key = name, middleware.ByKey, func(c *gin.Context) string { return c.Param("key") }
		router.GET("/"+name+"/:key", guard.Limit(rule), func(c *gin.Context) { decision, _ = middleware.DecisionOf(c) })
	}
	var changes sync.WaitGroup
	defer changes.Wait()
	changes.Go(func() { s.changeOverrides(running, guard) })

	alone := map[string]int64{}
	for n := 0; running.Err() == nil; n++ {
		time.Sleep(5 * time.Millisecond)
		key, rule := s.key.Load(), n%len(rules)
		path := fmt.Sprintf("/%s/%d", rules[rule], key)
		decision = ratelimit.Decision{}
		router.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, path, nil))
		s.Requests.Add(1)
		if !decision.Allowed {
			continue
		}
		s.Admitted.Add(1)
		b, over := s.bucketOf(key), false
		if decision.Degraded {
			alone[path]++
			over = alone[path] > b.allowance()
		} else {
			over = b.admitted[rule].Add(1) > b.allowance()+burst*b.losses.Load()
		}
		if over {
			s.OverLimit.Add(1)
			log.Error("WRONG: over the limit", "rule", rules[rule], "degraded", decision.Degraded)
		}
	}
}

// changeOverrides sets or removes an override about twice a second. A change fails while Redis is away.
func (s *shared) changeOverrides(running context.Context, guard *middleware.Guard) {
	for ; running.Err() == nil; time.Sleep(rand.N(time.Second)) {
		var err error
		override := middleware.Override{Rule: "overridden", Everyone: true, Limits: anyLimit(nil)}
		if rand.IntN(3) > 0 {
			err = guard.SetOverride(running, override)
		} else {
			_, err = guard.RemoveOverride(running, override)
		}
		if err == nil {
			s.Overrides.Add(1)
		}
	}
}
