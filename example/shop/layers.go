package shop

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"sync"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
)

// This file counts each request under the one layer that answered it, for the live page. A shop that is copied does
// not need this file.

// The layers besides the cache's.
const (
	byHandler cacheaside.Layer = "handler" // the request needed no data, or was malformed
	byBan     cacheaside.Layer = "ban"
	byLimit   cacheaside.Layer = "limit"
	byShed    cacheaside.Layer = "shed"
	byTimeout cacheaside.Layer = "timed_out" // the client gave up before it had an answer
)

// byDepth lists layers from the shallowest to the deepest. A request that meets several counts under the deepest.
var byDepth = []cacheaside.Layer{
	byHandler, cacheaside.FromNearCache, cacheaside.FromFilter,
	cacheaside.FromNullMarker, cacheaside.FromStore, cacheaside.FromDatabase,
}

// Tally counts finished requests by their layer. It is safe for concurrent use.
type Tally struct {
	mu     sync.Mutex // guards counts
	counts map[cacheaside.Layer]int64
}

func (t *Tally) add(layer cacheaside.Layer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[cacheaside.Layer]int64{}
	}
	t.counts[layer]++
}

// Counts returns the requests of each layer that has had any, and their sum.
func (t *Tally) Counts() (byLayer map[cacheaside.Layer]int64, total int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	byLayer = map[cacheaside.Layer]int64{}
	maps.Copy(byLayer, t.counts)
	for _, count := range byLayer {
		total += count
	}
	return byLayer, total
}

type tallyKey struct{}

// Context returns a context whose requests count in t, besides the shop's own tally.
func (t *Tally) Context(ctx context.Context) context.Context {
	return context.WithValue(ctx, tallyKey{}, t)
}

const layerKey = "layer"

// countByLayer is the middleware that counts a request, once it has ended, under the layer that answered it.
func (s *Shop) countByLayer(c *gin.Context) {
	layer := byHandler
	ctx := c.Request.Context()
	c.Set(layerKey, &layer)
	c.Request = c.Request.WithContext(cacheaside.Observe(ctx, func(l cacheaside.Layer) { reach(c, l) }))
	defer func() {
		switch status := c.Writer.Status(); {
		case status == http.StatusForbidden:
			layer = byBan
		case status == http.StatusTooManyRequests:
			layer = byLimit
		case ctx.Err() != nil:
			layer = byTimeout
		case status == http.StatusServiceUnavailable:
			layer = byShed
		}
		s.requests.add(layer)
		if own, ok := ctx.Value(tallyKey{}).(*Tally); ok {
			own.add(layer)
		}
	}()
	c.Next()
}

// reach notes that a request has met a layer, unless it has already met a deeper layer.
func reach(c *gin.Context, layer cacheaside.Layer) {
	deepest := c.MustGet(layerKey).(*cacheaside.Layer)
	if slices.Index(byDepth, layer) > slices.Index(byDepth, *deepest) {
		*deepest = layer
	}
}

// db returns the database, for a handler that writes or that reads past the cache.
func (s *Shop) db(c *gin.Context) *gorm.DB {
	reach(c, cacheaside.FromDatabase)
	return s.DB.WithContext(c.Request.Context())
}
