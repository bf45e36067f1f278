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

// Result is the rows of a SELECT: their header, and then each cell. See cells.go.
type Result string

// header describes the columns of a Result.
type header struct {
	Names []string
	Types []int // indexes into scanTypes
}

var headers = codec.Must[header]()

// Format changes whenever a Result's encoding does.
var Format = fmt.Sprint(headers.Signature, cellsFormat, scanTypes)

// scanTypes lists the types that drivers suggest for scanning a column. They are stored because GORM uses them when
// it scans into a map.
var scanTypes = []reflect.Type{
	nil, reflect.TypeFor[any](), reflect.TypeFor[*any](), reflect.TypeFor[bool](), reflect.TypeFor[string](),
	reflect.TypeFor[[]byte](), reflect.TypeFor[sql.RawBytes](), reflect.TypeFor[time.Time](),
	reflect.TypeFor[int](), reflect.TypeFor[int8](), reflect.TypeFor[int16](),
	reflect.TypeFor[int32](), reflect.TypeFor[int64](),
	reflect.TypeFor[uint](), reflect.TypeFor[uint8](), reflect.TypeFor[uint16](),
	reflect.TypeFor[uint32](), reflect.TypeFor[uint64](),
	reflect.TypeFor[float32](), reflect.TypeFor[float64](),
	reflect.TypeFor[sql.NullBool](), reflect.TypeFor[sql.NullString](),
	reflect.TypeFor[sql.NullTime](), reflect.TypeFor[sql.NullFloat64](),
	reflect.TypeFor[sql.NullInt16](), reflect.TypeFor[sql.NullInt32](),
	reflect.TypeFor[sql.NullInt64](), reflect.TypeFor[sql.Null[uint64]](),
}

// Record reads rows to their end, closes them, and returns them as a Result, which is "" if there are no rows. It
// returns ErrTooLarge once the Result exceeds maxBytes.
func Record(rows *sql.Rows, maxBytes int) (Result, error) {
	defer rows.Close()
	h, err := headerOf(rows)
	if err != nil {
		return "", err
	}
	var cells cellWriter
	cells.bytes, _ = headers.Append(make([]byte, 0, 1024), &h) // only a cyclic value fails
	start := len(cells.bytes)
	into := slices.Repeat([]any{&cells}, len(h.Names))
	for rows.Next() {
		if err := rows.Scan(into...); err != nil {
			return "", err
		}
		if len(cells.bytes) > maxBytes {
			return "", ErrTooLarge
		}
	}
	if err := rows.Err(); err != nil || len(cells.bytes) == start {
		return "", err
	}
	return Result(cells.bytes), nil
}

func headerOf(rows *sql.Rows) (h header, err error) {
	columns, err := rows.ColumnTypes()
	for _, column := range columns {
		h.Names = append(h.Names, column.Name())
		h.Types = append(h.Types, slices.Index(scanTypes, column.ScanType()))
	}
	if slices.Contains(h.Types, -1) {
		return h, ErrUnknownType
	}
	return h, err
}

// Play returns the rows of r, for GORM to scan.
func (p Player) Play(r Result) (_ *sql.Rows, err error) {
	rows := &recorded{}
	if r != "" {
		rows.cells.rest, err = headers.DecodeNext(string(r), &rows.header)
	}
	if err != nil {
		return nil, err
	}
	return p.Rows(rows)
}

// Rows returns the encoded cells of each row, so that two results can be compared row by row.
func (r Result) Rows() (rows []string) {
	var h header
	var cells cellReader
	cells.rest, _ = headers.DecodeNext(string(r), &h) // a Result that cannot be decoded has no rows
	for cells.rest != "" && len(h.Names) > 0 {
		start := cells.rest
		for range h.Names {
			cells.next()
		}
		rows = append(rows, start[:len(start)-len(cells.rest)])
	}
	return rows
}

// recorded reads a Result as a driver.Rows.
type recorded struct {
	header header
	cells  cellReader
}

func (r *recorded) Columns() []string { return r.header.Names }

func (r *recorded) ColumnTypeScanType(i int) reflect.Type { return scanTypes[r.header.Types[i]] }

func (r *recorded) Close() error { return nil }

func (r *recorded) Next(row []driver.Value) error {
	if r.cells.rest == "" {
		return io.EOF
	}
	for i := range row {
		row[i] = r.cells.next()
	}
	return r.cells.err
}
