// Package pagecache caches whole responses of Gin routes, and lets GORM's writes invalidate them.
//
//	pages := pagecache.New(cache)
//	router.GET("/products/:id", pages.Public(cacheaside.Policy{}), showProduct)
//	router.GET("/orders", auth, pages.Private(cacheaside.Policy{}, "user"), listOrders)
//
// A response depends on all that its handlers have read through GORM, as the entry of a
// cacheaside.Query does, and has the same guarantees. What keeps one caller's response from another is a
// single rule: the handlers after the middleware see only those parts of a request that are in the
// response's key. The middlewares before it see all, and run on a hit too. docs/responses.md has the rest.
package pagecache

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// Pages makes the middlewares of one cache. Their figures are in its Stats, under names such as "GET /products/:id".
type Pages struct{ cache *cacheaside.Cache }

// New returns the Pages of a cache.
func New(cache *cacheaside.Cache) *Pages { return &Pages{cache} }

// Public returns a middleware for routes whose response is the same for everyone. Their handlers see the
// host, the path and the query, and no header, cookie, address or context value of the caller's.
//
// It serves any number of one router's routes. Of several in one chain, the last counts. It panics
// if the policy is not valid, or has Bloom.
func (p *Pages) Public(policy cacheaside.Policy) gin.HandlerFunc {
	m, err := p.newMiddleware(policy, nil)
	if err != nil {
		panic(fmt.Sprintf("pagecache: Public: %v", err))
	}
	return m.serve
}

// Private is Public for routes whose response is one user's. Earlier middlewares have stored that user under
// the key user, with c.Set or in the request's context. The handlers see this value too, and
// those under any further keys. Callers share a response only if all those values are equal, field for field.
//
// Nothing is cached for a request whose user is absent or zero, and its handlers see all of it.
func (p *Pages) Private(policy cacheaside.Policy, user any, further ...any) gin.HandlerFunc {
	m, err := p.newMiddleware(policy, slices.Concat([]any{user}, further))
	if err != nil {
		panic(fmt.Sprintf("pagecache: Private: %v", err))
	}
	return m.serve
}

func (p *Pages) newMiddleware(policy cacheaside.Policy, owner ownerKeys) (*middleware, error) {
	if p.cache == nil {
		return nil, errors.New("the cache is nil")
	}
	if errGinChanged != nil {
		return nil, errGinChanged
	}
	for _, key := range owner {
		if v := reflect.ValueOf(key); !v.IsValid() || !v.Comparable() {
			return nil, fmt.Errorf("a %T is no context key: give the key that the user is stored under", key)
		}
	}
	if len(owner) > 0 {
		policy.Partition = owner.passedOnBy(policy.Partition)
	}
	newPolicy := lookup.NewPagePolicy.(func(*cacheaside.Cache, cacheaside.Policy) (*lookup.PagePolicy, error))
	resolved, err := newPolicy(p.cache, policy)
	return &middleware{policy: resolved, owner: owner}, err
}

// ownerKeys is the context keys of a private route. The first is the user's.
type ownerKeys []any

// passedOnBy returns a Policy.Partition that also reads the keys, since the values
// which that reads are in a response's key, and are shown to its handlers.
func (keys ownerKeys) passedOnBy(partition func(context.Context) string) func(context.Context) string {
	return func(ctx context.Context) string {
		for _, key := range keys {
			ctx.Value(key)
		}
		if partition == nil {
			return ""
		}
		return partition(ctx)
	}
}
