package rowdiff

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Exec runs the statement on conn. Where a read-back cannot tell its rows, it
// adds a RETURNING clause, which names exactly the rows changed and locks
// nothing more. The caller sees only the count, as it would without the clause.
func (d *Diff) Exec(ctx context.Context, conn gorm.ConnPool, query string, args []any) (sql.Result, error) {
	if d.wantsReturning() {
		result, ran, err := d.execReturning(ctx, conn, args)
		if ran {
			return result, err
		}
	}
	return conn.ExecContext(ctx, query, args...)
}

// wantsReturning reports whether a RETURNING clause is needed to learn the statement's rows, and can be added
// without changing what the statement does.
func (d *Diff) wantsReturning() bool {
	if d.plain.Returns || len(d.old) > 0 || !d.NeedsRows() {
		return false
	}
	if d.plain.Verb == sqlscan.Insert && d.dialect == sqlscan.Postgres { // which has no last insert id
		return !d.tx.redirects() && len(d.insertedRows(d.allInserted(), nil, count{})) == 0
	}
	// Under row-level security, a statement that reads a column is confined to the rows that it may select. If the
	// statement reads no column, the added clause would confine it to fewer rows than it was meant for.
	if len(d.plain.Where.Columns()) == 0 {
		return false
	}
	switch d.dialect {
	case sqlscan.Postgres:
		return !d.readBackTellsAll()
	case sqlscan.MySQL:
		return d.plain.Verb == sqlscan.Delete && d.tx.mysqlSettings().mariaDB
	}
	return false
}

// execReturning runs the statement with a RETURNING clause, and keeps the rows. Ran is false if the clause cannot
// be used, as when a cached column has been dropped. Nothing has run then, and the caller must send the statement
// as it was.
func (d *Diff) execReturning(
	ctx context.Context, conn gorm.ConnPool, args []any,
) (result sql.Result, ran bool, err error) {
	query, overwritten := d.withReturning()
	if d.dialect == sqlscan.Postgres {
		accepted, err := d.tx.postgresAccepts(ctx, query, args)
		if !accepted {
			return nil, err != nil, err
		}
		if d.inserts() && d.tx.postgresMayHideRows(d.plain) {
			return nil, false, nil
		}
	}
	rows, err := conn.QueryContext(ctx, query, args...)
	var kept [][]any
	var total int64
	if err == nil {
		kept, total, err = readRows(rows, invalidate.MaxKeys)
	}
	if err != nil {
		refused := d.dialect == sqlscan.MySQL && mysqlRefusedText(err)
		return nil, !refused, err
	}
	if total <= invalidate.MaxKeys {
		d.takeReturned(kept, overwritten)
	}
	return driver.RowsAffected(total), true, nil
}

// withReturning returns the statement with a RETURNING clause. The clause lists the cached columns, and then, on
// PostgreSQL, the old values of the overwritten columns; see oldValuesSQL.
func (d *Diff) withReturning() (query string, overwritten []fleet.Column) {
	if d.dialect != sqlscan.Postgres {
		return d.plain.SQL + " RETURNING " + d.columnsSQL(unwrapped), nil
	}
	overwritten, oldValues := d.oldValuesSQL()
	return d.plain.SQL + " RETURNING " + d.columnsSQL(postgresAsBytes) + oldValues, overwritten
}

// takeReturned stores the rows of that clause in d.new and d.old. It leaves out the old values of the overwritten
// columns unless they can be believed for every row.
func (d *Diff) takeReturned(rows [][]any, overwritten []fleet.Column) {
	d.new.add(d.table.Columns, rows)
	for _, c := range d.table.Columns {
		if !d.assigns(c) {
			d.old[c.Name] = d.new[c.Name]
		}
	}
	key, _ := d.versionKey()
	if len(overwritten) == 0 || len(rows) > 1 && !key.Primary {
		return
	}
	olds := make([][]any, len(rows))
	for i, row := range rows {
		if colkey.TextOf(row[len(row)-1]) != "1" {
			return
		}
		olds[i] = row[len(d.table.Columns):]
	}
	d.old.add(overwritten, olds)
}

// oldValuesSQL returns the key columns that a PostgreSQL update overwrites, and
// RETURNING expressions for their old values, followed by a count that is 1 if
// those can be believed.
//
// A subquery in RETURNING sees the row as it was when the statement began. That
// is not always what the statement overwrote:
//
//  1. The statement begins, sees SKU "a", and waits for another transaction.
//  2. That one renames the row to "b" and commits. A reader caches "b".
//  3. The statement overwrites "b", and the subquery says "a".
//
// A row version's xmax names the transaction that replaced it, so the subquery
// takes only a version that this transaction replaced.
func (d *Diff) oldValuesSQL() (overwritten []fleet.Column, expressions string) {
	key, ok := d.versionKey()
	if !ok || d.plain.Verb != sqlscan.Update || d.tx.partitioned() {
		return nil, ""
	}
	from := " FROM " + d.plain.TableSQL + " ginshield_old" +
		" WHERE ginshield_old." + d.stmt.Quote(key.Name) + " = " + d.qualified(key.Name) +
		" AND ginshield_old.xmax::text = (txid_current() % 4294967296)::text AND " + postgresNotSerializable
	var b strings.Builder
	for _, c := range d.table.Columns {
		if d.losesOld(c) {
			overwritten = append(overwritten, c)
			b.WriteString(", (SELECT " + postgresAsBytes("ginshield_old."+d.stmt.Quote(c.Name)) + from + " LIMIT 1)")
		}
	}
	if len(overwritten) == 0 {
		return nil, ""
	}
	return overwritten, b.String() + ", (SELECT count(*)" + from + ")"
}

// versionKey returns a column that links the old version of a row to the new one.
func (d *Diff) versionKey() (key fleet.Column, ok bool) {
	for _, c := range d.table.Columns {
		if _, bound := d.bound(c); c.Identifies() && !d.assigns(c) && (c.Primary || bound && !ok) {
			key, ok = c, true
		}
	}
	return key, ok
}
