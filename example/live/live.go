// Package live serves the example's live page, and the routes behind its buttons. A shop that is copied does not
// need it.
//
// Mount, in live.go, inlines the embedded style and scripts into one HTML page. The page polls the shop's admin
// routes, and each of its buttons runs a burst from package burst against the shop's router.
package live

import (
	"context"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/example/burst"
	"github.com/ginshield/ginshield/example/shop"
)

//go:embed *.html *.css *.js
var files embed.FS

// text returns the contents of the named embedded files, joined in order.
func text(names ...string) (joined string) {
	for _, name := range names {
		content, _ := files.ReadFile(name) // the files are embedded, so reading cannot fail
		joined += string(content)
	}
	return joined
}

// Mount serves the page at /, and a route for each burst under /admin/bursts. A running burst stops when ctx ends.
func Mount(ctx context.Context, s *shop.Shop) {
	style := text("page.css")
	script := text("common.js", "chart.js", "traffic.js", "bans.js", "page.js")
	inliner := strings.NewReplacer(
		"<style></style>", "<style>"+style+"</style>",
		"<script></script>", "<script>"+script+"</script>",
	)
	page := []byte(inliner.Replace(text("page.html")))
	policy := "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; " +
		"style-src " + digest(style) + "; script-src " + digest(script)
	s.Router.GET("/", func(c *gin.Context) {
		c.Header("Content-Security-Policy", policy)
		c.Data(http.StatusOK, "text/html; charset=utf-8", page)
	})

	var running sync.Mutex // one burst at a time
	for _, b := range burst.All() {
		s.Admin.POST("/bursts/"+b.Name, func(c *gin.Context) {
			if !running.TryLock() {
				c.JSON(http.StatusConflict, map[string]string{"detail": "another burst is running"})
				return
			}
			defer running.Unlock()
			c.JSON(http.StatusOK, run(ctx, s, b))
		})
	}
}

// digest returns the hash by which a Content-Security-Policy allows an inline style or script.
func digest(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// result is what a burst's clients saw, and what it cost the shop.
type result struct {
	burst.Result
	Layers map[cacheaside.Layer]int64 `json:"layers"`
	// Queries counts all product queries during the burst, including those that warmed the cache for it.
	Queries int64 `json:"db_queries"`
}

// run sends a burst to the shop. It calls the router directly, so that the burst's clients have addresses of their
// own, and the viewer's address is not the one that gets banned.
func run(ctx context.Context, s *shop.Shop, b burst.Burst) (r result) {
	var layers shop.Tally
	queriesBefore, _ := s.DB.Queries()
	send := func(ctx context.Context, client netip.Addr, path string) (int, error) {
		request := httptest.NewRequestWithContext(ctx, http.MethodGet, path, nil)
		response := httptest.NewRecorder()
		request.RemoteAddr = netip.AddrPortFrom(client, 1).String()
		s.Router.ServeHTTP(response, request)
		return response.Code, ctx.Err() // a real client would have hung up
	}
	// A failure of either call below shows in the burst's own figures.
	_, _ = s.ByID.Warm(ctx, cacheaside.WarmUp[int64]{Keys: b.WarmIDs()})
	// The shop's TTL is ten minutes, so the entries are invalidated part of the way in, to stand in for their
	// expiry.
	expire := sync.OnceFunc(func() { _ = s.ByID.Invalidate(ctx, b.WarmIDs()...) })
	r.Result = b.Run(layers.Context(ctx), send, func(done float64) {
		if done > 0.3 {
			expire()
		}
	})
	r.Layers, _ = layers.Counts()
	r.Queries, _ = s.DB.Queries()
	r.Queries -= queriesBefore
	return r
}
