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
	// maxQueued bounds what a flood from many subjects costs Redis at each
	// send. The others keep adding up locally, and go when they earn a ban.
	maxQueued = 250
)

// Strike counts one offence against s, such as a refused request or a failed
// login. Strikes are summed over all instances, and enough of them earn a ban
// with this reason. It does nothing if Options.AutoBan is off, or if s is
// already banned or touches the allowlist.
func (b *Blacklist) Strike(s Subject, reason string) {
	if b.strikes == nil || s == (Subject{}) || b.allowedUsers[s] || b.allowedNets.OverlapsPrefix(s.network) {
		return
	}
	if _, banned := b.mirror.check(s); !banned {
		b.counts.strikes.Add(1)
		b.strikes.add(s, reason)
	}
}

// tally is one subject's strikes as this instance knows them. Times are Unix milliseconds.
type tally struct {
	count     int // in the window, on all instances as far as known
	unsent    int
	windowEnd int64
	level     int // bans so far
	forgetAt  int64
	queued    bool
}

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

// report is a subject's strikes on their way to Redis.
type report struct {
	subject Subject
	reason  string
	strikes int
	earned  bool // this instance alone has seen enough for a ban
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
	queued []report
}

func newStrikes(owner *Blacklist, policy AutoBan) *strikes {
	return &strikes{owner: owner, policy: policy, seed: maphash.MakeSeed(), tallies: boundedmap.New[Subject, tally](maxTallies)}
}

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

func (st *strikes) add(s Subject, reason string) {
	if len(reason) > maxReason {
		reason = strings.ToValidUTF8(reason[:maxReason], "")
	}
	r := report{subject: s, reason: reason}
	st.change(s, func(t *tally, now int64) {
		if now >= t.windowEnd {
			t.count, t.unsent, t.windowEnd = 0, 0, now+st.policy.Window.Milliseconds()
		}
		if now >= t.forgetAt {
			t.level = 0
		}
		t.count, t.unsent = t.count+1, t.unsent+1
		t.forgetAt = max(t.forgetAt, now+st.policy.ForgetAfter.Milliseconds())
		if t.count >= st.policy.Strikes {
			r.strikes, r.earned = t.unsent, true
			t.count, t.unsent = 0, 0
		} else if !t.queued && st.owner.syncer != nil {
			t.queued = st.enqueue(r)
		}
	})
	if r.earned && (st.owner.syncer == nil || !st.send(st.owner.syncer.requests, []report{r})) {
		st.banLocally(r)
	}
}

func (st *strikes) enqueue(r report) bool {
	st.mu.Lock()
	defer st.mu.Unlock()
	if len(st.queued) == maxQueued {
		return false
	}
	st.queued = append(st.queued, r)
	return true
}

func (st *strikes) sendQueued() {
	st.mu.Lock()
	queued := st.queued
	st.queued = nil
	st.mu.Unlock()
	var reports []report
	for _, r := range queued {
		st.change(r.subject, func(t *tally, _ int64) { r.strikes, t.unsent, t.queued = t.unsent, 0, false })
		if r.strikes > 0 {
			reports = append(reports, r)
		}
	}
	st.send(st.owner.syncer.conn, reports) // without Redis they still count on this instance
}

// send has Redis add up the strikes and decide on bans. It reports whether Redis answered.
func (st *strikes) send(conn *redisconn.Conn, reports []report) bool {
	syncer, p := st.owner.syncer, st.policy
	cmds := make([]*redis.Cmd, len(reports))
	for i, r := range reports {
		field := r.subject.field()
		cmds[i] = strikeScript.Cmd(syncer.keys(field), field, r.reason, r.strikes, st.owner.mirror.record(r.subject).version,
			p.Strikes, p.Window.Milliseconds(), p.Duration.Milliseconds(), p.MaxDuration.Milliseconds(), p.ForgetAfter.Milliseconds(), p.MaxBans)
	}
	if conn.Run(strikeScript, cmds...) != nil {
		return false
	}
	for i, r := range reports {
		reply, _ := cmds[i].Slice()
		count, _ := reply[0].(int64)
		level, _ := reply[1].(int64)
		made, _ := reply[2].(string)
		st.change(r.subject, func(t *tally, _ int64) { t.count, t.level = int(count)+t.unsent, int(level) })
		if rec, ok := parseRecord(made); ok {
			st.owner.mirror.merge(r.subject, rec)
			st.restart(r.subject, rec)
			st.owner.announce(rec.ban(r.subject))
		} else if made != "" {
			st.full()
		}
	}
	return true
}

func (st *strikes) banLocally(r report) {
	duration := st.policy.Duration
	st.change(r.subject, func(t *tally, _ int64) {
		for range min(t.level, 62) {
			duration += min(duration, st.policy.MaxDuration-duration)
		}
	})
	m, full := st.owner.mirror, false
	rec, made := m.update(r.subject, func(old record) (record, bool) {
		full = old.kind != automatic && m.counts[automatic] >= st.policy.MaxBans
		rec := record{version: old.version + 1, kind: automatic, until: time.Now().Add(duration).UnixMilli(), text: r.reason}
		return rec, !old.bans() && !full
	})
	if full {
		st.full()
	}
	if !made {
		return
	}
	st.change(r.subject, func(t *tally, _ int64) {
		*t = tally{level: t.level + 1, forgetAt: rec.until + st.policy.ForgetAfter.Milliseconds()}
	})
	if st.owner.syncer != nil {
		st.owner.syncer.behind.Store(true)
	}
	st.owner.announce(rec.ban(r.subject))
}

func (st *strikes) full() {
	if st.owner.counts.capped.Add(1) == 1 {
		st.owner.log.Warn("ginshield: automatic bans are at their cap, making no more until some end", "cap", st.policy.MaxBans)
	}
}

// restart drops the strikes that came before a subject's new record.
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
