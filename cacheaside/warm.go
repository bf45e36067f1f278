package cacheaside

import (
	"context"

	"gorm.io/gorm"
)

// WarmUp says which keys Warm loads: those in Keys, and those of the rows that Scope selects.
type WarmUp[K comparable] struct {
	// Keys are loaded in order. Default: none.
	Keys []K

	// Scope narrows, orders and limits the model's table. It is for ByID and
	// ByColumn. Default: none.
	Scope func(*gorm.DB) *gorm.DB

	// Progress is called after each batch. Default: none.
	Progress func(done, total int)
}

// Warm loads keys ahead of the traffic, in batches of 500, and returns how many
// of them have a value. It takes the same path as a miss, so it skips what is
// fresh, jitters the TTLs, keeps to the bound on loads and is safe beside
// writes. Cancelling ctx stops it, and keeps what it has loaded.
func (l *Lookup[V, K]) Warm(ctx context.Context, what WarmUp[K]) (found int, err error) {
	return l.inner.Warm(ctx, what.Keys, what.Scope, what.Progress)
}
