package cacheaside

import (
	"context"
	"fmt"
	"slices"

	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/change"
)

// Invalidate tells every instance that another program has changed, added or
// deleted the rows under these keys. Writes through GORM need no such call.
//
// For ByID and ByColumn it also invalidates the table's other lookups, whose
// keys for those rows are not known. After an error the cache makes it good
// when Redis is back, as it does for a write.
func (l *Lookup[V, K]) Invalidate(ctx context.Context, keys ...K) error {
	if err := ctx.Err(); err != nil || len(keys) == 0 {
		return err
	}
	set := &change.Set{Near: true}
	for _, key := range keys {
		if t, ok := l.target(owned[K]{key: key}); ok {
			set.Scope(l.source.scope).Invalidate(t.folded)
			if l.source.column != nil {
				set.Scope(l.source.column.scope()).Announce(t.folded)
			}
		}
	}
	if !l.source.byColumn {
		if len(keys) > change.MaxKeys { // a query has no token for all its keys
			return l.InvalidateAll(ctx)
		}
	} else if table := l.keeper.Catalog().Tables[l.source.column.table()]; table != nil {
		l.invalidateOtherColumns(ctx, set, table, keys)
	}
	return l.invalidate(set)
}

func (l *Lookup[V, K]) invalidateOtherColumns(ctx context.Context, set *change.Set, table *catalog.Table, keys []K) {
	set.Touch(table)
	for _, other := range table.Columns {
		if other.Name == l.source.column.field.DBName {
			continue
		}
		set.ChangedUnknown(table, other)
		if !other.Filtered {
			continue
		}
		for part := range slices.Chunk(keys, maxIn) {
			if fresh, err := l.valuesOf(ctx, other.Name, part); err == nil {
				set.Added(table, other, fresh...)
			} else {
				set.AddedUnknown(table, other)
			}
		}
	}
}

// valuesOf reads the keys that another column has in these rows, whatever their tenant.
func (l *Lookup[V, K]) valuesOf(ctx context.Context, name string, keys []K) (folded []string, err error) {
	own := l.source.column
	in := clause.IN{Column: clause.Column{Name: own.field.DBName}}
	for _, key := range keys {
		in.Values = append(in.Values, key)
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// Not ctx: database/sql would watch it from a goroutine, and it may be a *gin.Context.
	detached, cancel := context.WithTimeout(l.keeper.Life, l.cache.opts.LoadTimeout)
	defer cancel()
	rows, err := own.raw(detached, l.cache, "SELECT ? FROM ? WHERE ?", clause.Column{Name: name}, clause.Table{Name: own.model.Table}, in)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var value any
		if err := rows.Scan(&value); err != nil {
			return nil, err
		}
		text, _ := colkey.Exact(value)
		folded = append(folded, colkey.Of(text))
	}
	return folded, rows.Err()
}

// InvalidateAll tells every instance that another program may have changed
// anything in the tables that the lookup reads. It invalidates every lookup of
// those tables, and their filters say "maybe" until they are rebuilt.
func (l *Lookup[V, K]) InvalidateAll(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	set := &change.Set{}
	for _, known := range []*catalog.Catalog{catalog.New(l.items()), l.keeper.Catalog()} {
		for _, name := range l.source.tables {
			if table := known.Tables[name]; table != nil {
				set.Anything(table)
			}
		}
	}
	return l.invalidate(set)
}

func (l *Lookup[V, K]) invalidate(set *change.Set) error {
	if l.keeper.Life.Err() != nil {
		return errClosed
	}
	if err := l.keeper.Invalidate(set); err != nil {
		return fmt.Errorf("cacheaside: other instances have not heard of the invalidation yet: %w", err)
	}
	return nil
}
