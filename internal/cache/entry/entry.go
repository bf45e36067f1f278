// Package entry defines what the cache keeps for one key: a value or a null marker, its times, and what it depends on.
//
// Start at Entry, in entry.go, which also has its stored form. lifetime.go decides when an entry is fresh, stale
// or gone, and history.go remembers expiry times for the statistics.
package entry

import (
	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/sealed"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// Entry is a value, or a null marker, which says that there is no such row. It is immutable once it has been shared.
type Entry struct {
	// Loader is the owner of the lock under which the entry was loaded. It is the store.Head of the stored form.
	Loader    string
	Null      bool
	Endless   bool  // filled under a Lifetime that is Endless
	Timed     bool  // the answer may change with the clock
	Secret    bool  // the value may hold a secret, so the entry stays in memory and is never stored
	RefreshAt int64 // Unix milliseconds, like ExpiresAt
	ExpiresAt int64
	// Cost is the time that the entry's load took, in nanoseconds. A batch's time is divided among its keys.
	Cost int64
	// Inputs is a checksum of query arguments. It differs between two loads whose loader asked the database
	// different things, such as with another time as an argument.
	Inputs uint32
	// Asked names the context keys that the entry's lookup has been seen to read.
	Asked string
	Set   depend.Set
	Value string
}

// HasValue reports whether Value is to be decoded. It is false for a null marker, unless the marker holds the
// response that says "not found".
func (e *Entry) HasValue() bool { return !e.Null || e.Value != "" }

const format sealed.Format = 6

var entries = codec.Must[Entry]()

// Seal returns the stored form: the Loader, and then the whole entry, sealed.
func (e *Entry) Seal(key string) string {
	b, _ := entries.Append(sealed.Start(e.Set.Bytes()+len(e.Value)), e) // only a cyclic value fails
	return e.Loader + format.Seal(key, b)
}

// Open undoes Seal. Its error is sealed.ErrCorrupt.
func Open(key, stored string) (*Entry, error) {
	e := &Entry{}
	head := store.Head(stored)
	body, err := format.Open(key, stored[len(head):])
	if err != nil {
		return nil, sealed.ErrCorrupt
	}
	if err := entries.Decode(body, e); err != nil || e.Loader != head {
		return nil, sealed.ErrCorrupt
	}
	return e, nil
}
