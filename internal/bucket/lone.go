package bucket

import (
	"context"
	"math"
	"strings"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn"
)

// The redis_rate library defines the format of a bucket in Redis, and decides a request that is alone in its batch.
// TestScriptAndRedisRateAgree checks that spend.lua gives the same results and stores the same format.

// redis_rate's clock is a float64 of seconds. A tick of the shared clock is the lowest bit of that float.
const (
	ticksPerSecond = 1 << 24
	sharedTick     = float64(time.Second) / ticksPerSecond
)

// forRedisRate rounds a token's interval up to a multiple of 2^-23 s (119 ns), which redis_rate's
// clock can add exactly until 2051. Any other interval loses a bit there, which shows as a
// Remaining that is one too low, or as a fresh key that is refused.
func forRedisRate(limit Limit) redis_rate.Limit {
	seconds, rate := limit.Period.Seconds()/float64(limit.Rate), 1<<23
	for seconds*float64(rate) > 1<<32 { // the period must fit a Duration
		rate /= 2
	}
	period := time.Duration(math.Ceil(seconds*float64(rate))) * time.Second
	return redis_rate.Limit{Rate: rate, Period: period, Burst: limit.Burst}
}

// sharedShape returns a limit's shape in ticks of Redis's clock, with the interval that redis_rate would use.
func sharedShape(limit Limit) shape {
	rounded := forRedisRate(limit)
	return newShape(limit, sharedTick, int64(rounded.Period/time.Second)*int64(ticksPerSecond/rounded.Rate))
}

// isForRedisRate reports whether all that the group does is take one caller's tokens from one bucket.
func (g group) isForRedisRate() bool {
	c := g.calls[0]
	return len(g.calls) == 1 && len(g.parts) == 1 && !g.parts[0].hasRecord && c.action.verb == take && c.allowed == 1
}

// askRedisRate decides a group for which isForRedisRate is true, and leaves the result in its call.
func (sb *sharedBuckets) askRedisRate(g group) error {
	c, p := g.calls[0], g.parts[0]
	bucket := &p.fixed.shared
	key := sb.keys.anchor(p.fixed, c.digest)
	result, err := sb.rate.AllowN(context.Background(), key, forRedisRate(bucket.Limit), int(c.action.tokens))
	if err != nil {
		return err
	}
	toFull := int64(math.Round(float64(result.ResetAfter) / sharedTick))
	if result.Allowed == 0 {
		c.note(p, 0, toFull)
		return nil
	}
	// redis_rate returns times with 14 digits, which may round a time of many days up. Remaining bounds the true
	// time.
	c.note(p, 1, min(toFull, bucket.window-int64(result.Remaining)*bucket.interval))
	return nil
}

// scripter is the client that redis_rate sees. It sends through redisconn, and
// drops redis_rate's own key prefix so that every key starts with the user's.
type scripter struct {
	redis.Cmdable // nil: redis_rate calls only the methods below
	conn          *redisconn.Shards
}

func (s scripter) EvalSha(_ context.Context, hash string, keys []string, args ...any) *redis.Cmd {
	return s.eval("evalsha", hash, keys, args)
}

func (s scripter) Eval(_ context.Context, source string, keys []string, args ...any) *redis.Cmd {
	return s.eval("eval", source, keys, args)
}

func (s scripter) eval(verb, script string, keys []string, args []any) *redis.Cmd {
	key := strings.TrimPrefix(keys[0], "rate:")
	cmd := redisconn.EvalCmd(verb, script, []string{key}, args)
	err := s.conn.Run(nil, key, cmd)
	if redis.HasErrorPrefix(err, "NOSCRIPT") {
		// go-redis 9.19 sends the script's source only after this exact error, and Valkey words its own differently.
		err = redis.ErrNoScript
	}
	if err != nil {
		return redis.NewCmdResult(nil, err)
	}
	return cmd
}
