package replay

import (
	"database/sql/driver"
	"encoding/binary"
	"math"
	"reflect"
	"slices"
	"time"
)

// CopyArgs copies a query's arguments, so that their caller cannot change them while a load uses them. It also
// appends to text an encoding that differs for different arguments, for use in a cache key. It reports false if
// some argument has a type that only the driver understands.
func CopyArgs(text []byte, args []any) (copied []any, _ []byte, ok bool) {
	copied = make([]any, len(args))
	for i, arg := range args {
		copied[i], ok = plain(arg)
		if !ok {
			return nil, nil, false
		}
		text, ok = appendArg(text, copied[i])
		if !ok {
			return nil, nil, false
		}
	}
	return copied, text, true
}

// plain resolves Valuers and pointers, and copies bytes. It keeps a named type, since a driver may treat it
// specially, as pgx does time.Duration.
func plain(arg any) (value any, ok bool) {
	if _, isValuer := arg.(driver.Valuer); isValuer {
		var err error
		arg, err = driver.DefaultParameterConverter.ConvertValue(arg)
		if err != nil {
			return nil, false
		}
	}
	if b, isBytes := arg.([]byte); isBytes {
		return slices.Clone(b), true
	}
	switch v := reflect.ValueOf(arg); {
	case v.Kind() != reflect.Pointer:
		return arg, true
	case v.IsNil():
		return nil, true
	default:
		return plain(v.Elem().Interface())
	}
}

// appendArg appends an argument's type and value to text. It reports false for a type that it cannot encode.
func appendArg(text []byte, arg any) (_ []byte, ok bool) {
	v := reflect.ValueOf(arg)
	if !v.IsValid() {
		return AppendText(text, ""), true
	}
	text = AppendText(text, v.Type().String())
	switch arg := arg.(type) {
	case []byte:
		if arg == nil {
			return AppendText(text, ""), true
		}
		return AppendText(text, "="+string(arg)), true
	case time.Time:
		return AppendText(text, arg.Format(time.RFC3339Nano+" MST")), true
	}
	switch {
	case v.CanInt():
		return binary.AppendVarint(text, v.Int()), true
	case v.CanUint():
		return binary.AppendUvarint(text, v.Uint()), true
	case v.CanFloat():
		return binary.AppendUvarint(text, math.Float64bits(v.Float())), true
	case v.Kind() == reflect.String:
		return AppendText(text, v.String()), true
	case v.Kind() == reflect.Bool && v.Bool():
		return append(text, 1), true
	}
	return append(text, 0), v.Kind() == reflect.Bool
}

// AppendText appends the length of part and then part, so that different sequences of parts never give the same
// text.
func AppendText(text []byte, part string) []byte {
	return append(binary.AppendUvarint(text, uint64(len(part))), part...)
}
