// Package rowdiff works out which cached keys one INSERT, UPDATE or DELETE
// changes, without making that statement wait, deadlock or fail.
//
// The SQL itself often tells: "WHERE id = 7" names the id. It does not tell the
// SKU of row 7, or the rows of "WHERE stock < 3", so those must be learnt from
// the database. The obvious way, SELECT ... FOR UPDATE before the statement,
// deadlocks. Its plan may differ from the statement's:
//
//  1. T1's select walks a secondary index, and locks rows 9 and then 2.
//  2. T2's update walks the primary key, and locks row 2.
//  3. Each waits for the other, where two plain updates would have queued.
//
// Or its lock may be weaker than the statement's, and must be upgraded later. So
// rows are learnt only in ways that take no lock of their own:
//
//   - A read-back is a plain SELECT after the statement, which has locked the
//     rows that it changed. It gives every value that the statement kept or
//     wrote. See readback.go.
//   - A RETURNING clause on the statement itself gives deleted rows, and on
//     PostgreSQL overwritten values and generated ids. See returning.go.
//   - A read beforehand is used only under the very lock that the statement
//     takes first: SQLite's write lock, or one row by a unique key on MySQL. See
//     before.go.
//
// What none of these can tell is widened: it is recorded as a change to unknown
// values of the whole column. That is what this package gives up: some writes
// invalidate more than they changed.
//
// A column is widened in these cases:
//   - On SQLite, if the condition names no key and cannot be repeated, because it has a subquery or a function that is
//     not known to be deterministic.
//   - On PostgreSQL, after an upsert that assigns it, or a statement with a RETURNING of its own. Also after an update
//     that assigns it, if that waited for another writer, ran in a nested or serializable transaction, or is on a
//     partitioned table, where a SELECT could lock other partitions.
//   - On MySQL and MariaDB, unless the statement names one row by a unique key: after an upsert or an update that
//     assigns it, an update whose rows its condition no longer finds, an update in a serializable or untracked
//     transaction, and on MySQL a delete.
//
// A cached column is one whose values writers must publish. Start at Diff, in this
// file, and go on to update.go, insert.go or upsert.go.
package rowdiff

import (
	"cmp"
	"context"
	"database/sql"
	"maps"
	"slices"
	"strconv"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Diff finds the keys that one statement changes. To follow the statement in its transaction, call Before, run the
// statement, and call After. If the caller does not want the statement's rows, run it through Exec. Where the
// statement cannot be followed, call only FromSQL or FromSelect.
type Diff struct {
	plain   *sqlscan.Plain
	write   invalidate.Write
	table   *fleet.Table   // the cached columns, without the spared ones
	spared  []fleet.Column // cached columns whose values are not worth a query; see spareColumns
	dialect sqlscan.Dialect
	stmt    *gorm.Statement
	tx      *Tx // nil if the database cannot be asked

	// The values of the changed rows before and after the statement, as far as
	// they have been learnt. They may include rows that did not change.
	old, new columnValues
	// inModel holds the values that GORM's model had before an insert, to tell them from those that the database
	// hands back.
	inModel columnValues

	set       invalidate.ChangeSet
	readBacks []*ReadBack
}

// Outcome is what GORM made of a statement that succeeded.
type Outcome struct {
	RowsAffected int64
	Result       sql.Result // nil if the statement was sent as a query
}

// count is what is known of the number of rows that a statement changed.
type count struct {
	atLeast int64
	exact   bool // atLeast is the number itself
}

// New returns the Diff of a statement on a cached table. Stmt is the GORM statement that sends it, which gives the
// quoting of names and the model of an insert.
func New(plain *sqlscan.Plain, table *fleet.Table, dialect sqlscan.Dialect, stmt *gorm.Statement) *Diff {
	d := &Diff{
		plain:   plain,
		table:   table,
		dialect: dialect,
		stmt:    stmt,
		old:     columnValues{},
		new:     columnValues{},
		inModel: columnValues{},
	}
	d.dropNoOpAssignments()
	d.write = invalidate.Write{Table: table, Assigned: slices.Sorted(maps.Keys(d.plain.Set))}
	switch plain.Verb {
	case sqlscan.Update:
		d.write.Effect = invalidate.Updates
		d.spareColumns()
	case sqlscan.Delete:
		d.write.Effect = invalidate.Deletes
	}
	return d
}

func (d *Diff) inserts() bool {
	return d.plain.Verb == sqlscan.Insert || d.plain.Verb == sqlscan.Upsert
}

// NeedsRows reports whether the database must be asked, because the SQL does not show all the values of some cached
// column.
func (d *Diff) NeedsRows() bool {
	return slices.ContainsFunc(d.table.Columns, func(c fleet.Column) bool {
		if d.inserts() {
			return d.plain.Verb == sqlscan.Upsert || d.insertionOf(c).open > 0
		}
		return d.lacksOld(c) || d.lacksNew(c)
	})
}

// FromSQL returns the change as far as the SQL alone tells it.
func (d *Diff) FromSQL() *invalidate.ChangeSet {
	d.record(nil, count{atLeast: 1})
	return &d.set
}

// Expected returns what FromSQL would, but leaves the Diff as it is, so that the statement can still be followed.
func (d *Diff) Expected() *invalidate.ChangeSet {
	ahead := *d
	ahead.write.Assigned = slices.Clone(d.write.Assigned)
	return ahead.FromSQL()
}

// FromSelect returns the change of an update or a delete whose rows are those that a FROM clause selects. Conn must
// see the rows as they were before the statement. FromSelect also reports whether there are any such rows.
func (d *Diff) FromSelect(
	ctx context.Context, conn gorm.ConnPool, from string, args []any,
) (*invalidate.ChangeSet, bool, error) {
	columns := cmp.Or(d.columnsSQL(unwrapped), "1")
	query := "SELECT " + columns + " FROM " + from + " LIMIT " + strconv.Itoa(invalidate.MaxKeys+1)
	rows, err := Tx{Conn: conn}.query(ctx, query, args...)
	if len(rows) == 0 {
		return &d.set, false, err
	}
	if len(rows) <= invalidate.MaxKeys {
		d.old.add(d.table.Columns, rows)
	}
	return d.FromSQL(), true, err
}

// Before readies the Diff for a statement that is about to run in tx. An error
// is one that the statement would have met, such as a lock timeout.
func (d *Diff) Before(ctx context.Context, tx Tx) error {
	d.tx = &tx
	if d.inserts() {
		for _, c := range d.table.Columns {
			d.inModel[c.Name] = modelValues(d.stmt, c.Name)
		}
	}
	return d.readOld(ctx)
}

// After returns the change of a statement that has succeeded, and the read-backs that complete the change. The
// caller must call Run or Widen on each of those. After never fails the statement.
func (d *Diff) After(o Outcome) (*invalidate.ChangeSet, []*ReadBack) {
	if n := d.count(o); !n.exact || n.atLeast > 0 {
		d.record(&o, n)
	}
	return &d.set, d.readBacks
}

// record adds the statement's change to d.set. The Outcome is nil if the statement has not run.
func (d *Diff) record(o *Outcome, n count) {
	if d.inserts() {
		d.recordInsert(o, n)
	} else {
		d.recordUpdateOrDelete(n)
	}
	d.set.Touch(d.write)
}

// count works out how many rows have changed from the driver's count, which often is not that number.
func (d *Diff) count(o Outcome) count {
	asQuery := o.Result == nil
	switch {
	case asQuery != d.plain.Returns:
		// A query without RETURNING has no rows to count. An Exec drops the rows of
		// RETURNING, and some drivers then report 0, or the last statement's count.
		return count{atLeast: 1}
	case o.RowsAffected > 0:
		return count{atLeast: o.RowsAffected, exact: !asQuery} // GORM may not scan every row
	case d.tx.redirects():
		clear(d.old)
		clear(d.new)
		return count{atLeast: 1}
	}
	return count{exact: true}
}
