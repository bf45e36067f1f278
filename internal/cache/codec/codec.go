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
func For[T any]() (*Codec[T], error) { return compile[T](reflect.TypeFor[T](), false) }

// Must is For for a type of this module's own, which is known to fit.
func Must[T any]() *Codec[T] {
	c, err := For[T]()
	if err != nil {
		panic(err)
	}
	return c
}

func compile[T any](t reflect.Type, scanned bool) (*Codec[T], error) {
	c := &compiler{plans: map[planKey]*plan{}, flat: true}
	root, err := c.compile(t, strings.TrimPrefix(t.String(), "*"), scanned)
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

// DecodeNext is Decode for the first of several values. It returns the data that follows.
func (c *Codec[T]) DecodeNext(data string, into *T) (rest string, err error) {
	r := reader{rest: data}
	c.root.decode(&r, unsafe.Pointer(into))
	if r.failed {
		return "", errCorrupt
	}
	return r.rest, nil
}

// Dynamic is a codec for a type that is known only at run time. Its methods take a
// pointer to a value of that type, and must be given no other.
type Dynamic struct{ codec *Codec[struct{}] }

// ForType is For with such a type.
func ForType(t reflect.Type) (Dynamic, error) {
	c, err := compile[struct{}](t, false)
	return Dynamic{c}, err
}

// Append is as in Codec.
func (d Dynamic) Append(buffer []byte, pointer reflect.Value) ([]byte, error) {
	return d.codec.Append(buffer, (*struct{})(pointer.UnsafePointer()))
}

// Decode is as in Codec.
func (d Dynamic) Decode(data string, pointer reflect.Value) error {
	return d.codec.Decode(data, (*struct{})(pointer.UnsafePointer()))
}
