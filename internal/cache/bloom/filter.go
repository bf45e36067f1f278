// Package bloom keeps a Bloom filter of a column's values complete, or knows
// that it is not.
//
// A writer announces its new keys after its commit. A new filter takes
// announcements from before its scan begins, so a row is either committed early
// enough for the scan or announced late enough to be heard.
package bloom

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bits-and-blooms/bloom/v3"

	"github.com/ginshield/ginshield/internal/cache/store"
)

// Config describes one filter.
type Config struct {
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
	cfg    Config
	wake   chan struct{}
	wanted atomic.Bool // another instance has asked for a snapshot
	scans  atomic.Int64

	mu   sync.Mutex           // guards next, and changes of live
	live atomic.Pointer[bits] // nil unless complete
	next *bits                // being built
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
			if b.count.Add(b.add(keys)); b.full() {
				f.nudge()
			}
		}
	}
}

// Reset says that keys were missed. It spoils a build in progress too.
func (f *Filter) Reset() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.live.Store(nil)
	f.next = nil
	f.nudge()
}

// Want asks the filter to save a snapshot, if it is complete.
func (f *Filter) Want() {
	if f.live.Load() != nil {
		f.wanted.Store(true)
		f.nudge()
	}
}

func (f *Filter) nudge() {
	select {
	case f.wake <- struct{}{}:
	default:
	}
}

// Stats describes a filter.
type Stats struct {
	Built              bool
	Keys, Bytes, Scans int64
}

// Stats returns the current figures.
func (f *Filter) Stats() Stats {
	s := Stats{Scans: f.scans.Load()}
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
	err := fill(b)
	f.mu.Lock()
	defer f.mu.Unlock()
	if err == nil && f.next != b {
		err = errSpoiled
	}
	if f.next = nil; err == nil {
		f.live.Store(b)
	}
	return err
}
