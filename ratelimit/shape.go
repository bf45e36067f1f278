package ratelimit

import (
	"math"
	"time"

	"github.com/go-redis/redis_rate/v10"
)

// shape is a limit as the cell rate algorithm sees it: a bucket's whole state
// is its time to full, which is how long it needs to regain every token.
type shape struct {
	limit    Limit
	interval float64          // nanoseconds to regain one token
	inRedis  redis_rate.Limit // the same, as redis_rate takes it
}

// tokens is the number of whole tokens in a bucket with the given time to full. The
// slack absorbs the rounding of a time to full to nanoseconds.
func (s shape) tokens(toFull int64) int {
	if toFull <= 0 {
		return s.limit.Burst
	}
	return max(0, int(float64(s.limit.Burst)-(float64(toFull)-0.5)/s.interval))
}

// wait is the time until a bucket with the given time to full can pay cost.
func (s shape) wait(toFull int64, cost int) time.Duration {
	return time.Duration(toFull - int64(float64(s.limit.Burst-cost)*s.interval))
}

func (s shape) refusal(toFull int64, cost int) Decision {
	return Decision{
		Limit:      s.limit,
		Remaining:  min(s.tokens(toFull), cost-1),
		RetryAfter: max(s.wait(toFull, cost), 1),
		ResetAfter: time.Duration(toFull),
	}
}

// shapeOf rounds a token's interval up to a multiple of 2^-23 s (119 ns).
// redis_rate adds intervals to a float64 clock that holds such multiples
// exactly until 2051. Any other interval loses a bit there, which shows as a
// Remaining that is one too low, or as a fresh key that is refused.
func shapeOf(limit Limit) shape {
	seconds, parts := limit.Period.Seconds()/float64(limit.Rate), 1<<23
	for seconds*float64(parts) > 1<<32 { // the period must fit a Duration
		parts /= 2
	}
	ticks := math.Ceil(seconds * float64(parts))
	return shape{
		limit:    limit,
		interval: ticks / float64(parts) * float64(time.Second),
		inRedis:  redis_rate.Limit{Rate: parts, Period: time.Duration(ticks) * time.Second, Burst: limit.Burst},
	}
}

// admission reports a time to full without the rounding, so that an empty 100/m bucket
// resets in 60 s and not a microsecond more.
func (s shape) admission(toFull int64, remaining int) Decision {
	exact := float64(s.limit.Period) / float64(s.limit.Rate)
	return Decision{
		Allowed:    true,
		Limit:      s.limit,
		Remaining:  min(remaining, s.limit.Burst),
		ResetAfter: time.Duration(float64(max(toFull, 0)) * exact / s.interval).Round(time.Microsecond),
	}
}
