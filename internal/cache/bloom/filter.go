// Package bloom keeps a Bloom filter of a column's values complete, or knows that
// it is not. A complete filter turns away keys that no row has, before they cost a
// query or an entry. One that cannot be sure says "maybe" to every key.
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
	Name  invalidate.FilterName
	Key   string // starts its keys in the store
	Keys  int
	Rate  float64
	Every time.Duration
	// Scan passes on every key of the column, a page at a time.
	Scan func(ctx context.Context, page func(keys []string)) error
	// Ready reports whether every writer announces its keys.
	Ready  func() bool
	Locks  store.Store
	Shared *Shared // nil in process
	Logger *slog.Logger
}

// Filter is safe for concurrent use.
type Filter struct {
	cfg     Config
	wake    chan struct{}
	wanted  atomic.Bool // another instance has asked for a snapshot
	scans   atomic.Int64
	refused atomic.Bool

	mu   sync.Mutex           // guards next and capacity, and changes of live
	live atomic.Pointer[bits] // nil unless complete
	next *bits                // being built
	// capacity is what the last generation needed. It outlives a Reset, so that
	// a filter that has grown does not have to grow again.
	capacity int
}

// bits is one generation of the filter.
type bits struct {
	capacity  int
	scannedAt int64 // Unix microseconds at the start of the scan behind it
	count     atomic.Int64

	mu    sync.RWMutex // guards bloom
	bloom *bloom.BloomFilter
}

func (b *bits) add(keys []string) (added int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, key := range keys {
		if !b.bloom.TestOrAddString(key) {
			added++
		}
	}
	return added
}

func (b *bits) full() bool { return b.count.Load() > int64(b.capacity) }

// New returns a filter that says "maybe" until Run has built it.
func New(cfg Config) *Filter { return &Filter{cfg: cfg, wake: make(chan struct{}, 1)} }

// Absent reports whether the key is in no row whose announcement has been added.
func (f *Filter) Absent(key string) bool {
	b := f.live.Load()
	if b == nil {
		return false
	}
	b.mu.RLock()
	defer b.mu.RUnlock()
	return !b.bloom.TestString(key)
}

// Add takes announced keys.
func (f *Filter) Add(keys []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range []*bits{f.live.Load(), f.next} {
		if b != nil {
			b.count.Add(b.add(keys))
			if b.full() {
				f.wakeUp()
			}
		}
	}
}

// Reset says that keys were missed. It voids a build in progress too.
func (f *Filter) Reset() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.noteCapacity()
	f.live.Store(nil)
	f.next = nil
	f.wakeUp()
}

// noteCapacity works out what the next generation needs. The caller holds mu.
func (f *Filter) noteCapacity() {
	if b := f.live.Load(); b != nil && b.full() {
		f.capacity = max(f.capacity, 2*int(b.count.Load()))
	} else if b != nil {
		f.capacity = max(f.capacity, b.capacity)
	}
}

// nextCapacity returns the size for a scan, which is atLeast or more from now on.
func (f *Filter) nextCapacity(atLeast int) int {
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
		s.Built, s.Keys, s.Bytes = true, b.count.Load(), int64(b.bloom.Cap()/8)
	}
	return s
}

// build makes a new generation with fill, and swaps it in unless Reset came meanwhile.
func (f *Filter) build(capacity int, scannedAt int64, fill func(*bits) error) error {
	b := &bits{capacity: capacity, scannedAt: scannedAt, bloom: bloom.NewWithEstimates(uint(capacity), f.cfg.Rate)}
	f.mu.Lock()
	f.next = b
	f.mu.Unlock()
	err := errReset
	if f.cfg.Ready() { // or a reset has come since it last was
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
