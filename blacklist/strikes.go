package blacklist

import (
	"hash/maphash"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/internal/redisconn"
)

const (
	maxTallies       = 200_000
	sendStrikesEvery = 100 * time.Millisecond
	// maxQueued is the most subjects whose strikes go to Redis in one send, which bounds what a
	// flood from many subjects costs Redis. The strikes of further subjects keep adding up in
	// process, and are sent at the latest when they earn a ban.
	maxQueued = 250
)

// Strike counts one offence against s, such as a refused request or a failed
// login. Strikes are summed over all instances, and enough of them earn a ban
// with this reason. It does nothing if Options.AutoBan is off, or if s is
// already banned or overlaps the allowlist.
func (b *Blacklist) Strike(s Subject, reason string) {
	if b.strikes == nil || s == (Subject{}) {
		return
	}
	if b.allowedUsers[s] || b.allowedNets.OverlapsPrefix(s.network) {
		return
	}
	if _, banned := b.mirror.check(s); !banned {
		b.counts.strikes.Add(1)
		b.strikes.add(s, reason)
	}
}

// tally is one subject's strikes as this instance knows them. Times are Unix milliseconds.
type tally struct {
	count     int // strikes in the window, on all instances as far as known
	unsent    int // strikes on this instance that have not been sent to Redis
	windowEnd int64
	level     int   // automatic bans so far, each of which doubles the next one's length
	forgetAt  int64 // when level goes back to 0
	queued    bool  // the subject is in strikes.queued
}

// Worth implements boundedmap.Entry, so that a full map evicts the tallies of the mildest
// offenders. A past ban counts as ten strikes.
func (t tally) Worth(now int64) float64 {
	worth := 0
	if now < t.windowEnd {
		worth += t.count
	}
	if now < t.forgetAt {
		worth += 10 * t.level
	}
	return float64(worth)
}

// strikeReport is a subject's strikes on their way to Redis.
type strikeReport struct {
	subject Subject
	reason  string
	strikes int
}

// strikes turns offences into bans. Each instance counts a subject's strikes in
// process and sends them to Redis in batches, where strikeScript sums them over
// the fleet and makes the ban, so that two instances cannot both make it. While
// Redis is away, an instance bans by its own count.
type strikes struct {
	owner   *Blacklist
	policy  AutoBan
	seed    maphash.Seed
	tallies *boundedmap.Map[Subject, tally]

	mu     sync.Mutex // guards queued
	queued []strikeReport
}

func newStrikes(owner *Blacklist, policy AutoBan) *strikes {
	return &strikes{
		owner:   owner,
		policy:  policy,
		seed:    maphash.MakeSeed(),
		tallies: boundedmap.New[Subject, tally](maxTallies),
	}
}

// change calls a function on a subject's tally, under the lock of its shard. It then stores the
// tally, or deletes it if nothing in it counts any longer.
func (st *strikes) change(s Subject, change func(t *tally, now int64)) {
	now := time.Now().UnixMilli()
	shard := st.tallies.Lock(maphash.Comparable(st.seed, s))
	defer shard.Unlock()
	t, found := shard.Get(s)
	change(&t, now)
	if t.Worth(now) > 0 {
		shard.Put(s, t, found, now)
	} else {
		shard.Delete(s)
	}
}

// add counts one strike. If this instance's count earns a ban, add has Redis make the ban at once,
// or makes it locally if Redis does not answer. Otherwise it queues the subject for sendQueued.
func (st *strikes) add(s Subject, reason string) {
	if len(reason) > maxReason {
		reason = strings.ToValidUTF8(reason[:maxReason], "")
	}
	r := strikeReport{subject: s, reason: reason}
	earned := false
	st.change(s, func(t *tally, now int64) {
		if now >= t.windowEnd {
			t.count, t.unsent = 0, 0
			t.windowEnd = now + st.policy.Window.Milliseconds()
		}
		if now >= t.forgetAt {
			t.level = 0
		}
		t.count++
		t.unsent++
		t.forgetAt = max(t.forgetAt, now+st.policy.ForgetAfter.Milliseconds())
		if t.count >= st.policy.Strikes {
			earned = true
			r.strikes = t.unsent
			t.count, t.unsent = 0, 0
		} else if !t.queued && st.owner.syncer != nil {
			t.queued = st.enqueue(r)
		}
	})
	if !earned {
		return
	}
	redisDecided := false
	if st.owner.syncer != nil {
		redisDecided = st.send(st.owner.syncer.requests, []strikeReport{r})
	}
	if !redisDecided {
		st.banLocally(r)
	}
}

// enqueue adds a subject to the next send. It reports false if the queue is full.
func (st *strikes) enqueue(r strikeReport) bool {
	st.mu.Lock()
	defer st.mu.Unlock()
	if len(st.queued) == maxQueued {
		return false
	}
	st.queued = append(st.queued, r)
	return true
}

// sendQueued sends Redis the unsent strikes of every queued subject.
func (st *strikes) sendQueued() {
	st.mu.Lock()
	queued := st.queued
	st.queued = nil
	st.mu.Unlock()
	var reports []strikeReport
	for _, r := range queued {
		st.change(r.subject, func(t *tally, _ int64) {
			r.strikes = t.unsent
			t.unsent = 0
			t.queued = false
		})
		if r.strikes > 0 {
			reports = append(reports, r)
		}
	}
	st.send(st.owner.syncer.conn, reports) // if this fails, the strikes still count on this instance
}

// send has Redis add up the strikes and decide on bans. It reports whether Redis answered.
func (st *strikes) send(conn *redisconn.Conn, reports []strikeReport) bool {
	syncer, p := st.owner.syncer, st.policy
	cmds := make([]*redis.Cmd, len(reports))
	for i, r := range reports {
		field := r.subject.field()
		knownVersion := st.owner.mirror.record(r.subject).version
		cmds[i] = strikeScript.Cmd(syncer.keys(field),
			field, r.reason, r.strikes, knownVersion,
			p.Strikes, p.Window.Milliseconds(),
			p.Duration.Milliseconds(), p.MaxDuration.Milliseconds(),
			p.ForgetAfter.Milliseconds(), p.MaxBans)
	}
	if conn.Run(strikeScript, cmds...) != nil {
		return false
	}
	for i, r := range reports {
		reply, _ := cmds[i].Slice()
		count, _ := reply[0].(int64)
		level, _ := reply[1].(int64)
		made, _ := reply[2].(string)
		st.change(r.subject, func(t *tally, _ int64) {
			t.count = int(count) + t.unsent
			t.level = int(level)
		})
		if rec, ok := parseRecord(made); ok {
			st.owner.mirror.merge(r.subject, rec)
			st.restart(r.subject, rec)
			st.owner.announce(rec.ban(r.subject))
		} else if made != "" {
			st.noteCapped()
		}
	}
	return true
}

// banLocally makes an automatic ban in the mirror, as strikeScript would in Redis. If there is a
// Redis, a later reconcile stores the ban there.
func (st *strikes) banLocally(r strikeReport) {
	duration := st.policy.Duration
	st.change(r.subject, func(t *tally, _ int64) {
		for range min(t.level, 62) {
			duration += min(duration, st.policy.MaxDuration-duration)
		}
	})
	m := st.owner.mirror
	full := false
	rec, made := m.update(r.subject, func(old record) (record, bool) {
		full = old.kind != automatic && m.counts[automatic] >= st.policy.MaxBans
		until := time.Now().Add(duration).UnixMilli()
		rec := record{version: old.version + 1, kind: automatic, until: until, text: r.reason}
		return rec, !old.bans() && !full
	})
	if full {
		st.noteCapped()
	}
	if !made {
		return
	}
	st.change(r.subject, func(t *tally, _ int64) {
		*t = tally{level: t.level + 1, forgetAt: rec.until + st.policy.ForgetAfter.Milliseconds()}
	})
	if st.owner.syncer != nil {
		st.owner.syncer.reconcileDue.Store(true)
	}
	st.owner.announce(rec.ban(r.subject))
}

// noteCapped counts a ban that AutoBan.MaxBans has prevented, and logs the first such ban.
func (st *strikes) noteCapped() {
	capped := st.owner.counts.capped.Add(1)
	if capped == 1 {
		st.owner.log.Warn("ginshield: automatic bans are at their cap, making no more until some end",
			"cap", st.policy.MaxBans)
	}
}

// restart clears a subject's strikes, because the subject has a new record. An unban also clears
// its count of past bans. st is nil if automatic bans are off.
func (st *strikes) restart(s Subject, rec record) {
	if st == nil {
		return
	}
	st.change(s, func(t *tally, _ int64) {
		t.count, t.unsent, t.windowEnd = 0, 0, 0
		if rec.kind == tombstone {
			t.level = 0
		}
	})
}
