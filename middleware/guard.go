// Package middleware puts limits, bans and load shedding in front of Gin handlers. It works out who is calling,
// sets the rate limit headers, writes refusals and serves admin routes.
//
// A [Guard], made by [New], gives every middleware. Under a [Rule], a request goes through these steps:
//
//  1. The Guard finds the caller's address behind any trusted proxies, and the signed-in user (identity.go).
//  2. A caller who is banned may be refused with 403 (bans.go).
//  3. The rule chooses the caller's buckets and limits, and applies any override (rule_owner.go, rule_quota.go).
//  4. The request pays its cost, once for each bucket however often it meets the rule (rule_receipt.go).
//  5. The headers describe the tightest limit. A request that cannot pay is refused with 429, which may count
//     as a strike towards a ban (rule_verdict.go, refusal.go).
//
// To read the source, start at enforcer.handle in rule_enforcer.go. Load shedding is in shed.go, and the admin
// files serve the routes of [Guard.MountAdmin].
package middleware

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/bucket"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/middleware/internal/identity"
	"github.com/ginshield/ginshield/middleware/internal/override"
	"github.com/ginshield/ginshield/middleware/internal/shed"
	"github.com/ginshield/ginshield/ratelimit"
)

// Guard makes middlewares that share one limiter and one blacklist. Like Gin's
// own route set-up, its methods panic at start-up on a bad rule. A Guard is
// safe for concurrent use.
type Guard struct {
	store       *bucket.Store
	bans        *blacklist.Blacklist
	overrides   *override.Table
	gate        *shed.Gate
	sheds       atomic.Bool // Shed has been called, so the gate is in use
	shedLog     everyMinute
	clients     *identity.Clients
	user        func(*gin.Context) string
	headers     Headers
	onRefusal   func(*gin.Context, Refusal)
	autoBan     bool
	denyAll     bool // an outage refuses everyone, so its refusals earn no strikes
	log         *slog.Logger
	banned      metrics.Counter
	stopMetrics func() error

	mu    sync.Mutex // guards rules
	rules map[string]*ruleState
}

// New returns a Guard on rdb, or in process if rdb is nil. It succeeds while Redis is down, and the Guard starts to
// use Redis once it answers.
func New(rdb redis.UniversalClient, opts Options) (*Guard, error) {
	g := &Guard{
		user:      opts.User,
		headers:   opts.Headers,
		onRefusal: opts.OnRefusal,
		autoBan:   opts.AutoBan.Strikes > 0,
		denyAll:   opts.OnOutage == ratelimit.DenyAll,
		log:       cmp.Or(opts.Logger, slog.Default()),
		gate:      shed.New(),
		rules:     map[string]*ruleState{},
	}
	if opts.Headers < XRateLimit || opts.Headers > IETFDraft12 {
		return nil, fmt.Errorf(
			"middleware: option Headers %d: want XRateLimit, IETFDraft10, IETFDraft12 or NoHeaders", opts.Headers)
	}
	var err error
	g.clients, err = identity.NewClients(opts.identity(), g.log)
	if err != nil {
		return nil, fmt.Errorf("middleware: %w", err)
	}
	g.store, err = bucket.New(rdb, opts.store())
	if err != nil {
		return nil, fmt.Errorf("middleware: %w", err)
	}
	prefix := cmp.Or(opts.Prefix, redisconn.DefaultPrefix)
	g.overrides = override.New(g.store.Conn(), prefix, g.log)
	g.bans, err = blacklist.New(rdb, opts.blacklist(g.clients.Proxies(), g.refill))
	if err != nil {
		return nil, errors.Join(err, g.store.Close())
	}
	owner := metrics.Owner{Component: "middleware", Prefix: prefix}
	g.stopMetrics, err = metrics.Register(opts.MeterProvider, owner, g.metrics()...)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("middleware: %w", err), g.store.Close(), g.bans.Close())
	}
	return g, nil
}

// Bans returns the Guard's blacklist, for banning and importing from code.
// Lifting a ban also refills the subject's buckets under every rule without a Key.
func (g *Guard) Bans() *blacklist.Blacklist { return g.bans }

// Close stops the Guard's goroutines and leaves the Redis client open.
func (g *Guard) Close() error {
	return errors.Join(g.stopMetrics(), g.store.Close(), g.bans.Close())
}
