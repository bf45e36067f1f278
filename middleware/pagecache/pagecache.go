// Package pagecache caches whole responses of Gin routes, and lets GORM's writes invalidate them.
//
//	pages := pagecache.New(cache)
//	router.GET("/products/:id", pages.Public(cacheaside.Policy{}), showProduct)
//	router.GET("/orders", auth, pages.Private(cacheaside.Policy{}, "user"), listOrders)
//
// A response depends on all that its handlers have read through GORM, as the entry of a [cacheaside.Query]
// does, and has the same guarantees. Anything else that they use, such as a file or the time of day, is
// cached with the response until its TTL.
//
// One rule keeps a caller's response from reaching another caller: the handlers after the middleware see only
// those parts of a request that are in the response's key. The middlewares before it see the whole request,
// and run on a hit too. So put limits, CORS, authentication and every check of access before it.
//
// # How it works
//
//  1. A request's key is made of its host, path and query, the headers that the route's responses have named
//     in Vary, and the context values that [Pages.Private] names or Policy.Partition reads.
//  2. On a hit the stored response is sent, and the handlers do not run. A 200 has an ETag, so a conditional
//     request may get a 304.
//  3. On a miss the handlers run once for all the requests with that key. They get a copy of the request that
//     has only the parts in the key, and their response is recorded.
//  4. A 200 or a 404 is stored, unless the handlers have, for example, set a cookie, forbidden storing,
//     streamed, or written to the database. The Cache-Status header tells what happened, and why.
//
// A run of the handlers is a load, and takes one of the cache's Options.MaxLoads slots. A request that gets
// no slot in time is answered with 503. docs/responses.md says when a response is not stored.
//
// To read the source, start at route.try in route.go. The rule that keeps callers apart is in visit.go.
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

// Pages makes the caching middlewares of one cache. Each route's figures are in the cache's Stats, under a
// name such as "GET /products/:id".
type Pages struct{ cache *cacheaside.Cache }

// New returns a Pages whose middlewares keep their responses in cache.
func New(cache *cacheaside.Cache) *Pages { return &Pages{cache} }

// Public returns a middleware for routes whose response is the same for everyone. Their handlers see the
// request's host, path and query, but not the caller's address, headers, cookies or context values. There are
// two exceptions, which both become part of the key: a header that a response of the route has named in Vary,
// and a context value that policy.Partition reads.
//
// A 200 is kept for the policy's TTL, and a 404 for its NullTTL. One middleware can serve any number of
// routes, but of one router only. If a route's chain has several of this package's middlewares, the last one
// decides.
//
// Public panics if the policy is not valid, or has Bloom.
//
// On a route that varies by Authorization or Cookie, only the requests without that header are cached. If a GORM
// callback asks for a tenant that policy.Partition does not read, callers that have one go past the cache. A handler
// that reads the tenant itself just finds none.
//
// The handlers' context ends at the request's deadline, but not when the client leaves, since others may be waiting.
// Under InBackground they may run after their request has been answered. Instances share responses if they run the same
// executable, and call Public and Private in the same order.
func (p *Pages) Public(policy cacheaside.Policy) gin.HandlerFunc {
	m, err := p.newMiddleware(policy, nil)
	if err != nil {
		panic(fmt.Sprintf("pagecache: Public: %v", err))
	}
	return m.serve
}

// Private is like Public, but for routes whose response belongs to one user. The argument user is the key
// under which an earlier middleware stores the user, with c.Set or in the request's context. The further
// arguments are the keys of any other values that the handlers need. Name every value that they read, since
// they see no others.
//
// Two requests share a response only if all those values are equal, field for field. A value must be plain
// data, such as an id, a row or a map of claims. If the user is absent or zero, nothing is cached, and the
// handlers see the whole request.
//
// A cached response gets "Cache-Control: private", unless that header is already set.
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
		policy.Partition = owner.addedTo(policy.Partition)
	}
	newPolicy := lookup.NewPagePolicy.(func(*cacheaside.Cache, cacheaside.Policy) (*lookup.PagePolicy, error))
	resolved, err := newPolicy(p.cache, policy)
	return &middleware{policy: resolved, owner: owner}, err
}

// ownerKeys lists the context keys that were given to Private. The first is the user's.
type ownerKeys []any

// addedTo returns a Policy.Partition that reads the keys and then calls partition, which may be nil. Reading
// them is enough: every value that a Partition reads goes into the response's key, and is shown to the
// handlers.
func (keys ownerKeys) addedTo(partition func(context.Context) string) func(context.Context) string {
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
