package bucket

import (
	"cmp"
	"math"
	"time"
)

// MaxRefill bounds a bucket's time to full, and so keeps its arithmetic inside an int64.
const MaxRefill = 10 * 365 * 24 * time.Hour

// Limit has the fields of ratelimit.Limit. This package takes only limits that ratelimit.Limit.Validate accepts.
type Limit struct {
	Rate   int
	Period time.Duration
	Burst  int
}

// WithBurst returns the limit with its default burst, which is the rate, filled in.
func (l Limit) WithBurst() Limit {
	l.Burst = cmp.Or(l.Burst, l.Rate)
	return l
}

// Compare orders limits by period, then by rate, and then by burst, each with the lowest first.
func (l Limit) Compare(other Limit) int {
	return cmp.Or(
		cmp.Compare(l.Period, other.Period),
		cmp.Compare(l.Rate, other.Rate),
		cmp.Compare(l.Burst, other.Burst),
	)
}

// Decision is the answer to one request. Its fields are documented in ratelimit.Decision.
type Decision struct {
	Allowed    bool
	Degraded   bool
	Limit      Limit
	Remaining  int
	RetryAfter time.Duration
	ResetAfter time.Duration
}

// shape is a limit in the terms of the generic cell rate algorithm (GCRA). Its times are whole ticks of one clock:
// the process's or Redis's.
type shape struct {
	Limit
	tick     float64 // the length of a tick, in nanoseconds
	interval int64   // to regain one token; rounded up, so that rounding never admits more than the rate
	window   int64   // to regain the whole burst
}

func newShape(limit Limit, tick float64, interval int64) shape {
	return shape{Limit: limit, tick: tick, interval: interval, window: interval * int64(limit.Burst)}
}

// localShape returns a limit's shape on the process's clock, whose tick is a nanosecond.
func localShape(limit Limit) shape {
	return newShape(limit, 1, (int64(limit.Period)-1)/int64(limit.Rate)+1)
}

// left is the number of whole tokens in a bucket with the given time to full.
func (s *shape) left(toFull int64) int { return int(max(s.window-toFull, 0) / s.interval) }

// wait returns the ticks until a bucket can pay cost. The result is 0 or less if the bucket can pay at once.
func (s *shape) wait(toFull int64, cost int) int64 { return toFull + s.interval*int64(cost) - s.window }

// decision describes a bucket to a request that must wait for wait ticks. The request is allowed if wait is 0 or
// less.
func (s *shape) decision(toFull, wait int64) Decision {
	spent := float64(toFull) / float64(s.interval)
	return Decision{
		Allowed:    wait <= 0,
		Limit:      s.Limit,
		Remaining:  s.left(toFull),
		RetryAfter: time.Duration(math.Ceil(float64(max(wait, 0)) * s.tick)),
		// This leaves out the interval's rounding, so that an empty 100/m resets in 60 s and not a microsecond more.
		ResetAfter: time.Duration(spent*float64(s.Period)/float64(s.Rate) + 0.5),
	}
}

// shapes is a quota's limits on one clock. Its methods take the time to full of each.
type shapes []shape

// admission returns the Decision for an admitted request. It describes the limit with the fewest tokens left, and
// among equals the limit that takes the longest to refill.
func (all shapes) admission(toFull []int64) Decision {
	tightest := all[0].decision(toFull[0], 0)
	for i := 1; i < len(all); i++ {
		d := all[i].decision(toFull[i], 0)
		if d.Remaining < tightest.Remaining || d.Remaining == tightest.Remaining && d.ResetAfter > tightest.ResetAfter {
			tightest = d
		}
	}
	return tightest
}

// longestWait returns the index of the limit that must wait the longest to pay cost, and that wait.
func (all shapes) longestWait(toFull []int64, cost int) (limit int, wait int64) {
	wait = math.MinInt64
	for i := range all {
		if w := all[i].wait(toFull[i], cost); w > wait {
			limit, wait = i, w
		}
	}
	return limit, wait
}

// refusal returns the Decision for a refused request. It describes the limit with the longest wait.
func (all shapes) refusal(toFull []int64, cost int) Decision {
	i, wait := all.longestWait(toFull, cost)
	return all[i].decision(toFull[i], max(wait, 1))
}

// without appends to buffer what each time to full would be if the given number of tokens had not been taken.
func (all shapes) without(tokens int, toFull, buffer []int64) []int64 {
	for i := range all {
		buffer = append(buffer, max(toFull[i]-int64(tokens)*all[i].interval, 0))
	}
	return buffer
}

// describe returns a Decision for each limit, as for a request of one token that is not charged.
func (all shapes) describe(toFull []int64) []Decision {
	decisions := make([]Decision, len(all))
	for i := range all {
		decisions[i] = all[i].decision(toFull[i], all[i].wait(toFull[i], 1))
	}
	return decisions
}

// verb is the kind of an action. spend.lua uses the same values.
type verb int

const (
	take  verb = iota // spend the tokens, if every bucket holds them
	add               // add the tokens to the spent tokens, which never fall below 0
	raise             // raise the spent tokens to at least the given number
)

// action is what a call does to a bucket.
type action struct {
	verb   verb
	tokens float64
}

func (a action) isPeek() bool { return a.verb != take && a.tokens == 0 }

// fits reports whether a bucket allows the action.
func (a action) fits(s *shape, toFull int64) bool {
	return a.verb != take || s.wait(toFull, int(a.tokens)) <= 0
}

// after returns the time to full once the action is done.
func (a action) after(s *shape, toFull int64) int64 {
	if a.verb == take {
		return toFull + int64(a.tokens)*s.interval
	}
	longest := float64(MaxRefill) / s.tick
	ticks := int64(max(-longest, min(a.tokens*float64(s.interval), longest)))
	if a.verb == raise {
		return max(toFull, ticks)
	}
	return max(0, min(toFull+ticks, int64(longest)))
}
