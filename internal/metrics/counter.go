package metrics

import (
	"sync/atomic"
	"unsafe"
)

const stripes = 16

// Counter counts an event that every request may cause. Cores that add to one integer contend for
// its cache line. So a Counter has several integers, each on a cache line of its own, and a
// goroutine picks one by the address of its stack. The zero Counter is ready to use, and is safe
// for concurrent use.
type Counter [stripes]struct {
	atomic.Int64
	_ [56]byte
}

// Inc adds one to the count.
func (c *Counter) Inc() {
	var local byte
	stack := uintptr(unsafe.Pointer(&local)) >> 13 // tells goroutines apart well enough, at no cost
	c[stack%stripes].Add(1)
}

// Load returns the count.
func (c *Counter) Load() (sum int64) {
	for i := range c {
		sum += c[i].Load()
	}
	return sum
}
