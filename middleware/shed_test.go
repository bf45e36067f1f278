package middleware

import (
	"context"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/testutil"
)

func TestShed(t *testing.T) {
	log := &testutil.Log{}
	inBubble(t, Options{Logger: log.Logger(), AutoBan: blacklist.AutoBan{Strikes: 1}}, func(a app) {
		priority := func(c *gin.Context) int { return map[string]int{"high": 1, "never": NeverShed}[c.Query("p")] }
		connection := make(chan struct{}, 1)
		a.router.Use(gin.RecoveryWithWriter(nil), a.StrikeOn(503), a.Shed(priority))
		a.route(a.rewrite)
		a.router.GET("/new", func(c *gin.Context) {
			if c.Query("p") == "panic" {
				panic("out of paper")
			} else if c.Query("p") != "never" {
				connection <- struct{}{}
				time.Sleep(10 * time.Millisecond)
				<-connection
			}
		})
		a.expect("p=panic -", "500 200")
		if s := a.Stats().Shedding; s.Admitted != 2 || s.InFlight != 0 {
			a.t.Errorf("%+v", s)
		}

		var crowd sync.WaitGroup
		for i := range 2500 {
			time.Sleep(2 * time.Millisecond)
			crowd.Go(func() {
				if i > 1500 && i%100 == 0 {
					a.expect("p=high p=never", "200 200")
					return
				}
				r := a.do(http.MethodGet, "/", "")
				wasShed := r.Code == 503 && r.Header().Get("Retry-After") == "1"
				if r.Code != 200 && !wasShed {
					a.t.Errorf("%d %v", r.Code, r.Header())
				}
			})
		}
		crowd.Wait()
		if a.Stats().Shedding.Refused < 1500 || log.Count("overloaded") != 1 {
			a.t.Errorf("%+v; logged %s", a.Stats().Shedding, log)
		}
	})
}

func TestShedTakesTimeoutsForOverload(t *testing.T) {
	for _, whose := range []string{"the client's", "the handler's"} {
		inBubble(t, Options{}, func(a app) {
			connection := make(chan struct{}, 1)
			var answers atomic.Int64
			began := time.Now()
			a.router.GET("/search", a.Shed(nil), func(c *gin.Context) {
				ctx, cancel := context.WithTimeout(c.Request.Context(), time.Second)
				defer cancel()
				c.Request = c.Request.WithContext(ctx)
				select {
				case connection <- struct{}{}:
					time.Sleep(450 * time.Millisecond)
					<-connection
				case <-ctx.Done():
				}
				switch {
				case ctx.Err() != nil && whose == "the handler's":
					c.Status(http.StatusGatewayTimeout)
				case ctx.Err() == nil && time.Since(began) > 10*time.Second:
					answers.Add(1)
				}
			})
			timeout := map[string]time.Duration{
				"the client's":  990 * time.Millisecond,
				"the handler's": time.Minute,
			}[whose]
			var crowd sync.WaitGroup
			for range 2000 {
				time.Sleep(10 * time.Millisecond)
				crowd.Go(func() {
					ctx, cancel := context.WithTimeout(context.Background(), timeout)
					defer cancel()
					request := httptest.NewRequestWithContext(ctx, http.MethodGet, "/search", nil)
					a.router.ServeHTTP(httptest.NewRecorder(), request)
				})
			}
			crowd.Wait()
			if answers.Load() < 16 {
				a.t.Errorf("%s timeout: %d answers of a possible 22 in the last 10 s; %+v",
					whose, answers.Load(), a.Stats().Shedding)
			}
		})
	}
}
