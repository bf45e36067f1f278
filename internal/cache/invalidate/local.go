package invalidate

import (
	"hash/maphash"
	"sync/atomic"
)

// LocalVersions stands in for version keys in process, where near caches check
// them without a round trip. It is a fixed table of counters, which Changed events
// advance. Version keys that share a counter cost each other a miss, no more.
type LocalVersions [1 << 16]atomic.Uint32

var localSeed = maphash.MakeSeed()

// Of returns the counter of a version key.
func (v *LocalVersions) Of(name string) *atomic.Uint32 {
	return &v[maphash.String(localSeed, name)%uint64(len(v))]
}
