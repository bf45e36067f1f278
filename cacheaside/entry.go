package cacheaside

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/cache/sealed"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// entry is a value or a null marker. Stored, it is sealed and reads: a byte of
// flags, two 8-byte times, a 2-byte length, the stamp, the encoded value.
type entry struct {
	null      bool
	endless   bool  // filled under NeverExpire
	refreshAt int64 // Unix milliseconds, like expiresAt
	expiresAt int64
	value     string
}

const (
	flagNull = 1 << iota
	flagEndless

	entryHeader = 1 + 8 + 8 + 2
)

var errOutdated = errors.New("the entry is missing, invalidated or expired")

// stamp is the values of an entry's tokens: the shared ones, then its key's.
type stamp struct {
	shared string // joined; "" if one is missing or marked
	key    string // "" likewise
}

// joinTokens returns "" unless every token is there and unmarked, and reports any mark.
func joinTokens(tokens ...string) (joined string, marked bool) {
	missing := false
	for _, token := range tokens {
		missing, marked = missing || token == "", marked || store.Marked(token)
	}
	if missing || marked {
		return "", marked
	}
	return strings.Join(tokens, ""), false
}

// orNone returns the zero stamp unless s is complete.
func (s stamp) orNone() stamp {
	if s.shared == "" || s.key == "" {
		return stamp{}
	}
	return s
}

func (e entry) seal(key string, s stamp) string {
	var flags byte
	if e.null {
		flags |= flagNull
	}
	if e.endless {
		flags |= flagEndless
	}
	b := append(sealed.Start(entryHeader+len(s.shared)+len(s.key)+len(e.value)), flags)
	b = binary.LittleEndian.AppendUint64(b, uint64(e.refreshAt))
	b = binary.LittleEndian.AppendUint64(b, uint64(e.expiresAt))
	b = binary.LittleEndian.AppendUint16(b, uint16(len(s.shared)+len(s.key)))
	return sealed.Seal(key, append(append(append(b, s.shared...), s.key...), e.value...))
}

// openEntry returns the entry if it carries the stamp and has not expired.
func openEntry(key, stored string, s stamp, now int64) (e entry, err error) {
	if stored == "" {
		return e, errOutdated
	}
	body, err := sealed.Open(key, stored)
	if err != nil || len(body) < entryHeader {
		return e, sealed.ErrCorrupt
	}
	header := []byte(body[:entryHeader])
	e = entry{
		null:      header[0]&flagNull != 0,
		endless:   header[0]&flagEndless != 0,
		refreshAt: int64(binary.LittleEndian.Uint64(header[1:])),
		expiresAt: int64(binary.LittleEndian.Uint64(header[9:])),
	}
	rest, sharedMatch := strings.CutPrefix(body[entryHeader:], s.shared)
	rest, keyMatch := strings.CutPrefix(rest, s.key)
	sameLength := int(binary.LittleEndian.Uint16(header[17:])) == len(s.shared)+len(s.key)
	if s == (stamp{}) || !sharedMatch || !keyMatch || !sameLength || now >= e.expiresAt {
		return entry{}, errOutdated
	}
	e.value = rest
	return e, nil
}

// date gives a new entry its jittered times.
func (p *Policy) date(e entry, refresh Refresh, now int64) entry {
	soft, hard := p.TTL, p.HardTTL
	if e.null {
		soft, hard = p.NullTTL, p.NullTTL
	} else if e.endless = refresh == NeverExpire; e.endless {
		hard = max(forever, soft)
	}
	share := 1 - p.Jitter*rand.Float64()
	after := func(d time.Duration) int64 { return now + max(int64(float64(d.Milliseconds())*share), 1) }
	if e.refreshAt, e.expiresAt = after(soft), after(hard); e.endless {
		e.expiresAt = now + hard.Milliseconds()
	}
	return e
}

// dueAt is when an entry should be reloaded. A hot key's is reloaded with a
// fifth of its TTL to spare, and one that has just been pinned at once.
func (p *Policy) dueAt(e entry, refresh Refresh, hot bool) int64 {
	switch {
	case e.null:
	case refresh == NeverExpire && !e.endless:
		return 0
	case hot:
		return e.refreshAt - int64(float64(p.TTL.Milliseconds())*(1-p.Jitter)/5)
	}
	return e.refreshAt
}
