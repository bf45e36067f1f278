package bucket

import (
	"cmp"
	"math"
	"time"
)

// MaxRefill bounds a bucket's time to full, and so keeps its arithmetic inside an int64.
const MaxRefill = 10 * 365 * 24 * time.Hour

// Limit has the fields of ratelimit.Limit, and must be valid.
type Limit struct {
	Rate   int
	Period time.Duration
	Burst  int
}

// WithBurst fills in the default burst.
func (l Limit) WithBurst() Limit {
	l.Burst = cmp.Or(l.Burst, l.Rate)
	return l
}

// Compare puts the shortest period first.
func (l Limit) Compare(other Limit) int {
	return cmp.Or(cmp.Compare(l.Period, other.Period), cmp.Compare(l.Rate, other.Rate), cmp.Compare(l.Burst, other.Burst))
}

// Decision has the fields of ratelimit.Decision.
type Decision struct {
	Allowed    bool
	Degraded   bool
	Limit      Limit
	Remaining  int
	RetryAfter time.Duration
	ResetAfter time.Duration
}

// shape is a limit as the cell rate algorithm sees it. Its times are whole ticks of a clock.
type shape struct {
	Limit
	tick     float64 // in nanoseconds
	interval int64   // to regain one token; rounded up, so that rounding never admits more than the rate
	window   int64   // to regain all of them
}

func newShape(limit Limit, tick float64, interval int64) shape {
	return shape{Limit: limit, tick: tick, interval: interval, window: interval * int64(limit.Burst)}
}

// localShape counts in nanoseconds.
func localShape(limit Limit) shape {
	return newShape(limit, 1, (int64(limit.Period)-1)/int64(limit.Rate)+1)
}

// left is the number of whole tokens in a bucket with the given time to full.
func (s *shape) left(toFull int64) int { return int(max(s.window-toFull, 0) / s.interval) }

// wait is the time until a bucket can pay cost. It is not positive if it can now.
func (s *shape) wait(toFull int64, cost int) int64 { return toFull + s.interval*int64(cost) - s.window }

// decision describes a bucket for a request that must wait so long.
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

// longestWait returns the limit that is the last to be able to pay cost, and the wait for that.
func (all shapes) longestWait(toFull []int64, cost int) (limit int, wait int64) {
	wait = math.MinInt64
	for i := range all {
		if w := all[i].wait(toFull[i], cost); w > wait {
			limit, wait = i, w
		}
	}
	return limit, wait
}

func (all shapes) refusal(toFull []int64, cost int) Decision {
	i, wait := all.longestWait(toFull, cost)
	return all[i].decision(toFull[i], max(wait, 1))
}

// without appends to buffer the times to full if so many tokens had not been taken.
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

// verb has the same values in spend.lua.
type verb int

const (
	take  verb = iota // the tokens, if every bucket holds them
	add               // them to those spent, which never fall below 0
	raise             // those spent to at least so many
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
