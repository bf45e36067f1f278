package cacheaside

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Invalidate tells every instance that another program has changed, added or
// deleted the rows under these keys. Writes through GORM need no such call.
//
// For ByID and ByColumn it also invalidates what the table's other lookups may
// hold of those rows: their entries under other columns, and every Query on the
// table. After an error the cache makes it good when Redis is back, as it does
// for a write.
func (l *Lookup[V, K]) Invalidate(ctx context.Context, keys ...K) error {
	return l.reader.invalidate(ctx, keys)
}

func (rd *reader[V, K]) invalidate(ctx context.Context, keys []K) error {
	if err := rd.cache.usable(ctx); err != nil || len(keys) == 0 {
		return err
	}
	src, invalidator := &rd.source, rd.cache.coordinator.Invalidator
	if src.kind != ofRows && len(keys) > invalidator.MaxKeys() {
		return rd.invalidateAll()
	}
	set := invalidator.NewChangeSet()
	var texts []string
	for _, key := range keys {
		if names, _, ok := rd.names.of("", key); ok {
			set.Entries(src.scope, names.exact)
			texts = append(texts, colkey.TextOf(key))
		}
	}
	var err error
	if col := src.column; col != nil {
		// Other instances may have a filter on the column, or rows under it, whether or not this one has.
		own := cluster.Column{Name: col.field.DBName, Integer: col.integer(), Filtered: true, Keyed: src.kind == ofRows}
		if !rd.policy.SecretKeys {
			set.Added(invalidate.Write{Table: &cluster.Table{Name: col.table(), Near: true}}, own, texts...)
		}
		if src.kind == ofRows {
			set.Wrote(col.table())
			err = invalidateRows(ctx, rd, keys, texts, set)
		}
	}
	return notHeard(errors.Join(err, invalidator.Invalidate(set)))
}

// invalidateRows covers the entries that other lookups may hold of the rows
// under some keys of one column. What those rows have in another column now is
// read from the database. What they had before is not known, and is left to the
// row log.
func invalidateRows[V any, K comparable](ctx context.Context, rd *reader[V, K], keys []K, texts []string, set *invalidate.ChangeSet) (err error) {
	c, by := rd.cache, rd.source.column
	table := set.Catalog().Table(by.table())
	if table == nil {
		return nil
	}
	set.Queries(table)
	write := invalidate.Write{Table: table}
	for _, other := range table.Columns {
		if other.Name == by.field.DBName && rd.policy.SecretKeys {
			set.Added(write, other, texts...) // which sends them only if another lookup of the column does
		}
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
		if other.Keyed && rd.policy.SecretKeys { // the log would show them
			set.ChangedUnknown(write, other)
		} else if other.Keyed {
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
	if err := l.reader.cache.usable(ctx); err != nil {
		return err
	}
	return l.reader.invalidateAll()
}

func (rd *reader[V, K]) invalidateAll() error {
	set, tables := rd.cache.coordinator.Invalidator.NewChangeSet(), rd.source.tables
	if !rd.source.keyed() {
		set.AllEntries(rd.source.scope)
	}
	if rd.source.reads != nil {
		tables = rd.source.reads.Tables()
	}
	return rd.cache.invalidateTables(set, tables)
}

// scope names the version key of the lookup's entries, which only lookups of the same column share.
func (rd *reader[V, K]) scope() string { return rd.source.scope }

// purgeScopes invalidates the entries of some lookups.
func (c *Cache) purgeScopes(scopes ...string) error {
	set := c.coordinator.Invalidator.NewChangeSet()
	for _, scope := range scopes {
		set.AllEntries(scope)
	}
	return notHeard(c.coordinator.Invalidator.Invalidate(set))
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
	return c.invalidateTables(c.coordinator.Invalidator.NewChangeSet(), names)
}

func (c *Cache) invalidateTables(set *invalidate.ChangeSet, names []string) error {
	for _, name := range names {
		set.Wrote(name)
		if table := set.Catalog().Table(name); table != nil {
			set.Anything(table)
		}
	}
	if len(names) > 0 {
		set.AllEntries(maxStaleScope)
	}
	return notHeard(c.coordinator.Invalidator.Invalidate(set))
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
