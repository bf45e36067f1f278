package soak

import (
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// shared is the memory that all processes map. It must hold no pointers.
type shared struct {
	cachetest.Ledger
	// LossUntil is the time, in Unix nanoseconds, until which Redis may be losing writes.
	LossUntil atomic.Int64
	Cached    atomic.Int64
	Healthy   [instances]atomic.Bool

	Requests, Admitted, OverLimit, Overrides atomic.Int64
	// Each round of faults has a key of its own, so that it does not inherit the allowances of the last.
	key     atomic.Int64
	buckets [16]bucket
}

// bucket counts what has been admitted for one key.
type bucket struct {
	began    atomic.Int64 // in Unix nanoseconds
	losses   atomic.Int64
	admitted [len(rules)]atomic.Int64
}

func mapShared(t *testing.T, path string) *shared {
	const size = int(unsafe.Sizeof(shared{}))
	file := cachetest.Must(os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600))
	defer file.Close()
	cachetest.Check(t, file.Truncate(int64(size)))
	const readWrite = syscall.PROT_READ | syscall.PROT_WRITE
	memory := cachetest.Must(syscall.Mmap(int(file.Fd()), 0, size, readWrite, syscall.MAP_SHARED))
	return (*shared)(unsafe.Pointer(&memory[0]))
}

func (s *shared) bucketOf(key int64) *bucket { return &s.buckets[key%int64(len(s.buckets))] }

func (s *shared) bucket() *bucket { return s.bucketOf(s.key.Load()) }

func (s *shared) newBucket() {
	b := s.bucketOf(s.key.Load() + 1)
	b.began.Store(time.Now().UnixNano())
	b.losses.Store(0)
	for rule := range b.admitted {
		b.admitted[rule].Store(0)
	}
	s.key.Add(1)
}

// allowance is G1's bound on admissions: the burst, and the tokens that have been added since the bucket began.
func (b *bucket) allowance() int64 {
	return burst + int64(ratePerSecond*time.Since(time.Unix(0, b.began.Load())).Seconds())
}
