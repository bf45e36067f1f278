package codec

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"unsafe"
)

func (c *compiler) containerPlan(t reflect.Type, path string, scanned bool) (plan, error) {
	elem, err := c.compile(t.Elem(), path, scanned)
	switch kind := t.Kind(); {
	case err != nil:
		return plan{}, err
	case kind == reflect.Pointer:
		return pointerPlan(t, elem), nil
	case kind == reflect.Array:
		return arrayPlan(t, elem), nil
	case kind == reflect.Slice && t.Elem().Kind() == reflect.Uint8:
		return bytesPlan, nil
	case kind == reflect.Slice:
		return slicePlan(t, elem), nil
	}
	key, err := c.compile(t.Key(), path, false)
	return mapPlan(t, key, elem), err
}

func pointerPlan(t reflect.Type, elem *plan) plan {
	return plan{
		func(w *writer, at unsafe.Pointer) {
			target := *(*unsafe.Pointer)(at)
			if w.open(target == nil, 0) {
				elem.encode(w, target)
				w.close()
			}
		},
		func(r *reader, at unsafe.Pointer) {
			if _, ok := r.open(); ok {
				target := reflect.New(t.Elem()).UnsafePointer()
				elem.decode(r, target)
				*(*unsafe.Pointer)(at) = target
				r.close()
			}
		},
	}
}

func arrayPlan(t reflect.Type, elem *plan) plan {
	n, size := uintptr(t.Len()), t.Elem().Size()
	if n == 0 {
		return emptyPlan
	}
	return plan{
		func(w *writer, at unsafe.Pointer) {
			for i := range n {
				elem.encode(w, unsafe.Add(at, i*size))
			}
		},
		func(r *reader, at unsafe.Pointer) {
			for i := range n {
				elem.decode(r, unsafe.Add(at, i*size))
			}
		},
	}
}

var bytesPlan = plan{
	func(w *writer, at unsafe.Pointer) {
		b := *(*[]byte)(at)
		if w.open(b == nil, len(b)) {
			w.bytes = append(w.bytes, b...)
			w.close()
		}
	},
	func(r *reader, at unsafe.Pointer) {
		if n, ok := r.open(); ok {
			*(*[]byte)(at) = []byte(r.take(uint64(n)))
			r.close()
		}
	},
}

func slicePlan(t reflect.Type, elem *plan) plan {
	size := t.Elem().Size()
	return plan{
		func(w *writer, at unsafe.Pointer) {
			v := reflect.NewAt(t, at).Elem()
			if w.open(v.IsNil(), v.Len()) {
				for i := range uintptr(v.Len()) {
					elem.encode(w, unsafe.Add(v.UnsafePointer(), i*size))
				}
				w.close()
			}
		},
		func(r *reader, at unsafe.Pointer) {
			if n, ok := r.open(); ok {
				v := reflect.MakeSlice(t, n, n)
				for i := range uintptr(n) {
					elem.decode(r, unsafe.Add(v.UnsafePointer(), i*size))
				}
				reflect.NewAt(t, at).Elem().Set(v)
				r.close()
			}
		},
	}
}

func mapPlan(t reflect.Type, key, elem *plan) plan {
	return plan{
		func(w *writer, at unsafe.Pointer) {
			m := reflect.NewAt(t, at).Elem()
			if w.open(m.IsNil(), m.Len()) {
				var offsets []int
				for k, v := range m.Seq2() {
					if w.sortsMaps {
						offsets = append(offsets, len(w.bytes))
					}
					key.encode(w, addressOf(k))
					elem.encode(w, addressOf(v))
				}
				w.sortParts(offsets)
				w.close()
			}
		},
		func(r *reader, at unsafe.Pointer) {
			if n, ok := r.open(); ok {
				m := reflect.MakeMapWithSize(t, n)
				for range n {
					k := key.read(r, t.Key())
					v := elem.read(r, t.Elem())
					m.SetMapIndex(k, v)
				}
				reflect.NewAt(t, at).Elem().Set(m)
				r.close()
			}
		},
	}
}

// addressOf returns the address of a copy of v, which itself need not be addressable.
func addressOf(v reflect.Value) unsafe.Pointer {
	copied := reflect.New(v.Type())
	copied.Elem().Set(v)
	return copied.UnsafePointer()
}

// read decodes a new value of type t.
func (p *plan) read(r *reader, t reflect.Type) reflect.Value {
	v := reflect.New(t)
	p.decode(r, v.UnsafePointer())
	return v.Elem()
}

// dynamicTypes are the types that JSON decoding and SQL drivers put in an `any`. Their indexes are part of the format.
var dynamicTypes = []reflect.Type{
	reflect.TypeFor[bool](), reflect.TypeFor[string](), reflect.TypeFor[float64](), reflect.TypeFor[int64](),
	reflect.TypeFor[int](), reflect.TypeFor[json.Number](), reflect.TypeFor[[]byte](), timeType,
	reflect.TypeFor[[]any](), reflect.TypeFor[map[string]any](),
}

// dynamicPlan returns the plan for an `any`. It writes 0 for nil, and otherwise one more than the index of the
// value's type in dynamicTypes, and then the value.
func (c *compiler) dynamicPlan(path string) (plan, error) {
	plans := make([]*plan, len(dynamicTypes))
	for i, t := range dynamicTypes {
		var err error
		plans[i], err = c.compile(t, path, true)
		if err != nil {
			return plan{}, err
		}
	}
	return plan{
		func(w *writer, at unsafe.Pointer) {
			v := reflect.ValueOf(*(*any)(at))
			if !v.IsValid() {
				w.uint(0)
			} else if i := slices.Index(dynamicTypes, v.Type()); i < 0 {
				w.err = fmt.Errorf("%s holds a %v, which cannot be stored faithfully", path, v.Type())
			} else {
				w.uint(uint64(i) + 1)
				plans[i].encode(w, addressOf(v))
			}
		},
		func(r *reader, at unsafe.Pointer) {
			if i := r.uint(); i > uint64(len(plans)) {
				r.fail()
			} else if i > 0 {
				*(*any)(at) = plans[i-1].read(r, dynamicTypes[i-1]).Interface()
			}
		},
	}, nil
}
