package rowdiff

import (
	"context"
	"slices"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// readOld reads the rows that the statement is about to change. It does so only where the lock that keeps them as
// they are is exactly the lock that the statement would take first. Taking that lock a moment earlier makes no
// difference to anyone.
func (d *Diff) readOld(ctx context.Context) error {
	switch d.dialect {
	case sqlscan.SQLite:
		return d.readOldUnderWriteLock(ctx)
	case sqlscan.MySQL:
		return d.readOldByUniqueKey(ctx)
	}
	// PostgreSQL has no such lock: it chooses the strength of a row's lock by which values turn out to change.
	return nil
}

// readOldUnderWriteLock is readOld for SQLite, which has one lock for all writers. If the SELECT fails or finds too
// many rows, the old values stay unknown.
func (d *Diff) readOldUnderWriteLock(ctx context.Context) error {
	f, ok := d.rowsAboutToChange()
	if !ok {
		return nil
	}
	locked, err := TakeWriteLock(ctx, d.tx.Conn, d.plain)
	if !locked {
		return err
	}
	rows, err := d.tx.query(ctx, d.selectSQL(f, invalidate.MaxKeys), f.args...)
	if err == nil && len(rows) <= invalidate.MaxKeys {
		d.old.add(d.table.Columns, rows)
	}
	return nil
}

// TakeWriteLock takes SQLite's write lock for a statement that is about to run, so that its transaction may read
// first. A transaction that has read without the lock fails at once when it meets another writer, whereas the
// statement alone would have waited. The error is a timeout that the statement would have met too. After any other
// failure, locked is false and the error is nil.
func TakeWriteLock(ctx context.Context, conn gorm.ConnPool, plain *sqlscan.Plain) (locked bool, err error) {
	_, err = conn.ExecContext(ctx, "DELETE FROM "+plain.TableSQL+" WHERE 0")
	if err != nil && !dbschema.IsBusy(err) {
		return false, nil
	}
	return err == nil, err
}

// rowsAboutToChange returns a way to find the rows whose old values are needed. It reports false if none are
// needed, or if there is no way.
func (d *Diff) rowsAboutToChange() (finder, bool) {
	switch {
	case d.inserts():
		if !slices.ContainsFunc(d.table.Columns, d.overwrites) {
			return finder{}, false
		}
		return d.conflictingOn(d.plain.Target, d.allInserted())
	case !d.NeedsRows():
		return finder{}, false
	case d.plain.Where.Repeatable():
		where, args := d.plain.Where.SQL()
		return finder{where: where, args: args}, true
	}
	return d.byKeptKey()
}

// readOldByUniqueKey is readOld for MySQL. When the condition gives a unique key one value, the statement goes
// straight to that one row, and so can a locking SELECT. With several values, or any other condition, the plans of
// the two may differ.
func (d *Diff) readOldByUniqueKey(ctx context.Context) error {
	if d.inserts() || !d.NeedsRows() || d.readBackTellsAll() || !d.plain.Where.Repeatable() {
		return nil
	}
	key, index, value := d.pinnedRow()
	if index == "" {
		return nil
	}
	// Under READ COMMITTED the statement lets go of a row that fails the rest of
	// the condition. A select does so only if it reads the key as a range, so the
	// equality is hidden from the optimizer.
	where, args := d.plain.Where.SQL()
	keySQL := d.qualified(key.Name)
	query := "SELECT " + d.columnsSQL(unwrapped) + " FROM " + d.plain.TableSQL +
		" FORCE INDEX (" + d.stmt.Quote(index) + ")" +
		" WHERE " + keySQL + " >= ? AND " + keySQL + " <= ? AND IF(" + where + ", 1, 0) LIMIT 2 FOR UPDATE"
	rows, err := d.tx.query(ctx, query, append([]any{value, value}, args...)...)
	if err != nil && !mysqlRefusedText(err) {
		return err // after a deadlock the transaction is gone, and the statement would run outside it
	}
	if len(rows) == 1 { // with no row to lock, another transaction may yet insert one
		d.old.add(d.table.Columns, rows)
	}
	return nil
}

// pinnedRow returns a unique column to which the condition gives one value, the name of its index, and that value.
// The name is "" if there is no such column.
func (d *Diff) pinnedRow() (key fleet.Column, index string, value any) {
	for _, c := range d.table.Columns {
		values, ok := d.bound(c)
		if !ok || len(values) != 1 || !c.Identifies() {
			continue
		}
		if c.Primary {
			return c, "PRIMARY", values[0].Arg
		}
		// Under a tenant, a cached column may be only a part of its unique index.
		for _, ix := range d.tx.uniqueIndexes(d.plain) {
			if !ix.partial && slices.Equal(ix.columns, []string{c.Lower()}) {
				key, index, value = c, ix.name, values[0].Arg
			}
		}
	}
	return key, index, value
}

// oldCovers reports whether at least as many old rows are known as the statement has changed. If not, some were
// missed.
func (d *Diff) oldCovers(n count) bool {
	for _, values := range d.old {
		if int64(len(values)) < n.atLeast {
			return false
		}
	}
	return true
}
