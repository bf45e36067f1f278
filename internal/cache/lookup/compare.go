package lookup

import (
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
)

// agree reports whether two loads have found the same value, or have both failed. Unless the ordering is Fixed, the
// order of the values' lists does not count.
func (rd *reader[V, K]) agree(a, b load.Result, ordering readset.Ordering) bool {
	switch {
	case a.Err != nil || b.Err != nil:
		return a.Err != nil && b.Err != nil
	case a.Null || b.Null || a.Value == b.Value:
		return a.Null == b.Null
	}
	// Different bytes may still be equal values, since a map is encoded in any order.
	var first, second V
	if rd.values.Decode(a.Value, &first) != nil {
		return false
	}
	if rd.values.Decode(b.Value, &second) != nil {
		return false
	}
	if ordering == readset.Fixed {
		return reflect.DeepEqual(first, second)
	}
	return unordered(reflect.ValueOf(&first)) == unordered(reflect.ValueOf(&second))
}

// unordered returns a text that is equal for values that differ only in the order of their lists.
func unordered(v reflect.Value) string {
	var parts []string
	switch kind := v.Kind(); {
	case !v.IsValid(), v.Type() == reflect.TypeFor[*time.Location]():
		return ""
	case v.Type() == reflect.TypeFor[replay.Result]():
		parts = replay.Result(v.String()).Rows()
	case kind == reflect.Pointer, kind == reflect.Interface:
		parts = append(parts, unordered(v.Elem()))
	case kind == reflect.Struct:
		for i := range v.NumField() {
			parts = append(parts, fmt.Sprint(i, ":", unordered(v.Field(i))))
		}
	case kind == reflect.Map:
		for key, value := range v.Seq2() {
			parts = append(parts, unordered(key)+unordered(value))
		}
	case kind == reflect.Slice && v.Type().Elem().Kind() != reflect.Uint8:
		for i := range v.Len() {
			parts = append(parts, unordered(v.Index(i)))
		}
	default:
		return fmt.Sprintf("%#v", v)
	}
	slices.Sort(parts)
	var text []byte
	for _, part := range parts {
		text = replay.AppendText(text, part)
	}
	return string(text)
}
