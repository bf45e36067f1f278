package feed

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// Lease is how long one check of the feed lets an instance serve without asking again.
//
// Events arrive a moment after they are published, so the log alone could serve an old row:
//
//  1. Instance A begins an intent, commits, and returns.
//  2. A reader on B judges its entry before the intent has reached B.
//
// Asking for the feed's head at each read would prevent that, at a round trip for each hit. Instead:
//
//  1. A reader notes the time, asks for the head, and waits for the log to reach it. That is a check.
//  2. Until that time plus Lease, its instance serves by its log.
//  3. A writer does not return until Lease after Redis has confirmed its intent.
//  4. So a read that starts after that return relies on a check that was sent after the intent.
//
// Each side measures on its own monotonic clock, and nobody waits for an acknowledgement. Each check leaves its
// name in Redis, so a writer waits only if another instance has made a check lately.
const Lease = 2 * time.Millisecond

const (
	// followerTrips is the most round trips that a healthy follower is behind the head.
	followerTrips = 3
	// hopelessLag is how far the follower may be behind before reads stop waiting for it.
	hopelessLag = 2 * NearLag
)

// checkScript records a check's name in the state. It returns the feed's head, and the name of the latest check by
// any other member.
var checkScript = redisconn.NewScript(`
local head, state, member, check = KEYS[2], KEYS[3], ARGV[1], ARGV[2]
redis.call('HDEL', state, '') -- a write comes first, so that the script may go on when memory is full
local lease, otherLease = unpack(redis.call('HMGET', state, 'lease', 'lease:other'))
if not lease or string.sub(lease, 1, #member) ~= member then otherLease = lease or check end
redis.call('HSET', state, 'lease', check, 'lease:other', otherLease)
local id = redis.pcall('GET', head)
return {type(id) == 'string' and id or '', otherLease}
`)

// view is a log, and the lease on it. It implements depend.View.
type view struct {
	*depend.Log
	feed *Feed

	born     time.Time
	until    atomic.Int64 // the end of the lease, as a Duration from born
	checking atomic.Pointer[check]
}

// check is one request for the feed's head, which concurrent readers share. Its ok is set before done is closed.
type check struct {
	done chan struct{}
	ok   bool
}

// setLog replaces the log. The new log has no lease until it has been checked.
func (f *Feed) setLog(log *depend.Log) {
	v := &view{Log: log, feed: f, born: time.Now()}
	v.until.Store(math.MinInt64 / 2)
	f.view.Store(v)
}

// Require implements depend.Tracker.
func (f *Feed) Require(needs []depend.Need) []depend.Stamp { return f.cfg.Needs.Require(needs) }

// Sync implements depend.Tracker. It checks the feed if the lease has run out. In the second half of a lease it
// starts the next check in the background, so that a busy instance seldom waits for one.
func (f *Feed) Sync(now time.Time) depend.View {
	v := f.view.Load()
	if f.conn == nil {
		return v
	}
	left := v.leftAt(now)
	if 0 < left && left <= Lease/2 {
		if c, isNew := v.joinCheck(); isNew {
			f.cfg.Tasks.Go(func() { v.runCheck(c) })
		}
	}
	for ; left <= 0; left = v.leftAt(now) { // a check that was in progress may have been sent too early
		c, isNew := v.joinCheck()
		if isNew {
			v.runCheck(c)
		}
		<-c.done
		if !c.ok {
			return nil
		}
	}
	return v
}

// leftAt returns how much of the lease is left at a time. The result is 0 or less if the lease has run out.
func (v *view) leftAt(now time.Time) time.Duration {
	return time.Duration(v.until.Load()) - now.Sub(v.born)
}

// Lagging returns a View that may lack other instances' writes of the last NearLag, or nil if the log is further
// behind.
func (f *Feed) Lagging(now time.Time) depend.View {
	if f.conn != nil && now.Sub(f.follower.AsOf()) >= NearLag {
		return nil
	}
	return f.view.Load()
}

// joinCheck returns the check in progress, or a new check that the caller must pass to runCheck.
func (v *view) joinCheck() (c *check, isNew bool) {
	for {
		c = v.checking.Load()
		if c != nil {
			return c, false
		}
		c = &check{done: make(chan struct{})}
		if v.checking.CompareAndSwap(nil, c) {
			return c, true
		}
	}
}

// runCheck carries out a check, extends the lease if it succeeds, and wakes the readers that wait for it.
func (v *view) runCheck(c *check) {
	sent := time.Now()
	if sent.Sub(v.feed.follower.AsOf()) < hopelessLag {
		c.ok = v.feed.check(sent)
	}
	c.ok = c.ok && v.feed.view.Load() == v
	if c.ok {
		v.until.Store(int64(sent.Sub(v.born) + Lease))
	}
	v.checking.Store(nil)
	close(c.done)
}

// check asks Redis for the feed's head, waits for the log to reach it, and reports whether the log has.
func (f *Feed) check(sent time.Time) bool {
	member := f.cfg.Heartbeat.Member
	before := f.follower.Position()
	cmd := checkScript.Cmd(f.stream.Keys(member.StateKey()), member.ID, f.NewName())
	if err := f.conn.Run(checkScript, cmd); err != nil {
		f.noteFailure(sent)
		return false
	}
	reply, _ := cmd.StringSlice()
	head := stream.ID(reply[0])
	f.leases.observe(reply[1], time.Now())
	if head == "" || head.Ordinal() < before.Ordinal() { // Redis has lost data, or has gone back in time
		f.cfg.Heartbeat.Wake()
		return false
	}
	return f.follower.Await(head, max(f.conn.Budget, followerTrips*time.Since(sent)))
}

// leases is what a writer knows of the other instances' read leases.
type leases struct {
	mu     sync.Mutex // guards the fields below
	check  string     // the latest check by another instance that Redis has named
	outage uint64     // one more than the outage count at the last failure that has extended end
	end    time.Time  // when the last of the known leases runs out
}

// observe notes the name of another instance's latest check, as Redis has given it by now, and returns when all
// known leases run out. A check was sent before its name was first seen here, so its lease ends within Lease of
// that moment.
func (l *leases) observe(check string, now time.Time) time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	if check != l.check {
		l.check = check
		l.extend(now)
	}
	return l.end
}

// extend allows for a lease that was granted no later than grantedBy. The caller holds mu.
func (l *leases) extend(grantedBy time.Time) {
	if end := grantedBy.Add(Lease); end.After(l.end) {
		l.end = end
	}
}

// noteFailure is called when a call to Redis has failed. It returns when the leases run out that Redis may have
// granted just before the failure. A Redis that has been silent for half the budget has granted none since, or
// else only this instance is cut off from it. In that case no wait would help, and G4 yields to G8.
func (f *Feed) noteFailure(sent time.Time) time.Time {
	l := &f.leases
	outage := f.conn.Outages() + 1
	l.mu.Lock()
	defer l.mu.Unlock()
	isSlow := f.conn.Reachable() && !f.conn.Up() // Redis is only too slow for requests, and has not failed
	if outage != l.outage && !isSlow {
		l.outage = outage
		l.extend(sent.Add(min(time.Since(sent), f.conn.Budget/2)))
	}
	return l.end
}

// Batch implements depend.View. A log judges without round trips, so there is nothing to fetch.
func (v *view) Batch([]*depend.Set) depend.View { return v }
