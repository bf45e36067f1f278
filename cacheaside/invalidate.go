package cacheaside

import (
	"context"
	"fmt"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Invalidate tells every instance that another program has changed, added or
// deleted the rows under these keys. Writes through GORM need no such call.
//
// For ByID and ByColumn it also invalidates what the table's other lookups may
// hold of those rows: their entries under other columns, and every Query on the
// table. For any other lookup it invalidates only the entries under these keys.
// After an error it is sent when Redis is back, as a write is.
func (l *Lookup[V, K]) Invalidate(ctx context.Context, keys ...K) error {
	if err := l.cache.usable(ctx); err != nil || len(keys) == 0 {
		return err
	}
	set := l.cache.coordinator.Invalidator.NewChangeSet()
	l.inner.PurgeKeys(ctx, keys, set)
	return l.cache.publish(set)
}

// InvalidateAll tells every instance that another program may have changed
// anything in the tables that the lookup reads. It invalidates every lookup of
// those tables, and their filters say "maybe" until they are rebuilt. For a Query,
// the tables are the declared ones and those that it has read on this instance.
func (l *Lookup[V, K]) InvalidateAll(ctx context.Context) error {
	if err := l.cache.usable(ctx); err != nil {
		return err
	}
	set := l.cache.coordinator.Invalidator.NewChangeSet()
	l.inner.Purge(set)
	return l.cache.invalidateTables(set, l.inner.Tables())
}

// InvalidateTables tells every instance that another program may have changed anything
// in some tables, each a model or a name. It invalidates all that scopes and lookups
// hold of them, and their filters say "maybe" until they are rebuilt.
func (c *Cache) InvalidateTables(ctx context.Context, tables ...any) error {
	if err := c.usable(ctx); err != nil {
		return err
	}
	names, err := tableNames(c.db, tables)
	if err != nil {
		return fmt.Errorf("cacheaside: InvalidateTables: %w", err)
	}
	for i, name := range names {
		names[i] = sqlscan.TableName(name)
	}
	return c.invalidateNamed(names)
}

func (c *Cache) invalidateNamed(tables []string) error {
	return c.invalidateTables(c.coordinator.Invalidator.NewChangeSet(), tables)
}

func (c *Cache) invalidateTables(set *invalidate.ChangeSet, names []string) error {
	for _, name := range names {
		set.Wrote(name)
		if table := set.Catalog().Table(name); table != nil {
			set.Anything(table)
		}
	}
	if len(names) > 0 {
		set.PurgeAll(lookup.MaxStalePurges)
	}
	return c.publish(set)
}

func (c *Cache) usable(ctx context.Context) error {
	if err := ctx.Err(); err != nil || !c.coordinator.Tasks.Stopped() {
		return err
	}
	return load.ErrClosed
}

func (c *Cache) publish(set *invalidate.ChangeSet) error {
	if err := c.coordinator.Invalidator.Invalidate(set); err != nil {
		return fmt.Errorf("cacheaside: other instances have not heard of the invalidation yet: %w", err)
	}
	return nil
}
