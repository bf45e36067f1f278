package codec

import (
	"database/sql"
	"fmt"
	"net/netip"
	"reflect"
	"strings"
	"unsafe"
)

// plan reads and writes one type at an address. Addresses, rather than
// reflect.Values, reach unexported fields and cost no allocation.
type plan struct {
	encode func(*writer, unsafe.Pointer)
	decode func(*reader, unsafe.Pointer)
}

type planKey struct {
	t       reflect.Type
	scanned bool
}

// compiler builds the plans for one root type, and collects its Signature and Flat on the way.
type compiler struct {
	plans     map[planKey]*plan
	signature strings.Builder
	flat      bool
}

// compile returns the plan for t, which path names in errors. Scanned is true inside a column that a serializer or
// a Scanner fills. Only there is an `any` allowed, since it then holds decoded JSON or a driver's value.
func (c *compiler) compile(t reflect.Type, path string, scanned bool) (p *plan, err error) {
	scanned = scanned || reflect.PointerTo(t).Implements(reflect.TypeFor[sql.Scanner]())
	fmt.Fprintf(&c.signature, "%v/%v;", t, t.Kind())
	p = c.plans[planKey{t, scanned}]
	if p != nil {
		return p, nil
	}
	p = &plan{}
	c.plans[planKey{t, scanned}] = p // before its parts, which may refer to it
	switch kind := t.Kind(); {
	case kind == reflect.Struct && t.ConvertibleTo(timeType):
		*p = timePlan
	case kind == reflect.Struct && t.ConvertibleTo(reflect.TypeFor[netip.Addr]()):
		*p = addrPlan
	case kind == reflect.Struct && t.PkgPath() != "unique": // a copy of a handle is another handle
		*p, err = c.structPlan(t, path, scanned)
	case kind == reflect.Array || kind == reflect.Slice || kind == reflect.Pointer || kind == reflect.Map:
		c.flat = c.flat && kind == reflect.Array
		*p, err = c.containerPlan(t, path, scanned)
	case kind == reflect.Interface && scanned && t.NumMethod() == 0:
		c.flat = false
		*p, err = c.dynamicPlan(path)
	default:
		var ok bool
		*p, ok = scalarPlans[kind]
		if !ok {
			err = fmt.Errorf("%s has type %v, which cannot be stored faithfully", path, t)
		}
	}
	return p, err
}

func (c *compiler) structPlan(t reflect.Type, path string, scanned bool) (plan, error) {
	type field struct {
		offset uintptr
		plan   *plan
	}
	var fields []field
	for i := range t.NumField() {
		f := t.Field(i)
		fmt.Fprintf(&c.signature, "%s %q ", f.Name, f.Tag)
		tag := strings.ToLower(f.Tag.Get("gorm"))
		p, err := c.compile(f.Type, path+"."+f.Name, scanned || strings.Contains(tag, "serializer:"))
		if err != nil {
			return plan{}, err
		}
		fields = append(fields, field{f.Offset, p})
	}
	c.signature.WriteByte('}')
	if len(fields) == 0 {
		return emptyPlan, nil
	}
	return plan{
		func(w *writer, at unsafe.Pointer) {
			for _, f := range fields {
				f.plan.encode(w, unsafe.Add(at, f.offset))
			}
		},
		func(r *reader, at unsafe.Pointer) {
			for _, f := range fields {
				f.plan.decode(r, unsafe.Add(at, f.offset))
			}
		},
	}, nil
}

// emptyPlan writes one byte for a type without content, because reader.open counts on every element taking a byte.
var emptyPlan = plan{
	func(w *writer, _ unsafe.Pointer) { w.uint(0) },
	func(r *reader, _ unsafe.Pointer) { r.uint() },
}

var addrPlan = plan{
	func(w *writer, at unsafe.Pointer) {
		b, _ := (*netip.Addr)(at).MarshalBinary() // never fails
		w.string(string(b))
	},
	func(r *reader, at unsafe.Pointer) {
		if (*netip.Addr)(at).UnmarshalBinary([]byte(r.string())) != nil {
			r.fail()
		}
	},
}

func signed[T int | int8 | int16 | int32 | int64]() plan {
	return plan{
		func(w *writer, at unsafe.Pointer) { w.int(int64(*(*T)(at))) },
		func(r *reader, at unsafe.Pointer) { *(*T)(at) = T(r.int()) },
	}
}

func unsigned[T uint | uint8 | uint16 | uint32 | uint64]() plan {
	return plan{
		func(w *writer, at unsafe.Pointer) { w.uint(uint64(*(*T)(at))) },
		func(r *reader, at unsafe.Pointer) { *(*T)(at) = T(r.uint()) },
	}
}

var scalarPlans = map[reflect.Kind]plan{
	reflect.Int: signed[int](), reflect.Int8: signed[int8](), reflect.Int16: signed[int16](),
	reflect.Int32: signed[int32](), reflect.Int64: signed[int64](),
	reflect.Uint: unsigned[uint](), reflect.Uint8: unsigned[uint8](), reflect.Uint16: unsigned[uint16](),
	reflect.Uint32: unsigned[uint32](), reflect.Uint64: unsigned[uint64](),
	reflect.Float32: unsigned[uint32](), reflect.Float64: unsigned[uint64](), // by their bits
	reflect.Bool: {
		unsigned[uint8]().encode,
		func(r *reader, at unsafe.Pointer) { *(*bool)(at) = r.uint() != 0 },
	},
	reflect.String: {
		func(w *writer, at unsafe.Pointer) { w.string(*(*string)(at)) },
		func(r *reader, at unsafe.Pointer) { *(*string)(at) = r.string() },
	},
}
