package lookup

import (
	"errors"
	"slices"
	"strings"
	"sync"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// rowKeys says what the entries of a ByID or ByColumn lookup depend on. That takes no analysis of SQL: a row is
// cached under its key, and can change only by a write to the row with its primary key.
type rowKeys struct {
	key *Column
	// primary is the model's primary key, which may be the same as key. It is nil if a loaded row does not show its
	// value.
	primary *Column
	// others holds the model's other unique columns whose values a loaded row shows. Invalidate may name the row by
	// one of those columns.
	others []*Column
}

// RowsBy returns the source of a model's rows by a unique column. The secret fields are left zero in the rows. The
// caller must set the source's Tables and Queried.
func RowsBy[T any, K comparable](env *Env, key *Column, secret []*schema.Field) Source[T, K] {
	rows := &rowKeys{key: key}
	for _, name := range key.model.DBNames {
		field := key.model.FieldsByDBName[name]
		other := &Column{key.model, field}
		// A hook may change the value in the loaded row, and a secret is left out of it.
		mayDiffer := key.model.AfterFind || slices.Contains(secret, field)
		if field == key.field || mayDiffer || !IsUnique(field, true) || !other.tellsKeys() {
			continue
		}
		rows.others = append(rows.others, other)
		// On memcached alone, an entry is judged only by what was known before its load.
		if other.isPrimary() && !env.Coordinator.MemcachedAlone() {
			rows.primary = other
		}
	}
	if key.isPrimary() {
		rows.primary = key
	}
	return Source[T, K]{
		Kind: OfRows, Name: key.Table() + "." + key.field.DBName, Identity: key.model.Table + " by " + key.field.DBName,
		Column: key, MaxBatch: maxIn, Query: rowQuery[T, K]{key, secret}.load,
		purges: depend.Purges(key.Table()), rows: rows,
	}
}

// byPrimary reports whether the entries know their rows' primary keys.
func (k *rowKeys) byPrimary() bool { return k.primary != nil }

// needs returns what writers must publish for every entry. Queried is the tables where any write matters.
func (k *rowKeys) needs(queried []string) []depend.Need {
	needs := []depend.Need{k.key.need(depend.GiveKeys)}
	switch k.primary {
	case nil:
		needs = append(needs, k.key.need(depend.GiveValues))
	case k.key:
	default:
		needs = append(needs, k.primary.need(depend.GiveKeys))
	}
	return append(needs, depend.Reporting(queried...)...)
}

// watchRows is the part of reader.watch that is for a source of rows.
func (rd *reader[V, K]) watchRows(watched *readpath.Load, require readset.Require) (conclude func() dependenciesOf[V]) {
	src, keys := &rd.source, rd.source.rows
	watched.Key, watched.HasDependsOn = keys.key.key(), len(src.Queried) > 0
	needs := keys.needs(src.Queried)
	stamps := require(needs)
	met := make([]depend.MetNeed, len(needs))
	for i, need := range needs {
		met[i] = depend.MetNeed{Need: need, Stamp: stamps[i]}
	}
	return func() dependenciesOf[V] {
		if slices.Contains(stamps, 0) { // some need was not met, so a write could go unseen
			return nil
		}
		var queried []depend.Dependency
		for _, table := range src.Queried {
			anyWrite := depend.On(table, depend.ReadingAll(), depend.InTable(table), depend.EveryQuery(table))
			queried = append(queried, anyWrite)
		}
		use := readset.RowUse{Table: keys.key.Table(), Readings: watched.Readings(), Ignored: rd.policy.Ignored}
		found := use.Found()
		missing := sync.OnceValue(func() []depend.Aspect { return keys.missingAspects(use, require) })
		return func(_ int, text string, start depend.Start, answer *Loaded[V]) depend.Set {
			var onRow []depend.Dependency
			if errors.Is(answer.Err, gorm.ErrRecordNotFound) {
				onRow = append(onRow, keys.key.appearing(text, missing()))
			} else {
				onRow = keys.ofRow(use, found, text, &answer.Value)
			}
			return depend.Set{Start: start, Needs: met, Dependencies: slices.Concat(queried, rd.purgesOf(text), onRow)}
		}
	}
}

// missingAspects returns the aspects that a null marker depends on: those whose change can make a row appear under
// its key. It also asks writers to learn the keys of the rows in which those aspects change.
func (k *rowKeys) missingAspects(use readset.RowUse, require readset.Require) []depend.Aspect {
	if k.primary == k.key && len(use.Ignored) == 0 { // writers learn primary keys in any case
		return depend.ReadingAll()
	}
	aspects, columns := use.Missing()
	var hints []depend.Need
	for _, name := range columns {
		if k.primary != k.key && !strings.EqualFold(name, k.key.field.DBName) {
			hints = append(hints, depend.Need{Role: depend.Decides, Table: use.Table, Column: name})
		}
	}
	require(hints)
	return aspects
}

// ofRow returns the dependencies of a row that was found under a key. Row is a pointer to the model.
func (k *rowKeys) ofRow(use readset.RowUse, aspects []depend.Aspect, text string, row any) []depend.Dependency {
	table := use.Table
	rows := k.key.orUnknown(text)
	// Invalidate names one column's values, and says that the rows' other values are unknown.
	named := depend.On(depend.Purges(table), depend.ReadingAll(), rows[:2]...)
	if k.primary != nil && k.primary != k.key { // the whole table, unless the loop below finds the row's primary key
		rows = []depend.Rows{depend.InTable(table)}
	}
	for _, other := range k.others {
		stored, exists := other.in(use.Schema())
		if !exists || stored.Unkeyable {
			continue
		}
		value := other.textIn(row)
		named.Domains = append(named.Domains, other.orUnknown(value)[:2])
		if other == k.primary && value != "" && value != "0" { // a zero value may stand for NULL
			rows = other.orUnknown(value)
		}
	}
	return []depend.Dependency{depend.On(table, aspects, rows...), named}
}
