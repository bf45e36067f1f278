package entry

import (
	"hash/maphash"
	"sync/atomic"
)

// History remembers when the entries that an instance has seen were to expire. An
// entry that is gone leaves nothing in the store, so only this can tell one that
// expired from one that was evicted, or never there.
//
// It is a fixed table in which a key displaces another at the same place, so it
// forgets. It serves only statistics. It is safe for concurrent use.
type History [1 << 17]atomic.Uint64

// A place holds the top bits of its key's hash, and a time in Unix milliseconds.
const timeMask = 1<<44 - 1

var historySeed = maphash.MakeSeed()

func (h *History) find(key string) (place *atomic.Uint64, tag uint64) {
	hash := maphash.String(historySeed, key)
	return &h[hash%uint64(len(h))], hash &^ timeMask
}

// Note records the entry that a key has.
func (h *History) Note(key string, e *Entry) {
	place, tag := h.find(key)
	if noted := tag | uint64(e.ExpiresAt)&timeMask; place.Load() != noted {
		place.Store(noted)
	}
}

// ExpiresAt returns that of the last entry that was noted under a key, or 0.
func (h *History) ExpiresAt(key string) int64 {
	place, tag := h.find(key)
	if noted := place.Load(); noted&^timeMask == tag {
		return int64(noted & timeMask)
	}
	return 0
}
