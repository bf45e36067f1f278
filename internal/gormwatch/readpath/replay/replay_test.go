package replay

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"io"
	"reflect"
	"testing"
	"time"

	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/testutil"
)

func TestDifferentArgumentsHaveDifferentTexts(t *testing.T) {
	at, seen := time.Unix(5, 0).UTC(), map[string][]any{}
	for _, args := range [][]any{
		{}, {nil}, {nil, nil}, {""}, {"a", "b"}, {"ab"}, {"ab", ""},
		{[]byte("ab")}, {[]byte{}}, {[]byte(nil)},
		{1}, {"1"}, {1.0}, {uint(1)}, {-1}, {time.Duration(1)}, {true}, {false},
		{at}, {at.Add(1)}, {at.In(time.FixedZone("", 3600))},
		{testutil.Ptr(2)}, {sql.NullString{String: "c", Valid: true}},
	} {
		_, text, ok := CopyArgs(nil, args)
		if other, taken := seen[string(text)]; !ok || taken {
			t.Errorf("%#v is like %#v; ok is %v", args, other, ok)
		}
		seen[string(text)] = args
	}
	for _, arg := range []any{[]int{1}, map[string]int{}, struct{}{}, sql.Named("a", 1)} {
		if _, _, ok := CopyArgs(nil, []any{arg}); ok {
			t.Errorf("%#v was taken", arg)
		}
	}
}

func TestCopiedArgumentsAreOutOfTheCallersReach(t *testing.T) {
	n, b := 1, []byte("a")
	copied, _, _ := CopyArgs(nil, []any{&n, b, (*sql.NullString)(nil)})
	n, b[0] = 2, 'b'
	if !reflect.DeepEqual(copied, []any{1, []byte("a"), nil}) {
		t.Error(copied)
	}
}

// column is a driver's rows that have one value each.
type column struct{ values []any }

func (*column) Columns() []string { return []string{"v"} }

func (*column) Close() error { return nil }

func (c *column) Next(row []driver.Value) error {
	if len(c.values) == 0 {
		return io.EOF
	}
	row[0], c.values = c.values[0], c.values[1:]
	return nil
}

func rowsOf(t *testing.T, p Player, values ...any) *sql.Rows {
	rows, err := p.Rows(&column{values})
	if err != nil {
		t.Fatal(err)
	}
	return rows
}

func TestEveryValueIsPlayedBackAsTheDriverGaveIt(t *testing.T) {
	p := NewPlayer()
	defer p.Close()
	want := []any{
		nil, int64(-1), uint64(1 << 63), 0.1, float32(0.1), true, "", []byte{}, []byte("a"), time.Unix(5, 6).UTC(),
	}
	result, err := Record(rowsOf(t, p, want...), 1000) //nolint:rowserrcheck // Record does
	if err != nil {
		t.Fatal(err)
	}
	var got []any
	rows, err := p.Play(result)
	for err == nil && rows.Next() {
		got = append(got, nil)
		err = rows.Scan(&got[len(got)-1])
	}
	if err != nil || rows.Err() != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%#v, %v", got, err)
	}
	for want, value := range map[error]driver.Value{ErrTooLarge: make([]byte, 1000), ErrUnknownType: complex(1, 1)} {
		if _, err := Record(rowsOf(t, p, value), 1000); !errors.Is(err, want) { //nolint:rowserrcheck // Record does
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

type decrypting struct{ schema.JSONSerializer }

func (decrypting) Scan(context.Context, *schema.Field, reflect.Value, any) error { return nil }

type interned struct{ Shared *string }

func (*interned) Scan(any) error { return nil }

func TestOnlyPlainValuesAreCopiedInPlaceOfAScan(t *testing.T) {
	schema.RegisterSerializer("decrypting", decrypting{})
	type plain struct {
		Name   *string
		At     sql.NullTime
		Parent *plain
		Tags   []string `gorm:"serializer:json"`
	}
	type tagged struct {
		Secret string `gorm:"serializer:decrypting"`
	}
	scans := NewScans()
	for value, copied := range map[any]bool{
		new([]plain):              true,
		new([]*tagged):            false,
		new(struct{ decrypting }): false,
		new(struct{ I interned }): false,
		new(map[string]any):       false,
	} {
		if got := scans.codecFor(reflect.TypeOf(value).Elem()) != nil; got != copied {
			t.Errorf("%T: copied is %v", value, got)
		}
	}
}
