package lookup

import (
	"context"
	"fmt"
	"hash/maphash"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/load"
)

const (
	// In each spellingWindow, an instance loads at most maxSpellings unusual spellings of a key.
	maxSpellings   = 16
	spellingWindow = time.Minute
	// maxSpelledKeys bounds the folded keys whose spellings one lookup counts.
	maxSpelledKeys = 1 << 16
)

var errSpellings = fmt.Errorf("this key has been asked for in too many spellings: %w", load.ErrOverloaded)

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

// spellings holds the hashes of the unusual spellings that have been loaded for one folded key in the current
// window.
type spellings struct {
	hashes []uint64
	until  int64 // the end of the window, in Unix milliseconds
}

// Worth implements boundedmap.Entry, so that the keys that have used the most of their ration are kept.
func (s spellings) Worth(now int64) float64 {
	if now >= s.until {
		return 0
	}
	return float64(len(s.hashes))
}

func newSpellingLimit(filter *bloom.Filter) *spellingLimit {
	return &spellingLimit{
		filter: filter,
		seed:   maphash.MakeSeed(),
		loaded: boundedmap.New[string, spellings](maxSpelledKeys),
	}
}

// rationed reports whether a spelling is unusual, and the filter knows that no row has exactly that spelling.
func (l *spellingLimit) rationed(text string) bool {
	key, unusual := colkey.Spelling(text)
	return unusual && l.filter.Absent(key)
}

// admit reports whether a rationed spelling may be loaded, and if so counts it against its folded key's ration. A
// spelling counts only once in a window.
func (l *spellingLimit) admit(text, folded string, at time.Time) bool {
	now := at.UnixMilli()
	hash := maphash.String(l.seed, text)
	shard := l.loaded.Lock(maphash.String(l.seed, folded))
	defer shard.Unlock()
	s, found := shard.Get(folded)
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
	shard.Put(folded, s, found, now)
	return true
}

// rationSpellings sheds the misses whose spellings are past their key's ration. It answers a key with several
// trailing spaces by reading the key with one, where that is sure to find the same.
func (rd *reader[V, K]) rationSpellings(
	ctx context.Context, who caller, view depend.View, reads []keyRead[V, K],
) error {
	admitted := map[string]bool{} // folded keys whose other spellings can go in the same query
	now := time.Now()
	for i := range reads {
		r := &reads[i]
		if r.answered() || !rd.spellings.rationed(r.miss.text) {
			continue
		}
		folded := colkey.Of(r.miss.text)
		short, isPadded := rd.withOneSpace(view, r.key)
		switch {
		case admitted[folded]:
		case isPadded && !rd.spellings.rationed(strings.TrimRight(r.miss.text, " ")) && short == r.key:
			// A usual spelling with one space is not rationed: there is only one for each usual spelling.
		case isPadded && short != r.key:
			same := []keyRead[V, K]{{key: short, lifetime: r.lifetime}}
			if err := rd.readLayers(ctx, who, same); err != nil {
				return err
			}
			*r = same[0]
		default:
			if rd.spellings.admit(r.miss.text, folded, now) {
				admitted[folded] = rd.source.MaxBatch > 1
			} else {
				rd.shed(who, r, errSpellings)
			}
		}
	}
	return nil
}

// withOneSpace shortens the trailing spaces of a key to one, and reports true, if that cannot change what the key
// finds. That is so if no row's key has trailing spaces: then either the column ignores them all, or no number of
// them finds a row.
func (rd *reader[V, K]) withOneSpace(view depend.View, key K) (short K, ok bool) {
	value := reflect.ValueOf(&key).Elem()
	if rd.source.Kind != OfRows || view == nil || value.Kind() != reflect.String {
		return key, false
	}
	text := value.String()
	bare := strings.TrimRight(text, " ")
	if bare == text || !rd.filter.lacks(view, colkey.Padded(text), text) {
		return key, false
	}
	value.SetString(bare + " ")
	return key, true
}
