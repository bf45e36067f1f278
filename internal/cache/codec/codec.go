// Package codec stores a Go value so that decoding gives an equal one.
//
// General codecs lose things that GORM models hold: fields tagged json:"-", pointers to zero, time zones, a
// Valuer's private state. This one walks the type itself, unexported fields included, and calls none of its
// methods. The bytes mean something only to a type with the same Signature.
//
// Start at For, in codec.go. It compiles a type once into a tree of plans (compile.go), each of which encodes and
// decodes one part of a value, in varints and strings (stream.go).
package codec

import (
	"errors"
	"reflect"
	"strings"
	"unsafe"
)

// maxDepth bounds the nesting of pointers, slices and maps. It stops a cyclic value, and hostile input.
const maxDepth = 200

var (
	errCorrupt = errors.New("bytes do not match the type")
	errTooDeep = errors.New("the value refers to itself, or is nested over 200 deep")
)

// Codec encodes and decodes values of type T. It is safe for concurrent use.
type Codec[T any] struct {
	root *plan
	// Signature describes the type's whole structure, with names and tags.
	Signature string
	// Flat is true if T has no pointer, slice, map or interface through which a caller could change a copied value.
	Flat bool
}

// For returns the codec for T, or an error naming a field that cannot be stored.
func For[T any]() (*Codec[T], error) { return compile[T](reflect.TypeFor[T](), false) }

// Must is For for a type of this module's own, which is known to be storable. It panics on an error.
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

// Append appends the encoded value to buffer. It fails if the value is cyclic or nested too deeply, or if an `any`
// in it holds a type that cannot be stored.
func (c *Codec[T]) Append(buffer []byte, value *T) ([]byte, error) {
	w := writer{bytes: buffer}
	c.root.encode(&w, unsafe.Pointer(value))
	return w.bytes, w.err
}

// Decode decodes data into a value, which must be zero. The decoded strings share memory with data.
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

// ForType is For for a type that is known only at run time.
func ForType(t reflect.Type) (Dynamic, error) {
	c, err := compile[struct{}](t, false)
	return Dynamic{c}, err
}

// Append is Codec.Append for the value that pointer points to.
func (d Dynamic) Append(buffer []byte, pointer reflect.Value) ([]byte, error) {
	return d.codec.Append(buffer, (*struct{})(pointer.UnsafePointer()))
}

// Decode is Codec.Decode for the value that pointer points to.
func (d Dynamic) Decode(data string, pointer reflect.Value) error {
	return d.codec.Decode(data, (*struct{})(pointer.UnsafePointer()))
}
