// Package cors tries the manual's recipe for gin-contrib/cors.
package cors

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/gin-contrib/cors"
	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

func TestEitherOrderAdmitsTheWholeLimit(t *testing.T) {
	const origin = "https://app.example"
	gin.SetMode(gin.TestMode)
	for _, corsFirst := range []bool{true, false} {
		guard := cachetest.Must(middleware.New(nil, middleware.Options{}))
		defer guard.Close()
		config := cors.DefaultConfig()
		config.AllowOrigins = []string{origin}
		config.ExposeHeaders = []string{
			"Retry-After",
			"X-RateLimit-Limit",
			"X-RateLimit-Remaining",
			"X-RateLimit-Reset",
		}
		router, limit := gin.New(), guard.PerIP("site", ratelimit.PerHour(10))
		if corsFirst {
			router.Use(cors.New(config), limit)
		} else {
			router.Use(limit, cors.New(config))
		}
		router.PUT("/", func(*gin.Context) {})
		send := func(method string) *httptest.ResponseRecorder {
			request, response := httptest.NewRequest(method, "/", nil), httptest.NewRecorder()
			request.Header.Set("Origin", origin)
			if method == http.MethodOptions {
				request.Header.Set("Access-Control-Request-Method", http.MethodPut)
			}
			router.ServeHTTP(response, request)
			return response
		}
		for i := range 10 {
			preflight := send(http.MethodOptions)
			call := send(http.MethodPut)
			if preflight.Code != http.StatusNoContent || call.Code != http.StatusOK {
				t.Fatalf("call %d: %d, then %d", i, preflight.Code, call.Code)
			}
		}
		refusal := send(http.MethodPut)
		readable := refusal.Header().Get("Access-Control-Allow-Origin") == origin &&
			strings.Contains(refusal.Header().Get("Access-Control-Expose-Headers"), "Retry-After")
		if refusal.Code != http.StatusTooManyRequests || readable != corsFirst {
			t.Errorf("with cors first %v: %d %v", corsFirst, refusal.Code, refusal.Header())
		}
	}
}
