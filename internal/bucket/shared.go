package bucket

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/go-redis/redis_rate/v10"

	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// sharedBuckets keeps buckets and records in Redis, and asks it as seldom as it can. A refusal
// is cached in process, so a client that floods costs Redis about one call a second. Callers
// that come together form a batch, which one script decides.
//
// Neither shortcut admits a request that Redis would refuse. What they give up
// is that a reset or a refund on another instance can go unnoticed for refusalTTL.
type sharedBuckets struct {
	conn    *redisconn.Shards
	keys    keyspace
	rate    *redis_rate.Limiter
	batcher batcher
	cached  *cachedStates
	calls   atomic.Int64
}

func newSharedBuckets(conn *redisconn.Shards, prefix string, maxKeys int, lease time.Duration) *sharedBuckets {
	sb := &sharedBuckets{
		conn:   conn,
		keys:   keyspace(prefix),
		rate:   redis_rate.NewLimiter(scripter{conn: conn}),
		cached: newCachedStates(maxKeys, lease),
	}
	sb.batcher = batcher{send: sb.send, lanes: map[uint64]*lane{}}
	return sb
}

func (sb *sharedBuckets) take(q *Quota, key Key, cost int) (Decision, error) {
	d, ahead, answered := sb.cached.answer(q, key, cost)
	if answered {
		return d, nil
	}
	c, place, err := sb.ask(request{quota: q, key: key, action: action{verb: take, tokens: float64(cost)}}, ahead)
	if err != nil {
		return Decision{}, err
	}
	if place >= c.allowed {
		return q.shared.refusal(c.toFull, cost), nil
	}
	// The call's result includes the tokens of later callers and of a lease. Each caller is told what it left
	// itself.
	paidByLater := (c.allowed - 1 - place) * cost
	return q.shared.admission(q.shared.without(paidByLater, c.toFull, make([]int64, 0, usualLimits))), nil
}

func (sb *sharedBuckets) adjust(q *Quota, key Key, a action) (toFull []int64, err error) {
	c, _, err := sb.ask(request{quota: q, key: key, action: a}, 0)
	if err != nil {
		return nil, err
	}
	return c.toFull, nil
}

// ask sends a request to Redis in a batch, with any usage that its record must inherit. It returns the call that
// holds the result, and the caller's place among that call's callers.
func (sb *sharedBuckets) ask(r request, ahead int) (c *call, place int, err error) {
	if sb.conn.AllDown() {
		return nil, 0, breaker.ErrDown
	}
	if len(r.quota.spec.Inherited) == 0 {
		c, place, err = sb.batcher.do(sb.laneOf(r), r, ahead)
		if err != nil || c.allowed != needsInherited {
			return c, place, err
		}
	}
	r.quota, err = sb.withInherited(r.quota, r.key)
	if err != nil {
		return nil, 0, err
	}
	return sb.batcher.do(sb.laneOf(r), r, ahead)
}

// commonLane is the lane that all requests share on a single Redis server.
const commonLane = 0

// laneOf puts all requests in one lane if a script can reach any key. Otherwise, as on a
// Cluster, a lane is for one key's quota, and the lanes share only pipelines.
func (sb *sharedBuckets) laneOf(r request) uint64 {
	if sb.conn.IsOneServer() {
		return commonLane
	}
	return r.key.Hash ^ r.quota.specHash
}

// send runs a batch's calls in Redis, leaves the results in the calls, and caches any refusals and leases.
func (sb *sharedBuckets) send(b *batch) error {
	if len(b.calls) > 1 || b.calls[0].callers > 1 {
		sb.conn.NoteSharedCall()
	}
	for i := range b.calls {
		c := &b.calls[i]
		c.digest = keytext.Digest(c.key.Text)
		c.allowed = c.callers + c.ahead
		c.toFull = make([]int64, len(c.quota.shared))
	}
	sent := monotonic()
	run := sb.run
	if b.lane != commonLane {
		run = sb.runEachPart
	}
	if err := run(b.groups()); err != nil {
		return err
	}
	sb.cached.remember(b.calls, sent)
	return nil
}

// runEachPart runs groups with one call to Redis for each part. It serves the lane of one key's quota, whose parts
// may be in different slots of a Cluster.
func (sb *sharedBuckets) runEachPart(groups []group) error {
	onePart := slices.Clone(groups)
	for i := range groups[0].parts {
		for j, g := range groups {
			onePart[j].parts = g.parts[i : i+1]
		}
		if err := sb.run(onePart); err != nil {
			return err
		}
	}
	return nil
}

func (sb *sharedBuckets) run(groups []group) error {
	sb.calls.Add(1)
	if len(groups) == 1 && groups[0].isForRedisRate() {
		return sb.askRedisRate(groups[0])
	}
	return sb.runScript(groups)
}

func (sb *sharedBuckets) reset(key Key, limits []*fixedLimit) (err error) {
	digest := keytext.Digest(key.Text)
	for _, limit := range limits {
		anchor := sb.keys.anchor(limit, digest)
		deleteErr := sb.conn.Run(nil, anchor, redisconn.Cmd(1, "del", anchor, sb.keys.record(anchor)))
		err = cmp.Or(err, deleteErr)
	}
	sb.cached.forget(key)
	return err
}

func (sb *sharedBuckets) lastLimits(key Key) ([]Limit, error) {
	name := sb.keys.anchor(nil, keytext.Digest(key.Text))
	record, err := sb.get(name, sb.keys.record(name))
	if record == "" && err == nil {
		return sb.storedPlan(key)
	}
	return currentLimits(record), err
}

// get reads the Redis key name, which is in the slot of anchor. A missing key reads as "".
func (sb *sharedBuckets) get(anchor, name string) (string, error) {
	cmd := redisconn.Cmd(1, "get", name)
	if err := sb.conn.Run(nil, anchor, cmd); err != nil {
		return "", err
	}
	text, _ := cmd.Val().(string)
	return text, nil
}
