// Package boundedmap is a sharded map of bounded size, for state that is keyed by
// clients' input.
//
// A general cache evicts what is oldest or least used, which a client can exploit:
//
//  1. It spends its tokens.
//  2. It sends requests under a million other keys.
//  3. Its own bucket has been evicted, and is full again.
//
// This map evicts by what an entry is still worth. It compares only a small sample
// of entries, so the choice is good rather than best.
//
// A caller hashes its key, locks that key's shard with Map.Lock, and then reads and
// writes the entry under the one lock.
package boundedmap

import (
	"maps"
	"math"
	"slices"
	"sync"
)

const (
	shards = 64
	// sample is how many entries a full shard compares to choose its victim.
	sample = 8
	// A shard gets a new Go map once it has had renewAfter times as many deletions as it has entries.
	renewAfter = 8
)

// Entry is a value that knows what would be lost with it.
type Entry interface {
	// Worth returns how much would be lost if the entry were evicted at the time now, in units of
	// the caller's choice. It is zero or less if having the entry is the same as having none.
	Worth(now int64) float64
}

// Map holds a bounded number of entries in shards, each with a lock of its own. It is safe for concurrent use.
type Map[K comparable, V Entry] struct {
	shards [shards]Shard[K, V]
}

// Shard is the part of a Map that holds some of its keys. Its methods may be called only between
// Map.Lock and Unlock.
type Shard[K comparable, V Entry] struct {
	mu        sync.Mutex // guards entries, deletions and latest
	entries   map[K]V
	deletions int
	latest    int64 // the latest time passed to Advance
	limit     int
	_         [24]byte // one shard to a cache line
}

// New returns a map of at most size entries, rounded up to a multiple of 64.
func New[K comparable, V Entry](size int) *Map[K, V] {
	m := &Map[K, V]{}
	for i := range m.shards {
		m.shards[i].entries = map[K]V{}
		m.shards[i].limit = (size + shards - 1) / shards
	}
	return m
}

// Lock locks and returns the shard for a key's hash. The caller must Unlock it.
func (m *Map[K, V]) Lock(hash uint64) *Shard[K, V] {
	s := &m.shards[hash%shards]
	s.mu.Lock()
	return s
}

// Len counts the entries.
func (m *Map[K, V]) Len() (n int) {
	for i := range uint64(shards) {
		s := m.Lock(i)
		n += len(s.entries)
		s.Unlock()
	}
	return n
}

// Values returns the entries, in no order.
func (m *Map[K, V]) Values() (all []V) {
	for i := range uint64(shards) {
		s := m.Lock(i)
		all = slices.AppendSeq(all, maps.Values(s.entries))
		s.Unlock()
	}
	return all
}

// Unlock releases the shard.
func (s *Shard[K, V]) Unlock() { s.mu.Unlock() }

// Advance returns now, or the latest time that an earlier holder of the lock passed, if that is later. A caller that
// read the clock before it got the lock may have been overtaken, and would otherwise see time run backwards.
func (s *Shard[K, V]) Advance(now int64) int64 {
	s.latest = max(s.latest, now)
	return s.latest
}

// Get returns the entry for key.
func (s *Shard[K, V]) Get(key K) (V, bool) {
	v, ok := s.entries[key]
	return v, ok
}

// Delete removes the entry for key.
func (s *Shard[K, V]) Delete(key K) {
	delete(s.entries, key)
	s.deletions++
}

// Put stores an entry, and may evict others to make room for a new key. found must be what Get
// reported for the key under the same lock, which saves a second lookup. now is passed to
// Entry.Worth.
func (s *Shard[K, V]) Put(key K, v V, found bool, now int64) {
	if !found && len(s.entries) >= min(s.limit, 1024) {
		s.makeRoom(now)
	}
	s.entries[key] = v
}

// makeRoom looks at two random entries and drops those that are worthless, which keeps the shard at
// about twice its live entries. If the shard is still full, it looks at up to sample entries, and
// if none of them is worthless, drops the one that is worth least.
func (s *Shard[K, V]) makeRoom(now int64) {
	var victim K
	least, seen := math.Inf(1), 0
	for key, v := range s.entries { // starts at a random entry
		if worth := v.Worth(now); worth <= 0 {
			s.Delete(key)
		} else if worth < least {
			victim, least = key, worth
		}
		seen++
		hasRoom := len(s.entries) < s.limit
		if seen == sample || seen >= 2 && hasRoom {
			break
		}
	}
	if len(s.entries) >= s.limit {
		s.Delete(victim)
	}
	s.renew()
}

// renew moves the entries to a new Go map after many deletions, since a Go map whose keys keep
// changing goes on growing.
func (s *Shard[K, V]) renew() {
	if s.deletions > renewAfter*len(s.entries) {
		fresh := make(map[K]V, len(s.entries))
		maps.Copy(fresh, s.entries)
		s.entries, s.deletions = fresh, 0
	}
}
