package rowdiff

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// finder is a condition that a statement's rows meet. Other rows may meet it too.
type finder struct {
	where   string
	args    []any
	columns []string // that it tests, in lower case
	tuples  int      // the sets of values that it lists, if it is an IN
}

// in finds the rows whose columns have one of some sets of values. Values has a
// list for each column, all of one length.
func (d *Diff) in(columns []string, values ...[]any) finder {
	f := finder{tuples: len(values[0])}
	names, tuples := make([]string, len(columns)), make([]string, f.tuples)
	for i, column := range columns {
		names[i], f.columns = d.qualified(column), append(f.columns, strings.ToLower(column))
	}
	for row := range tuples {
		marks := make([]string, len(columns))
		for i := range columns {
			f.args = append(f.args, values[i][row])
			marks[i] = d.dialect.Placeholder(len(f.args))
		}
		tuples[row] = tuple(marks)
	}
	f.where = tuple(names) + " IN (" + strings.Join(tuples, ",") + ")"
	return f
}

func tuple(parts []string) string {
	if len(parts) == 1 {
		return parts[0]
	}
	return "(" + strings.Join(parts, ",") + ")"
}

// qualified names a column with its table, because SQLite reads an unknown
// quoted name as a string.
func (d *Diff) qualified(column string) string { return d.plain.TableSQL + "." + d.stmt.Quote(column) }

// columnsSQL lists the cached columns, each as wrap makes it.
func (d *Diff) columnsSQL(wrap func(string) string) string {
	names := make([]string, len(d.table.Columns))
	for i, c := range d.table.Columns {
		names[i] = wrap(d.qualified(c.Name))
	}
	return strings.Join(names, ", ")
}

func asItIs(column string) string { return column }

// selectSQL selects the cached columns of one row more than most.
func (d *Diff) selectSQL(f finder, most int) string {
	if d.dialect == sqlscan.Postgres {
		f.where = "(" + f.where + ") AND " + postgresNotSerializable
	}
	return "SELECT " + d.columnsSQL(asItIs) + " FROM " + d.plain.TableSQL + " WHERE " + f.where + " LIMIT " + strconv.Itoa(most+1)
}

// ReadBack is a plain SELECT of rows that a statement has written. A transaction
// sees its own writes, and no other can change those rows before it commits, so
// the select needs no lock to be right. If it fails, or finds fewer rows than
// were written, its columns are recorded as unknown.
type ReadBack struct {
	write   invalidate.Write
	columns []fleet.Column // that it selects
	changed []fleet.Column // whose values are keys to invalidate
	added   []fleet.Column // whose values may be new, too
	finders []finder
	queries []string // one for each finder
	atLeast int64
	most    int
}

// readBack plans r, or widens it at once if it cannot be run.
func (d *Diff) readBack(r ReadBack) {
	r.write, r.columns, r.most = d.write, d.table.Columns, invalidate.MaxKeys+len(d.plain.Rows)
	if d.tx == nil || !d.tx.canReadBack() || len(r.finders) == 0 || r.atLeast > int64(r.most) {
		r.Widen(&d.set)
		return
	}
	for i, f := range r.finders {
		if d.tx.ReadsBackAtCommit() {
			var copied bool
			r.finders[i].args, copied = copyArgs(f.args)
			if !copied {
				r.Widen(&d.set)
				return
			}
		}
		r.queries = append(r.queries, d.selectSQL(f, r.most))
	}
	d.readBacks = append(d.readBacks, &r)
}

// Run reads the rows in tx, and records their keys. It leaves tx as it was.
func (r *ReadBack) Run(tx Tx, set *invalidate.ChangeSet) {
	values, found := columnValues{}, map[string]bool{}
	for i, query := range r.queries {
		rows, ok := tx.try(query, r.finders[i].args...)
		if !ok || len(rows) > r.most {
			r.Widen(set)
			return
		}
		values.add(r.columns, rows)
		for _, row := range rows { // two finders may find one row
			found[fmt.Sprint(row)] = true
		}
	}
	if int64(len(found)) < r.atLeast {
		clear(values)
	}
	r.record(values, set)
}

// Widen records the change without reading the rows.
func (r *ReadBack) Widen(set *invalidate.ChangeSet) { r.record(nil, set) }

func (r *ReadBack) record(values columnValues, set *invalidate.ChangeSet) {
	for _, c := range r.changed {
		if texts, ok := values.texts(c); ok {
			set.Changed(r.write, c, texts...)
		} else {
			set.ChangedUnknown(r.write, c)
		}
	}
	for _, c := range r.added {
		if texts, ok := values.texts(c); ok {
			set.Added(r.write, c, texts...)
		} else {
			set.AddedUnknown(r.write, c)
		}
	}
}

// SpoiledBy reports whether a later statement may move the rows out of the select's sight.
func (r *ReadBack) SpoiledBy(later *sqlscan.Plain) bool {
	return later.Table == r.write.Table.Name && slices.ContainsFunc(r.finders, func(f finder) bool {
		return slices.ContainsFunc(f.columns, func(column string) bool { _, assigned := later.Set[column]; return assigned })
	})
}
