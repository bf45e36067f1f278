// Package bloom keeps a Bloom filter of a column's values complete, or knows that it is not. A complete filter
// turns away keys that no row has, before they cost a query or an entry. A filter that may be incomplete says
// "maybe" to every key.
//
// A filter is built by a scan of the column, and writers announce their new keys
// to it after their commit. The danger is a row that falls between the two:
//
//  1. The scan passes the place of key K.
//  2. A writer commits K, and announces it.
//  3. The new filter, which has not heard that, takes over and hides K.
//
// So a filter that is being built takes announcements from before its scan begins.
// A row is then either committed early enough for the scan, or announced late
// enough to be heard. When announcements may have been missed, the filter is reset.
//
// A Bloom filter cannot forget, so deleted keys pass until the next scan.
//
// Start at Filter, in filter.go. rebuild.go decides when to scan, and snapshot.go lets one instance's scan serve
// the others.
package bloom

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bits-and-blooms/bloom/v3"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// Config describes one filter.
type Config struct {
	Name  invalidate.FilterName // the name under which writers announce keys
	Key   string                // the start of the keys of the filter's snapshot and locks
	Keys  int                   // the least number of keys that the filter is sized for
	Rate  float64               // the rate of false positives when it is full
	Every time.Duration         // the time from one scan to the next
	// Scan calls page with every key of the column, a page at a time.
	Scan func(ctx context.Context, page func(keys []string)) error
	// Ready reports whether every writer announces its keys.
	Ready  func() bool
	Locks  store.Store
	Shared *Shared // nil in process
	Logger *slog.Logger
}

// Filter is the Bloom filter of one column. It is safe for concurrent use.
type Filter struct {
	cfg     Config
	wake    chan struct{}
	wanted  atomic.Bool // another instance has asked for a snapshot
	scans   atomic.Int64
	refused atomic.Bool // the last scan has ended with ErrRefused

	mu   sync.Mutex                 // guards next and capacity, and changes of live
	live atomic.Pointer[generation] // nil unless complete
	next *generation                // being built
	// capacity is the number of keys that the last generation needed room for. It outlives a Reset, so that a
	// filter that has grown does not have to grow again.
	capacity int
}

// generation is the result of one build of the filter, with the keys that have been announced since.
type generation struct {
	capacity  int
	scannedAt int64 // when the scan that it comes from began, in Unix microseconds
	count     atomic.Int64

	mu    sync.RWMutex // guards bloom
	bloom *bloom.BloomFilter
}

// add adds keys, and returns how many of them were new to the filter.
func (b *generation) add(keys []string) (added int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, key := range keys {
		if !b.bloom.TestOrAddString(key) {
			added++
		}
	}
	return added
}

func (b *generation) full() bool { return b.count.Load() > int64(b.capacity) }

// New returns a filter that says "maybe" until Run has built it.
func New(cfg Config) *Filter { return &Filter{cfg: cfg, wake: make(chan struct{}, 1)} }

// Absent reports whether no row has the key, apart from rows whose announcement has not reached Add yet. It is
// false while the filter is incomplete.
func (f *Filter) Absent(key string) bool {
	b := f.live.Load()
	if b == nil {
		return false
	}
	b.mu.RLock()
	defer b.mu.RUnlock()
	return !b.bloom.TestString(key)
}

// Add adds keys that a writer has announced, both to the live generation and to the one being built.
func (f *Filter) Add(keys []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range []*generation{f.live.Load(), f.next} {
		if b != nil {
			added := b.add(keys)
			b.count.Add(added)
			if b.full() {
				f.wakeUp()
			}
		}
	}
}

// Reset says that keys were missed. The filter says "maybe" until it is rebuilt, and a build in progress is discarded.
func (f *Filter) Reset() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.noteCapacity()
	f.live.Store(nil)
	f.next = nil
	f.wakeUp()
}

// noteCapacity raises capacity to what the next generation needs, judging by the live one. The caller holds mu.
func (f *Filter) noteCapacity() {
	if b := f.live.Load(); b != nil && b.full() {
		f.capacity = max(f.capacity, 2*int(b.count.Load()))
	} else if b != nil {
		f.capacity = max(f.capacity, b.capacity)
	}
}

// raiseCapacity makes the capacity of future generations atLeast or more, and returns that capacity.
func (f *Filter) raiseCapacity(atLeast int) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.capacity = max(f.capacity, atLeast)
	f.noteCapacity()
	return f.capacity
}

// Want asks the filter to save a snapshot, if it is complete.
func (f *Filter) Want() {
	if f.live.Load() != nil {
		f.wanted.Store(true)
		f.wakeUp()
	}
}

func (f *Filter) wakeUp() {
	select {
	case f.wake <- struct{}{}:
	default:
	}
}

// Stats describes a filter.
type Stats struct {
	Built              bool
	Refused            bool // the last scan has ended with ErrRefused
	Keys, Bytes, Scans int64
}

// Stats returns the current figures.
func (f *Filter) Stats() Stats {
	s := Stats{Scans: f.scans.Load(), Refused: f.refused.Load()}
	if b := f.live.Load(); b != nil {
		s.Built = true
		s.Keys = b.count.Load()
		s.Bytes = int64(b.bloom.Cap() / 8)
	}
	return s
}

// build makes a new generation with fill, and swaps it in unless Reset came meanwhile.
func (f *Filter) build(capacity int, scannedAt int64, fill func(*generation) error) error {
	b := &generation{
		capacity:  capacity,
		scannedAt: scannedAt,
		bloom:     bloom.NewWithEstimates(uint(capacity), f.cfg.Rate),
	}
	f.mu.Lock()
	f.next = b
	f.mu.Unlock()
	err := errReset
	if f.cfg.Ready() { // asked again, since a reset may have come after the caller asked
		err = fill(b)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if err == nil && f.next != b {
		err = errReset
	}
	f.next = nil
	if err == nil {
		f.live.Store(b)
	}
	return err
}
