package middleware_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

// A user inside claims, an error body of one's own, and automatic bans.
func Example() {
	guard, err := middleware.New(nil, middleware.Options{
		User:      middleware.UserFromContext("claims", "sub"),
		OnRefusal: func(c *gin.Context, r middleware.Refusal) { c.JSON(r.Status, gin.H{"error": r.Detail}) },
		AutoBan:   blacklist.AutoBan{Strikes: 1},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close()

	router := gin.New()
	auth := func(c *gin.Context) { c.Set("claims", map[string]string{"sub": "ann"}) }
	hello := func(c *gin.Context) { c.String(http.StatusOK, "hello") }
	router.GET("/", auth, guard.PerUser("api", ratelimit.PerHour(1)), hello)

	for range 3 {
		response := httptest.NewRecorder()
		router.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
		fmt.Println(response.Code, response.Body)
	}
	// Output:
	// 200 hello
	// 429 {"error":"Too many requests."}
	// 403 {"error":"You are banned."}
}
