package codec

import (
	"bytes"
	"reflect"
	"slices"
	"sync"
)

// canonicalCodecs holds a function that returns the codec of each type. The program's size bounds it.
var canonicalCodecs sync.Map

// AppendCanonical adds bytes that are the same for equal values of one type, and differ for all others.
// They are for a key, and are never decoded. It also returns the type's Signature.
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

// sortParts sorts the parts of what has been written that begin at some offsets, the last of which goes to the end.
func (w *writer) sortParts(offsets []int) {
	if len(offsets) < 2 {
		return
	}
	parts, end := make([][]byte, len(offsets)), len(w.bytes)
	for i, offset := range slices.Backward(offsets) {
		parts[i], end = w.bytes[offset:end], offset
	}
	slices.SortFunc(parts, bytes.Compare)
	copy(w.bytes[end:], slices.Concat(parts...))
}
