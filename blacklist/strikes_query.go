package blacklist

import (
	"math"
	"strconv"
	"time"

	"github.com/ginshield/ginshield/internal/redisconn"
)

// Strikes is what counts towards a subject's next automatic ban.
type Strikes struct {
	// Count is the number of strikes in the present window, which ends at Until.
	Count int       `json:"count"`
	Until time.Time `json:"until,omitzero"`
	// PastBans counts the subject's automatic bans that are not yet forgotten; see
	// AutoBan.ForgetAfter. Each doubles the length of the next ban.
	PastBans int `json:"past_bans"`
}

// StrikesOf returns a subject's strikes, summed over all instances, which takes one call to Redis.
// While Redis is unavailable it returns what this instance knows. It returns the zero Strikes if
// automatic bans are off.
func (b *Blacklist) StrikesOf(s Subject) (told Strikes) {
	if b.strikes == nil {
		return told
	}
	var t tally
	b.strikes.change(s, func(own *tally, _ int64) { t = *own })
	if b.syncer != nil {
		t = b.syncer.withStored(s, t)
	}
	now := time.Now().UnixMilli()
	if now < t.windowEnd && t.count > 0 {
		told.Count, told.Until = t.count, time.UnixMilli(t.windowEnd)
	}
	if now < t.forgetAt {
		told.PastBans = t.level
	}
	return told
}

// withStored returns the subject's tally in Redis, plus the strikes in own that have not been sent
// yet. If Redis does not answer, it returns own.
func (sy *syncer) withStored(s Subject, own tally) tally {
	cmd := redisconn.Cmd(1, "hmget", sy.strikesKey(s.field()), "count", "ends", "level")
	if sy.requests.Do(cmd) != nil {
		return own
	}
	fields, _ := cmd.Slice()
	number := func(i int) int64 {
		text, _ := fields[i].(string)
		n, _ := strconv.ParseInt(text, 10, 64) // 0 if it is missing
		return n
	}
	t := tally{count: own.unsent, windowEnd: own.windowEnd, level: int(number(2)), forgetAt: math.MaxInt64}
	if ends := number(1); time.Now().UnixMilli() < ends {
		t.count += int(number(0))
		t.windowEnd = ends
	}
	return t
}
