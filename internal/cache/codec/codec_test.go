package codec

import (
	"math"
	"reflect"
	"strings"
	"testing"
	"time"
	"unique"

	"github.com/ginshield/ginshield/internal/testutil"
)

type date time.Time

type sample struct {
	private  int8
	Text     string
	Float    float32
	Flags    [2]bool
	Zero     *uint64
	Nil      []byte
	Empty    []string
	Counts   map[string][]int
	Nothing  []struct{}
	Times    []time.Time
	Day      date
	Settings map[string]any `gorm:"serializer:json"`
	Next     *sample
}

func newSample(t testing.TB) sample {
	zone, err := time.LoadLocation("America/New_York")
	if err != nil {
		t.Fatal(err)
	}
	at := time.Unix(1_800_000_000, 123456789)
	return sample{
		private:  -128,
		Text:     "\xff",
		Float:    math.MaxFloat32,
		Flags:    [2]bool{false, true},
		Zero:     testutil.Ptr(uint64(0)),
		Empty:    []string{},
		Counts:   map[string][]int{"a": {-1}, "": nil},
		Nothing:  make([]struct{}, 3),
		Times:    []time.Time{{}, at, at.UTC(), at.In(zone), at.In(time.FixedZone("X", -3601))},
		Day:      date(at.UTC()),
		Settings: map[string]any{"a": []any{1.5, nil, map[string]any{"b": true}}},
		Next:     &sample{Text: "next"},
	}
}

func TestRoundTrip(t *testing.T) {
	c, _ := For[sample]()
	want := newSample(t)
	encoded, err := c.Append(nil, &want)
	var got sample
	if err != nil || c.Decode(string(encoded), &got) != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%v\ngot  %#v\nwant %#v", err, got, want)
	}
	for n := range encoded {
		if c.Decode(string(encoded[:n]), new(sample)) == nil {
			t.Errorf("the first %d bytes decode", n)
		}
	}
}

func refusal[T any]() error {
	_, err := For[T]()
	return err
}

func TestWhatCannotBeStoredIsNamed(t *testing.T) {
	type inner struct{ Done chan int }
	c, _ := For[sample]()
	cycle, foreign := &sample{}, &sample{Settings: map[string]any{"a": uint16(1)}}
	cycle.Next = cycle
	_, cycleErr := c.Append(nil, cycle)
	_, foreignErr := c.Append(nil, foreign)
	for cause, err := range map[string]error{
		".In.Done":         refusal[struct{ In []*inner }](),
		".Extra":           refusal[struct{ Extra any }](),
		".Name":            refusal[struct{ Name unique.Handle[string] }](),
		"refers to itself": cycleErr,
		"uint16":           foreignErr,
	} {
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %q, got %v", cause, err)
		}
	}
}

func TestSignatureSeesInsideTypesOfOneName(t *testing.T) {
	signatures := map[string]bool{}
	{
		type row struct{ A int }
		c, _ := For[[]row]()
		signatures[c.Signature] = true
	}
	{
		type row struct{ B int }
		c, _ := For[[]row]()
		signatures[c.Signature] = true
	}
	{
		type row struct {
			A int `gorm:"column:b"`
		}
		c, _ := For[[]row]()
		signatures[c.Signature] = true
	}
	if len(signatures) != 3 {
		t.Error(signatures)
	}
}

func FuzzDecode(f *testing.F) {
	c, _ := For[sample]()
	seed, _ := c.Append(nil, testutil.Ptr(newSample(f)))
	f.Add(string(seed))
	f.Fuzz(func(t *testing.T, data string) {
		var value sample
		if c.Decode(data, &value) != nil {
			return
		}
		if again, err := c.Append(nil, &value); err != nil || c.Decode(string(again), new(sample)) != nil {
			t.Errorf("a decoded value does not go round again: %v", err)
		}
	})
}

func TestCanonicalBytesAreEqualOnlyForEqualValues(t *testing.T) {
	type id int
	values := func() []any {
		return []any{
			nil, 0, 7, id(7), "7", testutil.Ptr(7), []string{"a", "b"}, []string{"b", "a"}, []string{"ab"},
			map[string]any{"a": 1.0, "b": "2", "c": map[string]any{"d": nil, "e": true, "f": []any{"g"}}},
			map[string]any{"a": "2", "b": 1.0, "c": map[string]any{"d": nil, "e": true, "f": []any{"g"}}},
		}
	}
	places := map[string]int{}
	for range 20 { // since a map is iterated in any order
		for i, value := range values() {
			encoded, _, err := AppendCanonical([]byte("before"), value)
			if place, seen := places[string(encoded)]; err != nil || seen && place != i {
				t.Fatalf("%#v: error %v, and the bytes of value %d", value, err, place)
			}
			places[string(encoded)] = i
		}
	}
	if len(places) != len(values()) {
		t.Errorf("%d values have %d encodings", len(values()), len(places))
	}
}
