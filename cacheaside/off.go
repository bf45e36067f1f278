package cacheaside

import (
	"context"

	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// SetOff switches this instance's cache off, or on again. While it is off, every read
// goes to the database as if there were no cache, with no bound on loads. Writes go on
// invalidating, so other instances stay right, and so does this one when it is back on.
func (c *Cache) SetOff(off bool) { c.off.Store(off) }

// Bypass returns a context whose reads go to the database, as they do while the cache is off.
func Bypass(ctx context.Context) context.Context { return lookup.Bypass(ctx) }
