package middleware

import (
	"context"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/ratelimit"
)

// Keyed is a limit that a handler applies itself, for a key that it finds in
// the request's body, such as the account of a login; for a key in the
// headers, use a Rule with ByKey. Keys reach Redis only as
// digests. A Keyed is safe for concurrent use.
type Keyed struct {
	guard  *Guard
	rule   *ruleState
	limits []ratelimit.Limit
}

// Keyed returns a limit for use inside handlers. Make it once, at start-up.
func (g *Guard) Keyed(name string, limits ...ratelimit.Limit) *Keyed {
	rule := g.register(Rule{Name: name, Limits: limits})
	return &Keyed{guard: g, rule: rule, limits: rule.adopt(limits)}
}

// Allow takes a token from the key's bucket. If it returns false it has
// written the refusal, and the handler should return.
func (k *Keyed) Allow(c *gin.Context, key string) bool {
	return k.guard.enforce(c, request{rule: k.rule, key: joinKey(k.rule.name, "", key), limits: k.limits, cost: 1}) == admitted
}

// Reset refills the key's bucket, after a successful login for instance.
func (k *Keyed) Reset(ctx context.Context, key string) error {
	return k.guard.reset(ctx, k.rule, joinKey(k.rule.name, "", key))
}
