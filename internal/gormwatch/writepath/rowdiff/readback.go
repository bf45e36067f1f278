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
	columns []string // the columns that the condition tests, in lower case
	tuples  int      // how many sets of values the condition lists, if it is an IN
}

// in returns the condition "(columns) IN (tuples)". Values has one list for each column, and all lists have the
// same length.
func (d *Diff) in(columns []string, values ...[]any) finder {
	f := finder{tuples: len(values[0])}
	names, tuples := make([]string, len(columns)), make([]string, f.tuples)
	for i, column := range columns {
		names[i] = d.qualified(column)
		f.columns = append(f.columns, strings.ToLower(column))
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

// columnsSQL returns the cached columns as a select list. Wrap turns each qualified name into its expression.
func (d *Diff) columnsSQL(wrap func(string) string) string {
	names := make([]string, len(d.table.Columns))
	for i, c := range d.table.Columns {
		names[i] = wrap(d.qualified(c.Name))
	}
	return strings.Join(names, ", ")
}

func unwrapped(column string) string { return column }

// selectSQL returns a SELECT of the cached columns in the rows that f finds. Its limit is most+1, so that the
// caller can tell when there are more than most rows.
func (d *Diff) selectSQL(f finder, most int) string {
	if d.dialect == sqlscan.Postgres {
		f.where = "(" + f.where + ") AND " + postgresNotSerializable
	}
	return "SELECT " + d.columnsSQL(unwrapped) + " FROM " + d.plain.TableSQL +
		" WHERE " + f.where + " LIMIT " + strconv.Itoa(most+1)
}

// ReadBack is a plain SELECT of rows that a statement has written. A transaction
// sees its own writes, and no other can change those rows before it commits, so
// the select needs no lock to be right. If it fails, or finds fewer rows than
// were written, its columns are recorded as unknown.
type ReadBack struct {
	write   invalidate.Write
	columns []fleet.Column // the columns that are selected
	changed []fleet.Column // those whose values are keys to invalidate
	added   []fleet.Column // those whose values may also be new keys, which filters must learn
	finders []finder
	queries []string // one for each finder
	atLeast int64    // the fewest rows that a complete result has
	most    int      // the most rows that one query may find
}

// readBack completes r and adds it to the read-backs that After returns. If r cannot be run, it is widened at once.
func (d *Diff) readBack(r ReadBack) {
	r.write = d.write
	r.columns = d.table.Columns
	r.most = invalidate.MaxKeys + len(d.plain.Rows)
	if d.tx == nil || !d.tx.canReadBack() || len(r.finders) == 0 || r.atLeast > int64(r.most) {
		r.Widen(&d.set)
		return
	}
	for i, f := range r.finders {
		if d.tx.ReadsBackAtCommit() { // the program may have changed its arguments by then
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

// Run reads the rows in tx, and records their keys in set. It leaves tx usable even if the SELECT fails.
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

// Widen records in set that the read-back's columns have changed in unknown values. It reads no rows.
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

// SpoiledBy reports whether a later statement assigns a column by which the read-back finds its rows, so that it
// might miss them.
func (r *ReadBack) SpoiledBy(later *sqlscan.Plain) bool {
	isAssigned := func(column string) bool {
		_, assigned := later.Set[column]
		return assigned
	}
	return later.Table == r.write.Table.Name && slices.ContainsFunc(r.finders, func(f finder) bool {
		return slices.ContainsFunc(f.columns, isAssigned)
	})
}
