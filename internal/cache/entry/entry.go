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
// Stored, it is sealed and reads: a byte of flags, two 8-byte times, the 2-byte
// length of the snapshot, the snapshot, and the encoded value. In format 3, the
// dependencies and their 4-byte length follow the value.
type Entry struct {
	Null      bool
	Endless   bool  // filled under a Lifetime that is Endless
	RefreshAt int64 // Unix milliseconds, like ExpiresAt
	ExpiresAt int64
	Logged    int // the length of the invalidate.RowLog before the load; set by Open
	Value     string
	// Snapshot is the stored form of the versions that it was loaded under; set by Open.
	Snapshot string
	// Dependencies is what the entry of a Query depends on, besides its versions.
	Dependencies depend.Set
}

const (
	flagNull = 1 << iota
	flagEndless

	headerLen = 1 + 8 + 8 + 2

	withoutDependencies sealed.Format = 1
	withDependencies    sealed.Format = 3 // 2 is in no release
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
	snapshot := s.String()
	b := append(sealed.Start(headerLen+len(snapshot)+len(e.Value)+len(e.Dependencies)+4), flags)
	b = binary.LittleEndian.AppendUint64(b, uint64(e.RefreshAt))
	b = binary.LittleEndian.AppendUint64(b, uint64(e.ExpiresAt))
	b = binary.LittleEndian.AppendUint16(b, uint16(len(snapshot)))
	b = append(append(b, snapshot...), e.Value...)
	if e.Dependencies == "" {
		return withoutDependencies.Seal(key, b)
	}
	return withDependencies.Seal(key, binary.LittleEndian.AppendUint32(append(b, e.Dependencies...), uint32(len(e.Dependencies))))
}

// unseal returns the body of either format, less its dependencies.
func unseal(key, stored string) (body string, dependencies depend.Set, err error) {
	if body, err = withoutDependencies.Open(key, stored); err == nil {
		return body, "", nil
	}
	if body, err = withDependencies.Open(key, stored); err != nil || len(body) < 4 {
		return "", "", sealed.ErrCorrupt
	}
	end := len(body) - 4
	start := int64(end) - int64(binary.LittleEndian.Uint32([]byte(body[end:])))
	if start < 0 {
		return "", "", sealed.ErrCorrupt
	}
	return body[:start], depend.Set(body[start:end]), nil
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
	body, dependencies, err := unseal(key, stored)
	if err != nil || len(body) < headerLen {
		return Entry{}, sealed.ErrCorrupt
	}
	header := []byte(body[:headerLen])
	valueAt := headerLen + int(binary.LittleEndian.Uint16(header[17:]))
	if valueAt > len(body) {
		return Entry{}, sealed.ErrCorrupt
	}
	e := Entry{
		Null:      header[0]&flagNull != 0,
		Endless:   header[0]&flagEndless != 0,
		RefreshAt: int64(binary.LittleEndian.Uint64(header[1:])),
		ExpiresAt: int64(binary.LittleEndian.Uint64(header[9:])),
		Value:     body[valueAt:],
		Snapshot:  body[headerLen:valueAt],

		Dependencies: dependencies,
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
