// Package hotkeys finds the most requested keys in fixed memory.
//
// A count-min sketch estimates every key's count, and the keys with the highest
// estimates are kept by name. All counts halve at intervals, so a key that has
// cooled drops out. Start at Tracker.Record.
package hotkeys

import (
	"cmp"
	"hash/maphash"
	"maps"
	"math/bits"
	"slices"
	"sync"
	"time"
)

const (
	rows     = 4 // of the sketch
	halfLife = 10 * time.Second
	// minCount keeps a quiet lookup from calling its few keys hot.
	minCount = 16
)

// Key is a hot key and its decayed count.
type Key[K comparable] struct {
	Key   K
	Count uint32
}

// Tracker keeps the hottest keys of one lookup. It is safe for concurrent use.
type Tracker[K comparable] struct {
	seed maphash.Seed
	size int

	mu       sync.Mutex // guards the fields below
	counters [rows][]uint32
	top      map[K]uint32 // the hot keys and their counts
	floor    uint32       // a lower bound on the counts in a full top, which spares most keys a search of it
	decayed  time.Time    // when the counts were last halved
}

// New returns a tracker that keeps up to size hot keys. Its sketch takes 4 KiB for each, rounded up to a power of
// two, and 256 KiB at least.
func New[K comparable](size int) *Tracker[K] {
	t := &Tracker[K]{seed: maphash.MakeSeed(), size: size, top: map[K]uint32{}, decayed: time.Now()}
	for i := range t.counters {
		t.counters[i] = make([]uint32, 1<<bits.Len(uint(max(size, 64)*256-1)))
	}
	return t
}

// Record counts a request, and reports whether its key is hot.
func (t *Tracker[K]) Record(key K, now time.Time) bool {
	hash := maphash.Comparable(t.seed, key)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.decay(now)
	var cells [rows]*uint32
	count := ^uint32(0)
	for i, row := range t.counters {
		cells[i] = &row[(uint32(hash)+uint32(i)*uint32(hash>>32|1))&uint32(len(row)-1)]
		count = min(count, *cells[i])
	}
	count++
	for _, c := range cells {
		*c = max(*c, count) // raising only the lowest keeps collisions from adding up
	}
	if count < minCount || count < t.floor {
		return false
	}
	if _, isHot := t.top[key]; !isHot && len(t.top) == t.size {
		if !t.evictBelow(count) {
			return false
		}
	}
	t.top[key] = count
	return true
}

// evictBelow removes the coldest key from top if its count is below count, and reports whether it has. It also
// brings floor up to date.
func (t *Tracker[K]) evictBelow(count uint32) bool {
	var coldest K
	t.floor = ^uint32(0)
	for key, c := range t.top {
		if c <= t.floor {
			coldest, t.floor = key, c
		}
	}
	if t.floor >= count {
		return false
	}
	delete(t.top, coldest)
	return true
}

// decay halves all counts once for each halfLife that has passed, and drops the keys that are no longer hot.
func (t *Tracker[K]) decay(now time.Time) {
	halvings := now.Sub(t.decayed) / halfLife
	if halvings <= 0 {
		return
	}
	t.decayed = now
	for _, row := range t.counters {
		for i := range row {
			row[i] >>= halvings
		}
	}
	t.floor = 0
	for key, count := range t.top {
		t.top[key] = count >> halvings
		if t.top[key] < minCount {
			delete(t.top, key)
		}
	}
}

// Top returns the hot keys, hottest first.
func (t *Tracker[K]) Top(now time.Time) []Key[K] {
	t.mu.Lock()
	t.decay(now)
	top := maps.Clone(t.top)
	t.mu.Unlock()
	keys := make([]Key[K], 0, len(top))
	for key, count := range top {
		keys = append(keys, Key[K]{key, count})
	}
	slices.SortFunc(keys, func(a, b Key[K]) int { return cmp.Compare(b.Count, a.Count) })
	return keys
}
