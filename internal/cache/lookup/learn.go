package lookup

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"

	"github.com/ginshield/ginshield/internal/keytext"
)

const nameLength = 8

// nameOf is the same in every process, which the address in a pointer is not.
func nameOf(key any) string {
	return keytext.Digest(fmt.Sprintf("%T %.100v", key, reflect.Indirect(reflect.ValueOf(key))))[:nameLength]
}

// names returns those of the keys, for an entry.
func (a *askedKeys) names() (joined string) {
	for _, k := range *a.keys.Load() {
		joined += k.name
	}
	return joined
}

func (a *askedKeys) knows(names string) bool {
	for known := *a.known.Load(); len(names) >= nameLength; names = names[nameLength:] {
		if !slices.Contains(known, names[:nameLength]) {
			return false
		}
	}
	return true
}

// learn loads a key, for the sake of the context keys that its load asks for.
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

func (a *askedKeys) addKnown(names string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for name := range slices.Chunk([]byte(names), nameLength) {
		if known := *a.known.Load(); !slices.Contains(known, string(name)) {
			a.known.Store(with(known[max(len(known)-maxKnownNames, 0):], string(name)))
		}
	}
}
