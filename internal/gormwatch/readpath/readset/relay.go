package readset

import (
	"cmp"
	"database/sql"
	"database/sql/driver"
	"io"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/colkey"
)

// relay passes rows on to the loader unchanged, and gives each watched column its values on the way.
//
// The loader's result may not keep its rows' keys, and a *sql.Rows has no place for a listener. So a relay reads
// the real *sql.Rows, and acts as the driver.Rows of a second one, which the loader gets.
type relay struct {
	from    *sql.Rows
	names   []string
	types   func() ([]*sql.ColumnType, error)
	watched map[*resultColumn]int // the index of each in a row
	row     []any
	into    []any // pointers to row
}

// Relay returns from as a driver.Rows, from which a replay.Player can make a *sql.Row or new *sql.Rows.
func Relay(from *sql.Rows) driver.Rows { return watch(from, nil) }

// TimedRelay is like Relay, and adds to spent the nanoseconds that each row takes to arrive.
func TimedRelay(from *sql.Rows, spent *atomic.Int64) driver.Rows {
	return timed{watch(from, nil), spent}
}

type timed struct {
	*relay
	spent *atomic.Int64
}

func (t timed) Next(dest []driver.Value) error {
	began := time.Now()
	err := t.relay.Next(dest)
	t.spent.Add(int64(time.Since(began)))
	return err
}

// watch returns a relay of from that collects the values of the given columns.
func watch(from *sql.Rows, columns []*resultColumn) *relay {
	names, _ := from.Columns() // Next meets the same error
	r := &relay{
		from:    from,
		names:   names,
		types:   sync.OnceValues(from.ColumnTypes),
		watched: map[*resultColumn]int{},
		row:     make([]any, len(names)),
	}
	for i := range r.row {
		r.into = append(r.into, &r.row[i])
	}
	for _, c := range columns {
		if at := c.find(names); at >= 0 {
			r.watched[c] = at
		}
	}
	return r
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
