package lookup

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"

	"github.com/ginshield/ginshield/internal/keytext"
)

// An instance that has had only hits has run no load, and so has not seen which context keys the lookup's loads ask
// for. Each entry therefore lists the names of those keys in its Asked field. See tenancy.go.

// nameLength is the length of a context key's name. Entry.Asked is such names with nothing between them.
const nameLength = 8

// nameOf returns a name for a context key that is the same in every process. So for a pointer it uses the value
// pointed to, and not the address.
func nameOf(key any) string {
	return keytext.Digest(fmt.Sprintf("%T %.100v", key, reflect.Indirect(reflect.ValueOf(key))))[:nameLength]
}

// names returns the names of all the keys that loads have asked for, joined as in Entry.Asked.
func (a *askedKeys) names() (joined string) {
	for _, k := range *a.keys.Load() {
		joined += k.name
	}
	return joined
}

// knows reports whether this instance knows every name in an entry's Asked.
func (a *askedKeys) knows(names string) bool {
	for known := *a.known.Load(); len(names) >= nameLength; names = names[nameLength:] {
		if !slices.Contains(known, names[:nameLength]) {
			return false
		}
	}
	return true
}

// learn runs a load of a key, only to note the context keys that the load asks for. Afterwards all the names count
// as known, even those that the load has not asked for, so that they cause no further load.
func (rd *reader[V, K]) learn(ctx context.Context, who caller, key K, names string) (err error) {
	waitErr := rd.inTurn(ctx, who, func(ctx context.Context) {
		if rd.asked.knows(names) {
			return
		}
		if t := rd.transcribe(ctx, who, key); t.incomplete {
			err = t.Err
		} else {
			rd.asked.addKnown(names)
		}
	})
	return cmp.Or(waitErr, err)
}

// addKnown marks the names in an entry's Asked as known. Past maxKnownNames, the oldest are forgotten.
func (a *askedKeys) addKnown(names string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for name := range slices.Chunk([]byte(names), nameLength) {
		if known := *a.known.Load(); !slices.Contains(known, string(name)) {
			newest := known[max(len(known)-maxKnownNames, 0):]
			a.known.Store(appended(newest, string(name)))
		}
	}
}
