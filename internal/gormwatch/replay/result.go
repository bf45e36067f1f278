package replay

import (
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/codec"
)

// These say why a result was not recorded.
var (
	ErrTooLarge    = errors.New("the result is too large")
	ErrUnknownType = errors.New("the result has a type that cannot be stored")
)

// Result is the rows of a SELECT, encoded as a table by package codec.
type Result string

type table struct {
	Names []string
	Types []int // places in scanTypes
	Cells []cell
}

// cell is a value as the driver has given it.
type cell struct {
	value any
	// converted is true if it was a float32 or a uint64. MySQL's driver gives those, and a codec does not take them.
	converted bool
}

// Scan implements sql.Scanner.
func (c *cell) Scan(value any) error {
	switch value := value.(type) {
	case []byte:
		c.value = slices.Clone(value) // the driver uses it again
	case float32:
		*c = cell{float64(value), true}
	case uint64:
		*c = cell{int64(value), true}
	default:
		c.value = value
	}
	return nil
}

func (c cell) original() driver.Value {
	if f, isFloat := c.value.(float64); isFloat && c.converted {
		return float32(f)
	}
	if n, isInteger := c.value.(int64); isInteger && c.converted {
		return uint64(n)
	}
	return c.value
}

var tables = func() *codec.Codec[table] {
	c, _ := codec.For[table]() // it has no type that could be refused
	return c
}()

// Format changes whenever a Result's encoding does.
var Format = fmt.Sprint(tables.Signature, scanTypes)

// scanTypes are those that drivers suggest for a column. GORM scans into a map by them.
var scanTypes = []reflect.Type{
	nil, reflect.TypeFor[any](), reflect.TypeFor[*any](), reflect.TypeFor[bool](), reflect.TypeFor[string](),
	reflect.TypeFor[[]byte](), reflect.TypeFor[sql.RawBytes](), reflect.TypeFor[time.Time](),
	reflect.TypeFor[int](), reflect.TypeFor[int8](), reflect.TypeFor[int16](), reflect.TypeFor[int32](), reflect.TypeFor[int64](),
	reflect.TypeFor[uint](), reflect.TypeFor[uint8](), reflect.TypeFor[uint16](), reflect.TypeFor[uint32](), reflect.TypeFor[uint64](),
	reflect.TypeFor[float32](), reflect.TypeFor[float64](),
	reflect.TypeFor[sql.NullBool](), reflect.TypeFor[sql.NullString](), reflect.TypeFor[sql.NullTime](), reflect.TypeFor[sql.NullFloat64](),
	reflect.TypeFor[sql.NullInt16](), reflect.TypeFor[sql.NullInt32](), reflect.TypeFor[sql.NullInt64](), reflect.TypeFor[sql.Null[uint64]](),
}

// Record reads rows to their end, and closes them. It gives up past maxBytes. The Result of no rows is "".
func Record(rows *sql.Rows, maxBytes int) (Result, error) {
	defer rows.Close()
	t, err := newTable(rows)
	if err != nil {
		return "", err
	}
	into, size := make([]any, len(t.Names)), 0
	for rows.Next() {
		row := make([]cell, len(into))
		for i := range row {
			into[i] = &row[i]
		}
		if err := rows.Scan(into...); err != nil {
			return "", err
		}
		if t.Cells, size = append(t.Cells, row...), size+sizeOf(row); size > maxBytes {
			return "", ErrTooLarge
		}
	}
	if err := rows.Err(); err != nil || len(t.Cells) == 0 {
		return "", err
	}
	encoded, err := tables.Append(nil, &t)
	if err != nil {
		return "", ErrUnknownType
	}
	return Result(encoded), nil
}

func newTable(rows *sql.Rows) (t table, err error) {
	columns, err := rows.ColumnTypes()
	for _, column := range columns {
		t.Names, t.Types = append(t.Names, column.Name()), append(t.Types, slices.Index(scanTypes, column.ScanType()))
	}
	if slices.Contains(t.Types, -1) {
		return t, ErrUnknownType
	}
	return t, err
}

// sizeOf returns about the memory that a row takes.
func sizeOf(row []cell) (size int) {
	for _, c := range row {
		switch size += 32; value := c.value.(type) {
		case string:
			size += len(value)
		case []byte:
			size += len(value)
		}
	}
	return size
}

// Play returns a result's rows.
func (p Player) Play(r Result) (*sql.Rows, error) {
	rows := &recorded{}
	if r != "" {
		if err := tables.Decode(string(r), &rows.table); err != nil {
			return nil, err
		}
	}
	return p.Rows(rows)
}

// recorded is a table, of whose cells the next row's are the first.
type recorded struct{ table table }

func (r *recorded) Columns() []string { return r.table.Names }

func (r *recorded) ColumnTypeScanType(i int) reflect.Type { return scanTypes[r.table.Types[i]] }

func (r *recorded) Close() error { return nil }

func (r *recorded) Next(row []driver.Value) error {
	if len(r.table.Cells) == 0 {
		return io.EOF
	}
	for i := range row {
		row[i] = r.table.Cells[i].original()
	}
	r.table.Cells = r.table.Cells[len(row):]
	return nil
}
