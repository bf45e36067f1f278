package rowdiff

import (
	"slices"
	"strconv"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// finder is a condition that a statement's rows meet. Other rows may meet it too.
type finder struct {
	where   string
	args    []any
	columns []string // that it tests, in lower case
}

// and narrows a finder to the rows whose column has one of the values.
func (d *Diff) and(f finder, column string, values []any) finder {
	marks := make([]string, len(values))
	for i := range marks {
		marks[i] = d.dialect.Placeholder(len(f.args) + i + 1)
	}
	if f.where != "" {
		f.where += " AND "
	}
	f.where += d.qualified(column) + " IN (" + strings.Join(marks, ",") + ")"
	f.args, f.columns = append(f.args, values...), append(f.columns, strings.ToLower(column))
	return f
}

// qualified names a column with its table, because SQLite reads an unknown
// quoted name as a string.
func (d *Diff) qualified(column string) string { return d.plain.TableSQL + "." + d.stmt.Quote(column) }

func (d *Diff) columnsSQL() string {
	names := make([]string, len(d.table.Columns))
	for i, c := range d.table.Columns {
		names[i] = d.qualified(c.Name)
	}
	return strings.Join(names, ", ")
}

// selectSQL selects the cached columns of one row more than most.
func (d *Diff) selectSQL(f finder, most int) string {
	if d.dialect == sqlscan.Postgres {
		f.where = "(" + f.where + ") AND " + postgresNotSerializable
	}
	return "SELECT " + d.columnsSQL() + " FROM " + d.plain.TableSQL + " WHERE " + f.where + " LIMIT " + strconv.Itoa(most+1)
}

// ReadBack is a plain SELECT of rows that a statement has written. A transaction
// sees its own writes, and no other can change those rows before it commits, so
// the select needs no lock to be right. If it fails, or finds fewer rows than
// were written, its columns are recorded as unknown.
type ReadBack struct {
	table   *cluster.Table
	changed []cluster.Column // whose values are keys to invalidate
	added   []cluster.Column // whose values may be new, too
	finders []finder
	queries []string // one for each finder
	atLeast int64
	most    int
}

// readBack plans r, or widens it at once if it cannot be run.
func (d *Diff) readBack(r ReadBack) {
	r.table, r.most = d.table, invalidate.MaxKeys+len(d.plain.Rows)
	if d.tx == nil || !d.tx.canReadBack() || len(r.finders) == 0 || r.atLeast > int64(r.most) {
		r.Widen(&d.set)
		return
	}
	for _, f := range r.finders {
		r.queries = append(r.queries, d.selectSQL(f, r.most))
	}
	d.readBacks = append(d.readBacks, &r)
}

// Run reads the rows in tx, and records their keys. It leaves tx as it was.
func (r *ReadBack) Run(tx Tx, set *invalidate.ChangeSet) {
	values, found := columnValues{}, int64(0)
	for i, query := range r.queries {
		rows, ok := tx.try(query, r.finders[i].args...)
		if !ok || len(rows) > r.most {
			r.Widen(set)
			return
		}
		values.add(r.table.Columns, rows)
		found += int64(len(rows))
	}
	if found < r.atLeast {
		clear(values)
	}
	r.record(values, set)
}

// Widen records the change without reading the rows.
func (r *ReadBack) Widen(set *invalidate.ChangeSet) { r.record(nil, set) }

func (r *ReadBack) record(values columnValues, set *invalidate.ChangeSet) {
	for _, c := range r.changed {
		if texts, ok := values.texts(c); ok {
			set.Changed(r.table, c, texts...)
		} else {
			set.ChangedUnknown(r.table, c)
		}
	}
	for _, c := range r.added {
		if texts, ok := values.texts(c); ok {
			set.Added(r.table, c, texts...)
		} else {
			set.AddedUnknown(r.table, c)
		}
	}
}

// SpoiledBy reports whether a later statement may move the rows out of the select's sight.
func (r *ReadBack) SpoiledBy(later *sqlscan.Plain) bool {
	return later.Table == r.table.Name && slices.ContainsFunc(r.finders, func(f finder) bool {
		return slices.ContainsFunc(f.columns, func(column string) bool { _, assigned := later.Set[column]; return assigned })
	})
}
