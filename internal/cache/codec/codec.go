// Package codec stores a Go value so that decoding gives an equal one.
//
// General codecs lose things that GORM models hold: fields tagged json:"-",
// pointers to zero, time zones, a Valuer's private state. This one walks the
// type itself, unexported fields included, and calls none of its methods. The
// bytes mean something only to a type with the same Signature.
package codec

import (
	"errors"
	"reflect"
	"strings"
	"unsafe"
)

// maxDepth stops a value that points back to itself, and hostile input.
const maxDepth = 200

var (
	errCorrupt = errors.New("bytes do not match the type")
	errTooDeep = errors.New("the value refers to itself, or is nested over 200 deep")
)

// Codec is safe for concurrent use.
type Codec[T any] struct {
	root *plan
	// Signature describes the type's whole structure, with names and tags.
	Signature string
	// Flat is true if assigning a T copies all that a caller could change.
	Flat bool
}

// For returns the codec for T, or an error naming a field that cannot be stored.
func For[T any]() (*Codec[T], error) {
	t := reflect.TypeFor[T]()
	c := &compiler{plans: map[planKey]*plan{}, flat: true}
	root, err := c.compile(t, strings.TrimPrefix(t.String(), "*"), false)
	if err != nil {
		return nil, err
	}
	return &Codec[T]{root: root, Signature: c.signature.String(), Flat: c.flat}, nil
}

// Append adds the encoded value to buffer.
func (c *Codec[T]) Append(buffer []byte, value *T) ([]byte, error) {
	w := writer{bytes: buffer}
	c.root.encode(&w, unsafe.Pointer(value))
	return w.bytes, w.err
}

// Decode fills in a zero value. Its strings share memory with data.
func (c *Codec[T]) Decode(data string, into *T) error {
	r := reader{rest: data}
	c.root.decode(&r, unsafe.Pointer(into))
	if r.failed || r.rest != "" {
		return errCorrupt
	}
	return nil
}
