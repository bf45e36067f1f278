package shed

import (
	"math"
	"time"
)

const (
	enoughSamples = 30
	shortestRound = 50 * time.Millisecond
)

// round sums up the requests that have ended since the limit was last judged.
type round struct {
	began, ended      instant
	waiting           int // the longest queue
	samples, timeouts int
	// These are sums over the samples' latencies and baselines, in seconds.
	latency, baseline, latencySquare, baselineSquare, product float64
	weightedUsual, weightedSlow                               float64 // each sample weighs as much as its baseline
}

func (rd *round) add(took time.Duration, b *baseline, timedOut bool, now instant) {
	latency, baseline := took.Seconds(), b.mean
	if timedOut {
		rd.timeouts++
		baseline /= 2 // the request may have had anything from none to all of its work done
	}
	rd.ended = now
	rd.samples++
	rd.latency += latency
	rd.baseline += baseline
	rd.latencySquare += latency * latency
	rd.baselineSquare += baseline * baseline
	rd.product += latency * baseline
	rd.weightedUsual += baseline * float64(b.usual())
	if latency > 1.25*baseline {
		rd.weightedSlow += baseline
	}
}

// wasFull reports whether the limit was reached, so that a request had to wait.
func (rd *round) wasFull() bool { return rd.waiting > 0 }

func (rd *round) length() time.Duration { return max(rd.ended-rd.began, 1) }

func (rd *round) usual() time.Duration {
	return time.Duration(rd.weightedUsual / max(rd.baseline, 1e-9))
}

// isLongEnough reports whether slow requests have had the time to be among the samples.
func (rd *round) isLongEnough() bool { return rd.length() >= max(shortestRound, 2*rd.usual()) }

func (rd *round) throughput() float64 { return float64(rd.samples) / rd.length().Seconds() }

// capacity is the number of requests that were being served at once, by Little's law. Unlike the slowdown, it does
// not depend on which requests were lucky in a pool's queue.
func (rd *round) capacity() float64 { return rd.baseline / rd.length().Seconds() }

// slowdown is the time that the requests took, over the time that they take with nothing to wait for.
func (rd *round) slowdown() float64 { return rd.latency / max(rd.baseline, 1e-9) }

// noise is the standard error of the slowdown, as a share of it.
func (rd *round) noise() float64 {
	s := rd.slowdown()
	return math.Sqrt(max(rd.latencySquare-2*s*rd.product+s*s*rd.baselineSquare, 0)) / rd.latency
}

// leastSlowdown is the slowdown less three standard errors. It errs low, because refusing requests for mere noise
// is worse than noticing an overload late.
func (rd *round) leastSlowdown() float64 { return rd.slowdown() / (1 + 3*rd.noise()) }

func (rd *round) isCongested() bool { return rd.samples >= 2 && rd.leastSlowdown() > congested }

// mostAreSlow reports whether at least half of the round's work was slower than its baseline. That tells a queue,
// which delays all requests, from a few requests that are slow by nature.
func (rd *round) mostAreSlow() bool { return rd.weightedSlow >= rd.baseline/2 }

func (rd *round) isTimingOut() bool {
	return rd.timeouts > max(rd.samples/2, 3) && rd.slowdown() > congested
}
