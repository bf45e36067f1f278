package identity

import (
	"errors"
	"fmt"
	"reflect"
	"strconv"
)

// UserID returns the id that path leads to inside a value that authentication has stored, or "" if it is absent or
// zero. The value is whatever was given to gin.Context.Set.
func UserID(stored any, path []string) (string, error) { return userID(reflect.ValueOf(stored), path) }

func userID(v reflect.Value, path []string) (string, error) {
	for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	switch {
	case !v.IsValid() || v.IsZero():
		return "", nil
	case len(path) > 0:
		next, err := descend(v, path[0])
		if err != nil {
			return "", err
		}
		return userID(next, path[1:])
	case v.Kind() == reflect.String:
		return v.String(), nil
	case v.CanInt():
		return strconv.FormatInt(v.Int(), 10), nil
	case v.CanUint():
		return strconv.FormatUint(v.Uint(), 10), nil
	case v.CanFloat(): // a number among JSON claims
		return strconv.FormatFloat(v.Float(), 'f', -1, 64), nil
	}
	if v.CanAddr() {
		v = v.Addr()
	}
	if v.CanInterface() {
		if id, ok := reflect.TypeAssert[fmt.Stringer](v); ok {
			return id.String(), nil
		}
	}
	v = reflect.Indirect(v)
	if v.Kind() == reflect.Array && v.Type().Elem().Kind() == reflect.Uint8 {
		return fmt.Sprintf("%x", v), nil
	}
	return "", errors.New(v.Type().String() + " is not an id: name the field that holds it")
}

// descend returns the value of a map's key or of a struct's field. An empty map gives the zero Value, which means
// an absent id. A name that any other value lacks is an error.
func descend(v reflect.Value, name string) (reflect.Value, error) {
	if v.Kind() == reflect.Map && v.Type().Key().Kind() == reflect.String {
		if inner := v.MapIndex(reflect.ValueOf(name).Convert(v.Type().Key())); inner.IsValid() || v.Len() == 0 {
			return inner, nil
		}
	}
	if v.Kind() == reflect.Struct {
		if field, ok := v.Type().FieldByName(name); ok {
			inner, _ := v.FieldByIndexErr(field.Index) // a field behind a nil embedded pointer counts as absent
			return inner, nil
		}
	}
	return reflect.Value{}, fmt.Errorf("%v has no field or key %q", v.Type(), name)
}
