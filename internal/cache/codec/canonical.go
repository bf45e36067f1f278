package codec

import (
	"bytes"
	"reflect"
	"slices"
	"sync"
)

// canonicalCodecs maps each type to a function that compiles its codec once. The number of types in the program
// bounds its size.
var canonicalCodecs sync.Map

// AppendCanonical appends bytes that are the same for equal values of one type, and differ for all other values.
// They are meant for a key, and are never decoded. It also returns the type's Signature.
func AppendCanonical(buffer []byte, value any) (_ []byte, signature string, err error) {
	t := reflect.TypeOf(value)
	if t == nil {
		return append(buffer, 0), "", nil
	}
	stored, found := canonicalCodecs.Load(t)
	if !found {
		stored = sync.OnceValues(func() (*Codec[struct{}], error) { return compile[struct{}](t, true) })
		canonicalCodecs.Store(t, stored)
	}
	c, err := stored.(func() (*Codec[struct{}], error))()
	if err != nil {
		return buffer, "", err
	}
	w := writer{bytes: buffer, sortsMaps: true}
	w.string(t.String())
	c.root.encode(&w, addressOf(reflect.ValueOf(value)))
	return w.bytes, c.Signature, w.err
}

// sortParts sorts the last parts of the output in place. Each part runs from one of the offsets to the next, and
// the last to the end of the output.
func (w *writer) sortParts(offsets []int) {
	if len(offsets) < 2 {
		return
	}
	parts := make([][]byte, len(offsets))
	end := len(w.bytes)
	for i, offset := range slices.Backward(offsets) {
		parts[i] = w.bytes[offset:end]
		end = offset
	}
	slices.SortFunc(parts, bytes.Compare)
	copy(w.bytes[end:], slices.Concat(parts...))
}
