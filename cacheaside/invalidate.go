package cacheaside

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/load"
)

// Invalidate tells every instance that another program has changed, added or
// deleted the rows under these keys. Writes through GORM need no such call.
//
// For ByID and ByColumn it also invalidates what the table's other lookups may
// hold of those rows: their entries under other columns, and every Query on the
// table. After an error the cache makes it good when Redis is back, as it does
// for a write.
func (l *Lookup[V, K]) Invalidate(ctx context.Context, keys ...K) error {
	rd := l.reader
	if err := rd.cache.usable(ctx); err != nil || len(keys) == 0 {
		return err
	}
	if !rd.source.byColumn && len(keys) > rd.cache.coordinator.Invalidator.MaxKeys() {
		return l.InvalidateAll(ctx)
	}
	var texts []string
	for _, key := range keys {
		if names, _, ok := rd.names.of("", key); ok {
			texts = append(texts, names.exact)
		}
	}
	set := rd.cache.coordinator.Invalidator.NewChangeSet()
	set.Entries(rd.source.scope, texts...)
	var err error
	if col := rd.source.column; col != nil {
		// Other instances may have a filter on the column, whether or not this one has.
		own := cluster.Column{Name: col.field.DBName, Integer: col.integer(), Filtered: true}
		set.Added(invalidate.Write{Table: &cluster.Table{Name: col.table()}}, own, texts...)
		if rd.source.byColumn {
			set.Wrote(col.table())
			err = invalidateRows(ctx, rd.cache, col, keys, texts, set)
		}
	}
	return notHeard(errors.Join(err, rd.cache.coordinator.Invalidator.Invalidate(set)))
}

// invalidateRows covers the entries that other lookups may hold of the rows
// under some keys of one column. What those rows have in another column now is
// read from the database. What they had before is not known, and is left to the
// row log.
func invalidateRows[K comparable](ctx context.Context, c *Cache, by *column, keys []K, texts []string, set *invalidate.ChangeSet) (err error) {
	table := set.Catalog().Table(by.table())
	if table == nil {
		return nil
	}
	set.Queries(table)
	write := invalidate.Write{Table: table}
	for _, other := range table.Columns {
		if other.Name == by.field.DBName || !other.Keyed && !other.Filtered {
			continue
		}
		for part := range slices.Chunk(keys, maxIn) {
			if now, readErr := by.valuesBeside(ctx, c, other.Name, inClause(clause.Column{Name: by.field.DBName}, part)); readErr == nil {
				set.Added(write, other, now...)
			} else {
				set.AddedUnknown(write, other)
			}
		}
		if other.Keyed {
			err = errors.Join(err, c.coordinator.Invalidator.LogRows(table, other.Name, by.field.DBName, texts))
		}
	}
	return err
}

// InvalidateAll tells every instance that another program may have changed
// anything in the tables that the lookup reads. It invalidates every lookup of
// those tables, and their filters say "maybe" until they are rebuilt. For a Query,
// the tables are the declared ones and those that it has read on this instance.
func (l *Lookup[V, K]) InvalidateAll(ctx context.Context) error {
	rd, coordinator := l.reader, l.reader.cache.coordinator
	if err := rd.cache.usable(ctx); err != nil {
		return err
	}
	set := coordinator.Invalidator.NewChangeSet()
	tables := rd.source.tables
	if !rd.source.byColumn {
		set.AllEntries(rd.source.scope)
		tables = rd.source.reads.Tables()
	}
	for _, name := range tables {
		set.Wrote(name)
		if table := set.Catalog().Table(name); table != nil {
			set.Anything(table)
		}
	}
	return notHeard(coordinator.Invalidator.Invalidate(set))
}

func (c *Cache) usable(ctx context.Context) error {
	if err := ctx.Err(); err != nil || !c.coordinator.Tasks.Stopped() {
		return err
	}
	return load.ErrClosed
}

func notHeard(err error) error {
	if err != nil {
		return fmt.Errorf("cacheaside: other instances have not heard of the invalidation yet: %w", err)
	}
	return nil
}
