package store

import (
	"math"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/ginshield/ginshield/internal/weighted"
)

// entryOverhead is about what otter spends on an entry besides its bytes.
const entryOverhead = 120

// Memory is a Store in process.
type Memory struct {
	cells weighted.Cache[string, cell]
}

// NewMemory returns a store of about maxBytes.
func NewMemory(maxBytes int64) *Memory {
	return &Memory{cells: otter.Must(&otter.Options[string, cell]{
		MaximumWeight: uint64(maxBytes),
		Weigher: func(key string, c cell) uint32 {
			if c.deadline == 0 || HasIntent(c.value) {
				return 0 // never evicted: these are few, and much depends on each
			}
			return uint32(min(len(key)+len(c.value)+entryOverhead, math.MaxUint32))
		},
		// Only frees the memory. Reads go by the cell's own deadline.
		ExpiryCalculator: otter.ExpiryWritingFunc(func(e otter.Entry[string, cell]) time.Duration {
			if e.Value.deadline == 0 {
				return 100 * 365 * 24 * time.Hour
			}
			return max(time.Until(time.UnixMilli(e.Value.deadline)), 0) + time.Second
		}),
	})}
}

func (c cell) at(now int64) cell {
	if c.deadline != 0 && c.deadline <= now {
		return cell{}
	}
	return c
}

// Read implements Store.
func (m *Memory) Read(keys, values []string) error {
	now := time.Now().UnixMilli()
	for i, key := range keys {
		c, _ := m.cells.GetIfPresent(key)
		values[i] = c.at(now).value
	}
	return nil
}

// Apply implements Store.
func (m *Memory) Apply(ops []Op) error {
	now := time.Now().UnixMilli()
	for i := range ops {
		m.cells.Compute(ops[i].Key, func(old cell, _ bool) (cell, otter.ComputeOp) {
			switch next := ops[i].applyTo(old.at(now), now); next {
			case old:
				return old, otter.CancelOp
			case cell{}:
				return next, otter.InvalidateOp
			default:
				return next, otter.WriteOp
			}
		})
	}
	return nil
}

// Close stops the store's goroutine.
func (m *Memory) Close() { m.cells.StopAllGoroutines() }
