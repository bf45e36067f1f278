package entry

import (
	"hash/maphash"
	"sync/atomic"
)

// History remembers when the entries that an instance has seen were due to expire. An entry that is gone leaves
// nothing in the store, so only the History can tell an entry that expired from one that was evicted, or never
// there.
//
// It is a hash table of fixed size, in which a key displaces any other key at the same place, so it may forget. It
// serves only statistics. It is safe for concurrent use.
type History [1 << 17]atomic.Uint64

// timeMask selects the low bits of a place, which hold a time in Unix milliseconds. The bits above them are a tag:
// the top bits of the key's hash.
const timeMask = 1<<44 - 1

var historySeed = maphash.MakeSeed()

func (h *History) find(key string) (place *atomic.Uint64, tag uint64) {
	hash := maphash.String(historySeed, key)
	return &h[hash%uint64(len(h))], hash &^ timeMask
}

// Note records when the entry under a key expires.
func (h *History) Note(key string, e *Entry) {
	place, tag := h.find(key)
	if noted := tag | uint64(e.ExpiresAt)&timeMask; place.Load() != noted {
		place.Store(noted)
	}
}

// ExpiresAt returns the ExpiresAt of the last entry that was noted under a key, or 0 if that is not known.
func (h *History) ExpiresAt(key string) int64 {
	place, tag := h.find(key)
	if noted := place.Load(); noted&^timeMask == tag {
		return int64(noted & timeMask)
	}
	return 0
}
