package middleware

import (
	"context"
	"fmt"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/ratelimit"
)

// Keyed is a limit that a handler applies itself, for a key that the handler finds in the request's body, such as
// the account of a login. For a key in the headers, use a Rule with ByKey. Keys reach Redis only as digests. A
// Keyed is safe for concurrent use.
type Keyed struct{ rule *enforcer }

// Keyed returns a limit for use inside handlers. Make it once, at start-up.
func (g *Guard) Keyed(name string, limits ...ratelimit.Limit) *Keyed {
	noKey := func(*gin.Context) string { return "" } // unused: each call of a method brings its own key
	return &Keyed{g.register(Rule{Name: name, Limits: limits, By: ByKey, Key: noKey})}
}

func (k *Keyed) quota(key string) quota {
	return k.rule.quotaOf(owner{by: ByKey, key: key}, k.rule.Limits, noMethod)
}

// Allow takes a token from the key's bucket. If it returns false it has
// written the refusal, and the handler should return.
func (k *Keyed) Allow(c *gin.Context, key string) bool {
	if _, v := k.rule.pay(c, findOutcome(c), k.quota(key), 1); v != admitted {
		return false
	}
	k.rule.state.allowed.Inc()
	return true
}

// Settle corrects the one token that Allow took to the request's final cost, as
// Rule.FinalCost does. A cost of 0 refunds it.
func (k *Keyed) Settle(key string, finalCost int) error {
	if finalCost < 0 {
		return fmt.Errorf("%w: %d is negative", ratelimit.ErrCost, finalCost)
	}
	k.rule.guard.add(k.quota(key), finalCost-1)
	return nil
}

// Peek returns what the key has left under each limit, without spending it.
func (k *Keyed) Peek(ctx context.Context, key string) ([]ratelimit.Decision, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return k.rule.guard.peek(k.quota(key)), nil
}

// Reset refills the key's bucket, after a successful login for instance.
func (k *Keyed) Reset(ctx context.Context, key string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return k.rule.guard.reset(k.rule.state, owner{by: ByKey, key: key})
}
