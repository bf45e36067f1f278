package replay

import (
	"database/sql/driver"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/codec"
)

// cellsFormat is the version of the encoding of cells. A cell is one value of a row: a byte for its type, and then
// the value as package codec writes it.
const cellsFormat = 2

// cellType is one of the types in which drivers give values.
type cellType struct {
	// write appends a value, if it is of this type.
	write func(b []byte, value any) (_ []byte, isOfType bool)
	read  func(data string) (value driver.Value, rest string, err error)
}

// cellTypes lists the types that can be stored. A cell's first byte is an index into it. The last two types come
// from MySQL's driver.
var cellTypes = []cellType{
	cellTypeOf[int64](), cellTypeOf[string](), cellTypeOf[time.Time](), cellTypeOf[[]byte](), cellTypeOf[bool](),
	cellTypeOf[float64](), cellTypeOf[int](), cellTypeOf[float32](), cellTypeOf[uint64](),
}

// nullCell is the type of NULL, which has no value.
const nullCell = 0xff

func cellTypeOf[T any]() cellType {
	c := codec.Must[T]()
	return cellType{
		write: func(b []byte, value any) ([]byte, bool) {
			if _, isOfType := value.(T); !isOfType { // checked apart, since typed escapes to the heap
				return b, false
			}
			typed, _ := value.(T)
			b, _ = c.Append(b, &typed) // only a cyclic value fails, and these types have none
			return b, true
		},
		read: func(data string) (driver.Value, string, error) {
			var value T
			rest, err := c.DecodeNext(data, &value)
			return value, rest, err
		},
	}
}

// cellWriter is an sql.Scanner that appends each value that it is given.
type cellWriter struct{ bytes []byte }

func (w *cellWriter) Scan(value any) error {
	if cap(w.bytes)-len(w.bytes) < 64 {
		w.bytes = slices.Grow(w.bytes, len(w.bytes)) // append would grow a large result in many small steps
	}
	if value == nil {
		w.bytes = append(w.bytes, nullCell)
		return nil
	}
	for place, t := range cellTypes {
		if b, isOfType := t.write(append(w.bytes, byte(place)), value); isOfType {
			w.bytes = b
			return nil
		}
	}
	return ErrUnknownType
}

// cellReader decodes cells one by one. Once it has failed, err is set and next returns NULL.
type cellReader struct {
	rest string
	err  error
}

func (r *cellReader) next() (value driver.Value) {
	switch {
	case r.rest != "" && r.rest[0] == nullCell:
		r.rest = r.rest[1:]
	case r.rest != "" && int(r.rest[0]) < len(cellTypes):
		value, r.rest, r.err = cellTypes[r.rest[0]].read(r.rest[1:])
	default:
		r.rest, r.err = "", ErrUnknownType
	}
	return value
}
