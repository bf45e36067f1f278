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
// What none of these can tell is recorded for the whole column. That is what this
// package gives up: some writes invalidate more than they changed.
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

// Diff follows one statement. Call Before, run the statement, through Exec if
// its rows are not wanted, and call After. Or call only FromSQL or FromSelect.
type Diff struct {
	plain   *sqlscan.Plain
	write   invalidate.Write
	table   *fleet.Table   // less the spared columns
	spared  []fleet.Column // whose values are not worth asking for
	dialect sqlscan.Dialect
	stmt    *gorm.Statement
	tx      *Tx // nil if the database cannot be asked

	// The values of the changed rows before and after the statement, as far as
	// they have been learnt. They may include rows that did not change.
	old, new columnValues
	// inModel is the values in the model before an insert.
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
	exact   bool
}

// New returns the Diff of a statement on a cached table, which is part of stmt.
func New(plain *sqlscan.Plain, table *fleet.Table, dialect sqlscan.Dialect, stmt *gorm.Statement) *Diff {
	d := &Diff{plain: plain, table: table, dialect: dialect, stmt: stmt, old: columnValues{}, new: columnValues{}, inModel: columnValues{}}
	d.dropIdleAssignments()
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

// NeedsRows reports whether the SQL alone leaves some cached column's values open.
func (d *Diff) NeedsRows() bool {
	return slices.ContainsFunc(d.table.Columns, func(c fleet.Column) bool {
		if d.inserts() {
			return d.plain.Verb == sqlscan.Upsert || d.inserted(c).open > 0
		}
		return d.lacksOld(c) || d.lacksNew(c)
	})
}

// FromSQL returns the change as far as the SQL alone tells it.
func (d *Diff) FromSQL() *invalidate.ChangeSet {
	d.record(nil, count{atLeast: 1})
	return &d.set
}

// Expected is FromSQL for a statement that will be followed all the same.
func (d *Diff) Expected() *invalidate.ChangeSet {
	ahead := *d
	ahead.write.Assigned = slices.Clone(d.write.Assigned)
	return ahead.FromSQL()
}

// FromSelect returns the change of an update or a delete whose rows are those of a FROM
// clause on conn, as they were before it. It also reports whether there are any.
func (d *Diff) FromSelect(ctx context.Context, conn gorm.ConnPool, from string, args []any) (*invalidate.ChangeSet, bool, error) {
	query := "SELECT " + cmp.Or(d.columnsSQL(asItIs), "1") + " FROM " + from + " LIMIT " + strconv.Itoa(invalidate.MaxKeys+1)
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

// After returns the change, and the read-backs that must be Run or Widened to
// complete it. It never fails the statement.
func (d *Diff) After(o Outcome) (*invalidate.ChangeSet, []*ReadBack) {
	if n := d.count(o); !n.exact || n.atLeast > 0 {
		d.record(&o, n)
	}
	return &d.set, d.readBacks
}

func (d *Diff) record(o *Outcome, n count) {
	if d.inserts() {
		d.recordInsert(o, n)
	} else {
		d.recordUpdateOrDelete(n)
	}
	d.set.Touch(d.write)
}

// count judges the driver's count, which is often not the number of rows changed.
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
