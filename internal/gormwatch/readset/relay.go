package readset

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"io"
	"reflect"
	"sync"

	"github.com/ginshield/ginshield/internal/cache/colkey"
)

// relay passes rows on to the loader unchanged, and shows some columns their values on the way.
//
// The loader's result may not keep its rows' keys, and *sql.Rows has no place for a
// listener. Only a driver can make one. So relay is a driver, for a single query.
type relay struct {
	from    *sql.Rows
	names   []string
	types   func() ([]*sql.ColumnType, error)
	watched map[*resultColumn]int // their places
	row     []any
	into    []any // pointers to row
}

// watch returns rows that stand in for from.
func watch(ctx context.Context, from *sql.Rows, columns []*resultColumn) (*sql.Rows, error) {
	names, err := from.Columns()
	if err != nil {
		return from, nil //nolint:nilerr // the loader meets the same error
	}
	r := &relay{from: from, names: names, types: sync.OnceValues(from.ColumnTypes), watched: map[*resultColumn]int{}, row: make([]any, len(names))}
	for i := range r.row {
		r.into = append(r.into, &r.row[i])
	}
	for _, c := range columns {
		if at := c.find(names); at >= 0 {
			r.watched[c] = at
		}
	}
	db := sql.OpenDB(relayConn{r})
	defer db.Close() // rows that are open stay so
	rows, err := db.QueryContext(ctx, "")
	if err != nil {
		return nil, errors.Join(err, from.Close())
	}
	return rows, nil
}

func (r *relay) Columns() []string { return r.names }

func (r *relay) Close() error { return r.from.Close() }

func (r *relay) Next(dest []driver.Value) error {
	if !r.from.Next() {
		return cmp.Or(r.from.Err(), io.EOF)
	}
	if err := r.from.Scan(r.into...); err != nil {
		return err
	}
	for i, value := range r.row {
		dest[i] = value
	}
	for c, at := range r.watched {
		c.add(colkey.Exact(r.row[at]))
	}
	return nil
}

func (r *relay) typeOf(i int) *sql.ColumnType {
	if types, err := r.types(); err == nil {
		return types[i]
	}
	return new(sql.ColumnType)
}

func (r *relay) ColumnTypeScanType(i int) reflect.Type { return r.typeOf(i).ScanType() }

func (r *relay) ColumnTypeDatabaseTypeName(i int) string { return r.typeOf(i).DatabaseTypeName() }

func (r *relay) ColumnTypeLength(i int) (length int64, ok bool) { return r.typeOf(i).Length() }

func (r *relay) ColumnTypeNullable(i int) (nullable, ok bool) { return r.typeOf(i).Nullable() }

func (r *relay) ColumnTypePrecisionScale(i int) (precision, scale int64, ok bool) {
	return r.typeOf(i).DecimalSize()
}

// relayConn is the connector and the connection that database/sql wants on the way to rows.
type relayConn struct{ rows *relay }

func (c relayConn) Connect(context.Context) (driver.Conn, error) { return c, nil }

func (c relayConn) QueryContext(context.Context, string, []driver.NamedValue) (driver.Rows, error) {
	return c.rows, nil
}

func (relayConn) Driver() driver.Driver { return nil }

func (relayConn) Prepare(string) (driver.Stmt, error) { return nil, errors.ErrUnsupported }

func (relayConn) Begin() (driver.Tx, error) { return nil, errors.ErrUnsupported }

func (relayConn) Close() error { return nil }
