// Package entry is what the cache keeps for one key: a value or a null marker,
// its times, and what it depends on.
package entry

import (
	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/sealed"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// Entry is a value, or a null marker, which says that there is no such row. It is immutable once it has been shared.
type Entry struct {
	// Loader is the owner of the lock under which it was loaded. It is the store.Head of the stored form.
	Loader    string
	Null      bool
	Endless   bool  // filled under a Lifetime that is Endless
	Timed     bool  // the answer may change with the clock
	Secret    bool  // it may hold one, and so is never sealed
	RefreshAt int64 // Unix milliseconds, like ExpiresAt
	ExpiresAt int64
	// Cost is the time that its load took, in nanoseconds. The keys of a batch share that.
	Cost int64
	// Inputs differs between two loads whose loader has asked the database something else, as for another time.
	Inputs uint32
	// Asked names the keys that its lookup has been seen to ask a context for.
	Asked string
	Set   depend.Set
	Value string
}

// HasValue is false of a null marker, unless it holds the response that says "not found".
func (e *Entry) HasValue() bool { return !e.Null || e.Value != "" }

const format sealed.Format = 6

var entries = codec.Must[Entry]()

// Seal returns the stored form: the Loader, and then the whole entry, sealed.
func (e *Entry) Seal(key string) string {
	b, _ := entries.Append(sealed.Start(e.Set.Bytes()+len(e.Value)), e) // it does not refer to itself
	return e.Loader + format.Seal(key, b)
}

// Open undoes Seal. Its error is sealed.ErrCorrupt.
func Open(key, stored string) (*Entry, error) {
	e := &Entry{}
	head := store.Head(stored)
	body, err := format.Open(key, stored[len(head):])
	if err != nil || entries.Decode(body, e) != nil || e.Loader != head {
		return nil, sealed.ErrCorrupt
	}
	return e, nil
}
