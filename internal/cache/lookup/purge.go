package lookup

import (
	"context"
	"slices"
	"strings"

	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// MaxStalePurges is an imaginary table that all entries under MaxStale depend on. Those entries outlive any
// ordinary write. So a purge of tables, from whichever instance, also writes to this table to reach them.
var MaxStalePurges = depend.Purges("(max-stale)")

// purgesOf returns the dependencies by which a purge reaches a key's entry.
func (rd *reader[V, K]) purgesOf(text string) []depend.Dependency {
	dependencies := make([]depend.Dependency, 0, 4)
	dependencies = append(dependencies, depend.On(rd.source.purges, depend.ReadingAll(), rd.named(text)))
	if rd.policy.Lifetime.MaxStale > 0 {
		dependencies = append(dependencies, depend.On(MaxStalePurges, depend.ReadingAll(), depend.Named("")))
	}
	return dependencies
}

// named returns the name by which a purge reaches a key's entry. A scope's entries all have one name. The entries
// of rows are named by their column, which purges them all; see rowKeys.ofRow for how a single row is purged.
func (rd *reader[V, K]) named(text string) depend.Rows {
	switch {
	case rd.source.Kind == OfScope:
		text = ""
	case rd.source.Kind == OfRows:
		text = rd.source.Column.field.DBName
	case rd.names.inColumn:
		text = colkey.Of(text)
	}
	return depend.Named(text)
}

// knownOf returns what a key's entry is sure to depend on, whatever its load finds.
func (rd *reader[V, K]) knownOf(text string) []depend.Dependency {
	known := rd.purgesOf(text)
	if c := rd.source.Column; rd.source.Kind == OfRows {
		rows := c.orUnknown(text)
		known = append(known,
			depend.On(c.Table(), depend.ReadingAll(), rows[0]),                // any write to the row under the key
			depend.On(c.Table(), depend.Reading(c.field.DBName), rows[1:]...), // a row may have lost or got the key
			depend.On(rd.source.purges, depend.ReadingAll(), rows[:2]...))     // a purge of the row
	}
	return known
}

// Purge implements Reader.
func (rd *reader[V, K]) Purge(set *invalidate.ChangeSet) {
	if rd.source.Kind == OfRows {
		set.Purge(rd.source.purges, rd.named(""))
	} else {
		set.PurgeAll(rd.source.purges)
	}
}

// Tables returns the tables that the lookup is declared on, and those that its loads have read on this instance.
func (rd *reader[V, K]) Tables() []string {
	if rd.source.Reads != nil {
		return rd.source.Reads.Tables()
	}
	return rd.source.Tables
}

// PurgeKeys records in a change set that another program has changed, added or deleted what is under some keys.
// Since the rows may be new, it also records their values as added, so that filters and null markers do not hide
// them.
func (rd *reader[V, K]) PurgeKeys(ctx context.Context, keys []K, set *invalidate.ChangeSet) {
	var texts []string
	for _, key := range keys {
		if text, _, ok := rd.names.text(key); ok {
			texts = append(texts, text)
		}
	}
	src := &rd.source
	if src.Kind == OfRows {
		rd.purgeRows(texts, set)
	} else {
		for _, text := range texts {
			set.Purge(src.purges, rd.named(text))
		}
	}
	if src.Column == nil {
		return
	}
	table := set.Catalog().Table(src.Column.Table())
	if table == nil {
		return
	}
	write := invalidate.Write{Table: table}
	for _, c := range table.Columns {
		switch {
		case strings.EqualFold(c.Name, src.Column.field.DBName):
			set.Added(write, c, texts...)
		case src.Kind == OfRows && (c.Keyed || c.Filtered): // the rows may be new under another lookup's keys
			values, err := valuesBeside(ctx, rd.env, src.Column, c.Name, keys)
			set.Added(write, c, values...)
			if err != nil {
				set.AddedUnknown(write, c)
			}
		}
	}
}

// purgeRows invalidates every query of the table, and the entries that hold the rows under some keys, in any
// lookup. The rows' values in other columns are not known, and are recorded as such.
func (rd *reader[V, K]) purgeRows(texts []string, set *invalidate.ChangeSet) {
	key, purges := rd.source.Column, rd.source.purges
	table := key.Table()
	set.Wrote(table)
	set.Purge(table, depend.EveryQuery(table))
	set.Purge(purges, depend.Among(table, key.field.DBName, texts)...)
	schema := rd.env.Monitor.Main.Current()
	if schema == nil || len(schema.Named(table)) == 0 {
		set.PurgeAll(purges)
		return
	}
	for _, t := range schema.Named(table) {
		for name := range t.Columns {
			if !strings.EqualFold(name, key.field.DBName) {
				set.Purge(purges, depend.OldUnknown(table, name))
			}
		}
	}
}

// valuesBeside returns the values of the named column in the rows that have one of the keys in the column by.
func valuesBeside[K comparable](
	ctx context.Context, env *Env, by *Column, name string, keys []K,
) (texts []string, err error) {
	for part := range slices.Chunk(keys, maxIn) {
		more, err := by.valuesWhere(ctx, env, name, inClause(clause.Column{Name: by.field.DBName}, part))
		if err != nil {
			return nil, err
		}
		texts = append(texts, more...)
	}
	return texts, nil
}

// IsScopeOrPage implements Reader.
func (rd *reader[V, K]) IsScopeOrPage() bool { return rd.source.Kind.hasOpenKeys() }

// PurgeKey implements Reader.
func (rd *reader[V, K]) PurgeKey(ctx context.Context, parse func(key any) error, set *invalidate.ChangeSet) error {
	var key K
	if err := parse(&key); err != nil {
		return err
	}
	rd.PurgeKeys(ctx, []K{key}, set)
	return nil
}
