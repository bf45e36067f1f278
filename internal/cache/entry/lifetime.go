package entry

import (
	"math/rand/v2"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

// forever is the life of an Endless entry. It stays under 30 days, past which memcached reads an expiry as a date.
const forever = 29 * 24 * time.Hour

// Lifetime says how an entry ages. It is fresh until its TTL, then stale until
// its HardTTL, and then gone. Stale never means invalidated.
type Lifetime struct {
	TTL, HardTTL, NullTTL time.Duration
	// Jitter is the largest share by which the three TTLs are cut at random, so that entries filled together do
	// not expire together.
	Jitter float64
	// ServesStale lets a stale entry be served while it is reloaded.
	ServesStale bool
	// KeepsOnError keeps a stale entry when its reload fails.
	KeepsOnError bool
	// Endless entries have no HardTTL.
	Endless bool
	// MaxStale is the age up to which an entry stays valid, whatever has been written since its load.
	MaxStale time.Duration
}

// SetTimes sets a new entry's RefreshAt, ExpiresAt and Endless. Here and below, now is in Unix milliseconds.
func (l *Lifetime) SetTimes(e *Entry, now int64) {
	soft, hard := l.TTL, l.HardTTL
	if e.Null {
		soft, hard = l.NullTTL, l.NullTTL
	}
	if e.Timed {
		soft, hard = min(soft, l.MaxStale), min(hard, l.MaxStale)
	}
	share := 1 - l.Jitter*rand.Float64()
	after := func(d time.Duration) int64 { return now + max(int64(float64(d.Milliseconds())*share), 1) }
	e.RefreshAt, e.ExpiresAt = after(soft), after(hard)
	e.Endless = l.Endless && !e.Null && !e.Timed
	if e.Endless {
		e.ExpiresAt = now + max(forever, soft).Milliseconds()
	}
}

// Servable reports whether an entry is young enough to be given to a reader.
func (l *Lifetime) Servable(e *Entry, now int64) bool {
	return now < e.RefreshAt || l.ServesStale && now < e.ExpiresAt
}

// Due reports whether an entry should be reloaded. A hot key's entry is due a fifth of its TTL early. The entry of
// a key that has just been pinned is due at once, since it is not Endless yet. Null markers and Timed entries are
// never due early.
func (l *Lifetime) Due(e *Entry, hot bool, now int64) bool {
	switch {
	case e.Null, e.Timed:
	case l.Endless && !e.Endless:
		return true
	case hot:
		now += int64(float64(l.TTL.Milliseconds()) * (1 - l.Jitter) / 5)
	}
	return now >= e.RefreshAt
}

// Judge says whether an entry is still valid, allowing for MaxStale. The memo may be nil.
func (l *Lifetime) Judge(view depend.View, e *Entry, memo *depend.Memo, now int64) depend.Judgement {
	return view.Judge(&e.Set, memo, l.strictness(e, now))
}

// strictness says which changes invalidate an entry. Within MaxStale a write does not, with two exceptions. One is
// an entry from an instance whose clock is ahead. The other is a null marker, since a program that is told "no
// such row" may go on to insert the row again.
func (l *Lifetime) strictness(e *Entry, now int64) depend.Strictness {
	if l.MaxStale == 0 || e.Null {
		return depend.AnyChange
	}
	if age := now - e.Set.Time; age < 0 || age >= l.MaxStale.Milliseconds() {
		return depend.AnyChange
	}
	return depend.PurgesOnly
}
