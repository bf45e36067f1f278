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

// redis_rate defines the buckets in Redis, and decides a request that goes there alone.
// TestScriptAndRedisRateAgree holds spend.lua to the same results and the same format.

// Its clock is a float64 of seconds, and a tick here is the last bit of that.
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
	return redis_rate.Limit{Rate: rate, Period: time.Duration(math.Ceil(seconds*float64(rate))) * time.Second, Burst: limit.Burst}
}

func sharedShape(limit Limit) shape {
	rounded := forRedisRate(limit)
	return newShape(limit, sharedTick, int64(rounded.Period/time.Second)*int64(ticksPerSecond/rounded.Rate))
}

// isForRedisRate reports whether all that the group does is take one caller's tokens from one bucket.
func (g group) isForRedisRate() bool {
	c := g.calls[0]
	return len(g.calls) == 1 && len(g.parts) == 1 && !g.parts[0].hasRecord && c.action.verb == take && c.allowed == 1
}

func (sb *sharedBuckets) askRedisRate(g group) error {
	c, p := g.calls[0], g.parts[0]
	bucket, key := &p.fixed.shared, sb.keys.anchor(p.fixed, c.digest)
	result, err := sb.rate.AllowN(context.Background(), key, forRedisRate(bucket.Limit), int(c.action.tokens))
	if err != nil {
		return err
	}
	toFull := int64(math.Round(float64(result.ResetAfter) / sharedTick))
	if result.Allowed == 0 {
		c.note(p, 0, toFull)
		return nil
	}
	// It gives times in 14 digits, which may round those of many days up.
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
		err = redis.ErrNoScript // the only words on which go-redis 9.19 sends the source; Valkey has others
	}
	if err != nil {
		return redis.NewCmdResult(nil, err)
	}
	return cmd
}
