package shed

import "time"

// In an overload every request waits for something, so no baseline can be learnt. And latency alone does not tell a
// longer queue from a database that has become slower. A probe tells them apart. For one round it sets the limit
// below the capacity, so that nothing waits, and then it scales the baselines to the latencies that it finds. That
// round serves fewer requests, which costs a few percent of the throughput in all.

const (
	// headroom is the limit as a multiple of the capacity. Some requests must wait to keep the bottleneck busy, but
	// database/sql serves them in random order, so the unlucky ones wait several times the mean.
	headroom = 1.3
	// gentleFall is the share of the limit that one round keeps at least.
	gentleFall = 0.75
	// A probe's limit is a share of the capacity. The first probe of an overload goes further down, since an
	// instance that has started under heavy load has baselines that are too high.
	probeShare, firstProbeShare = 0.6, 0.5
	// These are the rounds between probes. probeSoon applies after a probe that has changed the baselines much.
	probeEvery, probeSoon = 60, 8
)

// hold is what the last probe found, and what has happened since.
type hold struct {
	capacity   float64
	margin     float64 // the factor by which the baselines may be wrong
	untilProbe int
	isOnTrial  bool // the limit has just risen
}

// holdIsDue reports whether a round of probing or holding has enough samples to be judged. It settles for few
// samples if they come slowly and the limit may be far off.
func (c *control) holdIsDue() bool {
	rd := &c.round
	if rd.samples < 3 || !rd.isLongEnough() {
		return false
	}
	isSlow := rd.length() >= time.Second
	if c.phase == probing { // the longer a probe takes, the less precise it has to be
		isPrecise := rd.noise() < 0.05+0.05*rd.length().Seconds()
		return isPrecise && (rd.samples >= 8 || isSlow) || rd.samples >= memory
	}
	isUrgent := c.hold.isOnTrial || rd.slowdown() > 2*c.hold.margin
	return rd.samples >= enoughSamples || isSlow && (isUrgent || rd.length() > 20*rd.usual())
}

// followCapacity judges a round of holding. It raises the limit if requests are hardly slowed, begins a probe if
// one is due or the baselines seem wrong, and otherwise keeps the limit a little above the capacity.
func (c *control) followCapacity(rd *round, now instant) {
	if !rd.wasFull() && !rd.isTimingOut() {
		return
	}
	h := &c.hold
	limit := float64(c.limit)
	c.capacity = (c.capacity + rd.capacity()) / 2
	h.untilProbe--
	h.isOnTrial = rd.slowdown() < idle*h.margin
	switch {
	case rd.slowdown()*h.margin < 1/congested: // the baselines are too high
		c.beginProbe(probeShare, now)
	case h.isOnTrial && (rd.capacity() > headroom*h.margin*h.capacity || rd.capacity() < limit/3):
		c.set(2*limit, now) // the bottleneck has gone, or long polls have most of the places
	case h.isOnTrial:
		c.set(max(limit+1, headroom*limit), now)
	case h.untilProbe <= 0 || c.capacity*h.margin < h.capacity/2:
		c.beginProbe(probeShare, now)
	default:
		c.set(max(headroom*h.margin*rd.capacity(), gentleFall*limit), now)
	}
}

func (c *control) beginProbe(share float64, now instant) {
	c.phase = probing
	c.cutAt = now
	c.set(share*min(c.capacity, float64(c.limit)), now)
}

// endProbe scales the baselines to the probe's latencies, and starts to hold the limit. If the probe's requests
// still timed out, or had no baseline, it probes again with a lower limit.
func (c *control) endProbe(rd *round, now instant) {
	if rd.isTimingOut() && c.limit > 1 || rd.baseline == 0 {
		c.beginProbe(probeShare, now)
		return
	}
	slowdown := rd.slowdown()
	for _, r := range c.routes {
		r.scale(slowdown)
	}
	c.phase = holding
	c.capacity = max(c.capacity*slowdown, float64(c.limit))
	c.hold = hold{capacity: c.capacity, margin: 1 + 2*rd.noise(), untilProbe: probeEvery, isOnTrial: true}
	if max(slowdown, 1/slowdown) > congested {
		c.hold.untilProbe = probeSoon
	}
	c.set(headroom*c.hold.margin*c.capacity, now)
}
