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
	// renewAfter is the deletions for each entry after which a shard gets a new map.
	renewAfter = 8
)

// Entry is a value that knows what would be lost with it.
type Entry interface {
	// Worth is zero or less for an entry that equals having none.
	Worth(now int64) float64
}

// Map is safe for concurrent use.
type Map[K comparable, V Entry] struct {
	shards [shards]Shard[K, V]
}

// Shard is a locked part of a Map.
type Shard[K comparable, V Entry] struct {
	mu        sync.Mutex // guards entries and deletions
	entries   map[K]V
	deletions int
	limit     int
	_         [32]byte // one shard to a cache line
}

// New returns a map of at most size entries, rounded up to a multiple of 64.
func New[K comparable, V Entry](size int) *Map[K, V] {
	m := &Map[K, V]{}
	for i := range m.shards {
		m.shards[i].entries, m.shards[i].limit = map[K]V{}, (size+shards-1)/shards
	}
	return m
}

// Lock returns the shard for a key's hash, which the caller must Unlock.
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

// Put stores an entry. Found is what Get said of the key under this lock.
func (s *Shard[K, V]) Put(key K, v V, found bool, now int64) {
	if !found && len(s.entries) >= min(s.limit, 1024) {
		s.makeRoom(now)
	}
	s.entries[key] = v
}

// makeRoom drops the worthless ones among two entries, so that the shard stays near twice
// its live state. If a full shard finds none, it drops the least of its sample.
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
		if seen == sample || seen >= 2 && len(s.entries) < s.limit {
			break
		}
	}
	if len(s.entries) >= s.limit {
		s.Delete(victim)
	}
	s.renew()
}

// renew copies the entries now and then, since a Go map whose keys keep changing goes on growing.
func (s *Shard[K, V]) renew() {
	if s.deletions > renewAfter*len(s.entries) {
		fresh := make(map[K]V, len(s.entries))
		maps.Copy(fresh, s.entries)
		s.entries, s.deletions = fresh, 0
	}
}
