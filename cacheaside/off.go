package cacheaside

import (
	"context"

	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// SetOff switches this instance's cache off, or on again. While it is off, every read goes to the database as
// if there were no cache, and Options.MaxLoads does not apply. Writes still invalidate, so other instances
// stay correct, and it is safe to switch the cache back on at any time.
func (c *Cache) SetOff(off bool) { c.off.Store(off) }

// Bypass returns a context whose reads go to the database, as they do while the cache is off. Such reads are
// not bounded by Options.MaxLoads, so do not let clients ask for them.
func Bypass(ctx context.Context) context.Context { return lookup.Bypass(ctx) }
