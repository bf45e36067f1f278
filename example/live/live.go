// Package live is the example's page, and the routes behind its buttons. A
// shop that is copied does not need it.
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

// text joins some of those files.
func text(names ...string) (joined string) {
	for _, name := range names {
		content, _ := files.ReadFile(name) // they are embedded
		joined += string(content)
	}
	return joined
}

// Mount serves the page at /, and its bursts under /admin/bursts. They stop when ctx ends.
func Mount(ctx context.Context, s *shop.Shop) {
	style, script := text("page.css"), text("common.js", "chart.js", "traffic.js", "bans.js", "page.js")
	page := []byte(strings.NewReplacer("<style></style>", "<style>"+style+"</style>", "<script></script>", "<script>"+script+"</script>").Replace(text("page.html")))
	policy := "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; style-src " + digest(style) + "; script-src " + digest(script)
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

func digest(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// result is what a burst's clients saw, and what it cost the shop.
type result struct {
	burst.Result
	Layers map[cacheaside.Layer]int64 `json:"layers"`
	// Queries counts all product queries while it ran, those that filled the cache before it too.
	Queries int64 `json:"db_queries"`
}

// run calls the router directly, so that the burst's clients have addresses of
// their own and the viewer's is not the one that gets banned.
func run(ctx context.Context, s *shop.Shop, b burst.Burst) (r result) {
	var layers shop.Tally
	queriesBefore, _ := s.DB.Queries()
	send := func(ctx context.Context, client netip.Addr, path string) (int, error) {
		request, response := httptest.NewRequestWithContext(ctx, http.MethodGet, path, nil), httptest.NewRecorder()
		request.RemoteAddr = netip.AddrPortFrom(client, 1).String()
		s.Router.ServeHTTP(response, request)
		return response.Code, ctx.Err() // a real client would have hung up
	}
	// A failure of either call below shows in the burst's own figures.
	_, _ = s.ByID.Warm(ctx, cacheaside.WarmUp[int64]{Keys: b.WarmIDs()})
	// The shop's TTL is ten minutes, so the entries are ended by hand part of the way in.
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
