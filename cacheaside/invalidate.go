package cacheaside

import (
	"context"
	"errors"
	"fmt"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Invalidate tells every instance that another program has changed, added or deleted the rows under these
// keys. Writes through GORM need no such call.
//
// For ByID and ByColumn it also invalidates what the table's other lookups may hold of those rows: their
// entries under other columns, and every Query on the table. For any other lookup it invalidates only the
// entries under these keys.
//
// If Redis cannot be reached, Invalidate returns an error, and the invalidation is sent when Redis is back,
// as that of a write is.
func (l *Lookup[V, K]) Invalidate(ctx context.Context, keys ...K) error {
	if err := l.cache.usable(ctx); err != nil {
		return err
	}
	if len(keys) == 0 {
		return nil
	}
	set := l.cache.coordinator.Invalidator.NewChangeSet()
	l.inner.PurgeKeys(ctx, keys, set)
	return l.cache.publish(set)
}

// InvalidateAll invalidates all the lookup's entries on every instance, and does what Cache.InvalidateTables
// does for the tables that the lookup reads. For a Query, those are the table of its value's model, the
// tables in Policy.DependsOn, and the tables that it has read on this instance.
func (l *Lookup[V, K]) InvalidateAll(ctx context.Context) error {
	if err := l.cache.usable(ctx); err != nil {
		return err
	}
	set := l.cache.coordinator.Invalidator.NewChangeSet()
	l.inner.Purge(set)
	return l.cache.invalidateTables(set, l.inner.Tables())
}

// InvalidateTables tells every instance that another program may have changed anything in some tables, each
// given as a model or a name. It invalidates every entry that depends on those tables, and their filters let
// every key through until they are rebuilt. It also invalidates every entry under Policy.MaxStale, whatever
// its tables. An outage of Redis is handled as in Lookup.Invalidate.
//
// It returns an error for a table that the database does not have, since a misspelt name would leave old rows in
// the cache. The other tables are invalidated all the same.
func (c *Cache) InvalidateTables(ctx context.Context, tables ...any) error {
	if err := c.usable(ctx); err != nil {
		return err
	}
	names, err := tableNames(c.db, tables)
	if err != nil {
		return fmt.Errorf("cacheaside: InvalidateTables: %w", err)
	}
	var normalized, uncached []string
	for _, name := range names {
		normalized = append(normalized, sqlscan.TableName(name))
		if !c.isCached(name) {
			uncached = append(uncached, name)
		}
	}
	err = c.invalidateNamed(normalized)
	return errors.Join(err, c.checkExistence(uncached))
}

// isCached reports whether any instance may have entries that depend on a table.
func (c *Cache) isCached(table string) bool {
	return c.coordinator.Needs.Catalog().Table(sqlscan.TableName(table)) != nil
}

// checkExistence returns InvalidateTables' error if the database is known to lack one of the tables.
func (c *Cache) checkExistence(tables []string) error {
	if len(tables) == 0 {
		return nil
	}
	schemas, known := c.schemasFor(tables)
	if !known {
		return nil
	}
	return checkTables("cacheaside: InvalidateTables", tables, schemas)
}

// invalidateNamed is InvalidateTables for names in the form that sqlscan.TableName returns.
func (c *Cache) invalidateNamed(tables []string) error {
	return c.invalidateTables(c.coordinator.Invalidator.NewChangeSet(), tables)
}

// invalidateTables adds to set that anything in the named tables may have changed, and publishes the set.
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

// usable returns an error if ctx has ended or the cache is closed.
func (c *Cache) usable(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if c.coordinator.Tasks.Stopped() {
		return load.ErrClosed
	}
	return nil
}

func (c *Cache) publish(set *invalidate.ChangeSet) error {
	if err := c.coordinator.Invalidator.Invalidate(set); err != nil {
		return fmt.Errorf("cacheaside: other instances have not heard of the invalidation yet: %w", err)
	}
	return nil
}
