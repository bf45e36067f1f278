package cacheaside

import (
	"context"

	"gorm.io/gorm"
)

// WarmUp says which keys Warm loads: those in Keys, and those of the rows that Scope selects.
type WarmUp[K comparable] struct {
	// Keys are loaded first, in their order. Default: none.
	Keys []K

	// Scope selects rows of the model's table whose keys are loaded too, for example with Where, Order and
	// Limit. It is only for ByID and ByColumn. Default: none.
	Scope func(*gorm.DB) *gorm.DB

	// Progress is called after each batch, with the number of keys done so far and the total. Default: none.
	Progress func(done, total int)
}

// Warm loads keys ahead of the traffic, and returns how many of them have a value. It takes the same path as
// a miss, so it skips fresh entries, jitters the TTLs, keeps within Options.MaxLoads and is safe beside
// writes. Cancelling ctx stops it, and what it has loaded stays cached.
//
// It works in batches of 500 keys. A Query or a Func needs a slot for each key, so its batches are half of
// Options.MaxLoads, which leaves slots for requests.
func (l *Lookup[V, K]) Warm(ctx context.Context, what WarmUp[K]) (found int, err error) {
	return l.inner.Warm(ctx, what.Keys, what.Scope, what.Progress)
}
