package cacheaside

import (
	"context"
	"fmt"
	"hash/maphash"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/colkey"
)

const (
	// In each spellingWindow, an instance loads at most maxSpellings unusual spellings of a key.
	maxSpellings   = 16
	spellingWindow = time.Minute
	maxSpelledKeys = 1 << 16
)

var errSpellings = fmt.Errorf("this key has been asked for in too many spellings: %w", ErrOverloaded)

// spellingLimit keeps one real key from opening the way past the filter.
//
// The filter holds folded keys, so it passes "ABC", "aBc", "ábc", "abc  " and
// endless others as soon as a row has "abc". Only the database knows which of
// them find the row, so each would be a load and an entry. The filter cannot
// refuse them either, or it might hide a row. They are rationed instead, and
// past the ration a read fails with ErrOverloaded.
//
// The spelling that a row really has is never rationed, nor are the usual ones;
// see colkey.Spelling. So a flood of spellings does not lock a row's readers out.
type spellingLimit struct {
	filter *bloom.Filter
	seed   maphash.Seed
	loaded *boundedmap.Map[string, spellings] // by folded key
}

// spellings is the hashes of those that one key has had loaded.
type spellings struct {
	hashes []uint64
	until  int64 // Unix milliseconds
}

func (s spellings) Worth(now int64) float64 {
	if now >= s.until {
		return 0
	}
	return float64(len(s.hashes))
}

func newSpellingLimit(filter *bloom.Filter) *spellingLimit {
	return &spellingLimit{filter: filter, seed: maphash.MakeSeed(), loaded: boundedmap.New[string, spellings](maxSpelledKeys)}
}

func (l *spellingLimit) rationed(names keyNames) bool {
	key, unusual := colkey.Spelling(names.exact)
	return unusual && l.filter.Absent(key)
}

// admit reports whether a rationed spelling may be loaded.
func (l *spellingLimit) admit(names keyNames, at time.Time) bool {
	now, hash := at.UnixMilli(), maphash.String(l.seed, names.exact)
	shard := l.loaded.Lock(maphash.String(l.seed, names.folded))
	defer shard.Unlock()
	s, found := shard.Get(names.folded)
	if now >= s.until {
		s = spellings{until: now + spellingWindow.Milliseconds()}
	}
	if slices.Contains(s.hashes, hash) {
		return true
	}
	if len(s.hashes) == maxSpellings {
		return false
	}
	s.hashes = append(s.hashes, hash)
	shard.Put(names.folded, s, found, now)
	return true
}

// rationSpellings answers the misses that are past their key's ration.
func (rd *reader[V, K]) rationSpellings(ctx context.Context, who caller, reads []keyRead[V, K], now time.Time) {
	if rd.spellings == nil {
		return
	}
	admitted := map[string]bool{} // folded keys whose other spellings can go in the same query
	for i := range reads {
		r := &reads[i]
		if r.answered || admitted[r.names.folded] || !rd.spellings.rationed(r.names) {
			continue
		}
		if rd.spellings.admit(r.names, now) {
			admitted[r.names.folded] = rd.source.maxBatch > 1
			continue
		}
		rd.counts.countMiss(r.miss)
		if rd.source.padded != nil {
			if answer, ok := rd.source.padded(ctx, who, r.key); ok {
				r.answer(answer.value, answer.err)
				continue
			}
		}
		rd.counts.load.Shed.Add(1)
		r.fail(errSpellings)
	}
}
