// Package entry is what the cache stores for one key: a value or a null marker,
// its times, and the version snapshot under which it was loaded.
package entry

import (
	"encoding/binary"
	"errors"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/sealed"
)

// Entry is a value, or a null marker, which says that there is no such row.
//
// Stored, it is sealed and reads: a byte of flags, two 8-byte times, the 2-byte lengths of the snapshot
// and of Asked, the 4-byte length of the dependencies, those three, and the encoded value.
type Entry struct {
	Null      bool
	Endless   bool  // filled under a Lifetime that is Endless
	Timed     bool  // the answer may change with the clock
	RefreshAt int64 // Unix milliseconds, like ExpiresAt
	ExpiresAt int64
	Logged    int // the length of the invalidate.RowLog before the load; set by Open
	Value     string
	// Snapshot is the stored form of the versions that it was loaded under; set by Open.
	Snapshot string
	// Dependencies is what the entry of a Query depends on, besides its versions.
	Dependencies depend.Set
	// Asked names the keys that its lookup has been seen to ask a context for.
	Asked string
}

const (
	flagNull = 1 << iota
	flagEndless
	flagTimed

	headerLen = 1 + 8 + 8 + 2 + 2 + 4

	format sealed.Format = 4
)

// These say why there is no entry to serve, though nothing is wrong.
var (
	ErrMissing     = errors.New("there is no entry")
	ErrExpired     = errors.New("the entry has expired")
	ErrInvalidated = errors.New("the entry has been invalidated")
)

// Seal returns the stored form of an entry that was loaded under the snapshot.
func (e Entry) Seal(key string, s invalidate.Snapshot) string {
	var flags byte
	if e.Null {
		flags |= flagNull
	}
	if e.Endless {
		flags |= flagEndless
	}
	if e.Timed {
		flags |= flagTimed
	}
	snapshot := s.String()
	b := append(sealed.Start(headerLen+len(snapshot)+len(e.Asked)+len(e.Dependencies)+len(e.Value)), flags)
	b = binary.LittleEndian.AppendUint64(b, uint64(e.RefreshAt))
	b = binary.LittleEndian.AppendUint64(b, uint64(e.ExpiresAt))
	b = binary.LittleEndian.AppendUint16(b, uint16(len(snapshot)))
	b = binary.LittleEndian.AppendUint16(b, uint16(len(e.Asked)))
	b = binary.LittleEndian.AppendUint32(b, uint32(len(e.Dependencies)))
	for _, part := range [...]string{snapshot, e.Asked, string(e.Dependencies), e.Value} {
		b = append(b, part...)
	}
	return format.Seal(key, b)
}

// Open returns the entry if it has the snapshot's versions and has not expired.
// Its error is sealed.ErrCorrupt or one of the three above, and with ErrInvalidated
// it returns the entry's Snapshot. If the entry's Logged is less than the snapshot's,
// the caller must check the rest of the log. If it has Dependencies, the caller must
// have them judged.
func Open(key, stored string, s invalidate.Snapshot, now int64) (Entry, error) {
	if stored == "" {
		return Entry{}, ErrMissing
	}
	body, err := format.Open(key, stored)
	if err != nil || len(body) < headerLen {
		return Entry{}, sealed.ErrCorrupt
	}
	header := []byte(body[:headerLen])
	askedAt := headerLen + int64(binary.LittleEndian.Uint16(header[17:]))
	dependenciesAt := askedAt + int64(binary.LittleEndian.Uint16(header[19:]))
	valueAt := dependenciesAt + int64(binary.LittleEndian.Uint32(header[21:]))
	if valueAt > int64(len(body)) {
		return Entry{}, sealed.ErrCorrupt
	}
	e := Entry{
		Null:      header[0]&flagNull != 0,
		Endless:   header[0]&flagEndless != 0,
		Timed:     header[0]&flagTimed != 0,
		RefreshAt: int64(binary.LittleEndian.Uint64(header[1:])),
		ExpiresAt: int64(binary.LittleEndian.Uint64(header[9:])),
		Value:     body[valueAt:],
		Snapshot:  body[headerLen:askedAt],
		Asked:     body[askedAt:dependenciesAt],

		Dependencies: depend.Set(body[dependenciesAt:valueAt]),
	}
	if now >= e.ExpiresAt {
		return Entry{}, ErrExpired
	}
	var current bool
	if e.Logged, current = s.Matches(e.Snapshot); !current {
		return Entry{Snapshot: e.Snapshot}, ErrInvalidated
	}
	return e, nil
}
