package replay

import (
	"cmp"
	"database/sql"
	"hash/maphash"
	"math"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/maypok86/otter/v2"
	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/cache/codec"
)

const (
	maxScanBytes = 16 << 20 // bounds the memory of a Scans
	scanOverhead = 200      // the bytes that each remembered scan counts for, besides its value
)

// Scans remembers the values that GORM has scanned from results, since that scanning is most of the cost of a hit.
//
// The same rows, scanned into an empty value of the same type, give the same value. So the second time, the value
// is copied instead. Nothing here is ever invalidated, because different rows have a different key. It is safe for
// concurrent use.
type Scans struct {
	seed    maphash.Seed
	scanned scansByID
	codecs  sync.Map // the *codec.Dynamic of each type; nil for a type whose values cannot be copied
}

// scansByID is the part of otter's cache that Scans uses. With otter's own type in the field, Go would compile
// all of otter again in every package that can reach it.
type scansByID interface {
	GetIfPresent(id scanID) (scan, bool)
	Set(id scanID, scanned scan) (scan, bool)
}

// scanID identifies a scan by all that decides its outcome.
type scanID struct {
	hash  uint64 // of the SQL and the result
	into  reflect.Type
	model *schema.Schema
}

// scan is the outcome of a scan: the encoded destination, and the number of rows.
type scan struct {
	value string
	rows  int64
}

// NewScans returns an empty Scans.
func NewScans() *Scans {
	return &Scans{seed: maphash.MakeSeed(), scanned: otter.Must(&otter.Options[scanID, scan]{
		MaximumWeight: maxScanBytes,
		Weigher:       func(_ scanID, s scan) uint32 { return uint32(min(len(s.value)+scanOverhead, math.MaxUint32)) },
	})}
}

// Scan is one result on its way into a statement's destination. The zero Scan does nothing.
type Scan struct {
	scans *Scans
	id    scanID
	codec *codec.Dynamic
	dest  reflect.Value
}

// Of returns the Scan of r into the destination of stmt, which GORM has not scanned into yet. It returns the zero
// Scan if a copy might differ from a real scan, as when the destination is not empty.
func (s *Scans) Of(stmt *gorm.Statement, r Result) Scan {
	dest := reflect.ValueOf(stmt.Dest)
	if r == "" || dest.Kind() != reflect.Pointer || len(stmt.ColumnMapping) > 0 || !isEmpty(dest.Elem()) {
		return Scan{}
	}
	c := s.codecFor(dest.Type().Elem())
	if c == nil {
		return Scan{}
	}
	hash := maphash.Comparable(s.seed, [2]string{stmt.SQL.String(), string(r)})
	id := scanID{hash: hash, into: dest.Type(), model: stmt.Schema}
	return Scan{scans: s, id: id, codec: c, dest: dest}
}

func isEmpty(v reflect.Value) bool {
	return v.IsValid() && (v.IsZero() || v.Kind() == reflect.Slice && v.Len() == 0)
}

// codecFor returns the codec that copies values of t, or nil if they must be scanned each time.
func (s *Scans) codecFor(t reflect.Type) *codec.Dynamic {
	known, found := s.codecs.Load(t)
	c, _ := known.(*codec.Dynamic)
	if found {
		return c
	}
	if made, err := codec.ForType(t); err == nil && !needsScan(place{t: t}, map[place]bool{}) {
		c = &made
	}
	s.codecs.Store(t, c)
	return c
}

// place is a type that needsScan visits, and whether it lies inside an sql.Scanner.
type place struct {
	t         reflect.Type
	inScanner bool
}

// needsScan reports whether a copy of a value might differ from what a scan gives. A serializer of the program's
// own is given the caller's context, and a Scanner may point to something that all its values share.
func needsScan(at place, seen map[place]bool) bool {
	t, pointer := at.t, reflect.PointerTo(at.t)
	if seen[at] || t == reflect.TypeFor[time.Time]() {
		return false
	}
	seen[at] = true
	isSerializer := pointer.Implements(reflect.TypeFor[schema.SerializerInterface]())
	if isSerializer || at.inScanner && t.Kind() == reflect.Pointer {
		return true
	}
	inScanner := at.inScanner || pointer.Implements(reflect.TypeFor[sql.Scanner]())
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		return needsScan(place{t.Elem(), inScanner}, seen)
	case reflect.Struct:
		for i := range t.NumField() {
			field := t.Field(i)
			if hasOwnSerializer(field) || needsScan(place{field.Type, inScanner}, seen) {
				return true
			}
		}
	}
	return false
}

// hasOwnSerializer reports whether a field's tag names a serializer other than those that come with GORM.
func hasOwnSerializer(field reflect.StructField) bool {
	tags := schema.ParseTagSetting(field.Tag.Get("gorm"), ";")
	serializer, _ := schema.GetSerializer(strings.ToLower(cmp.Or(tags["JSON"], tags["SERIALIZER"])))
	switch serializer.(type) {
	case nil, schema.JSONSerializer, schema.GobSerializer, schema.UnixSecondSerializer:
		return false
	}
	return true
}

// Repeat fills the destination with a copy of what an earlier scan has made, and returns the number of rows. Done
// is false if there is no such scan to copy.
func (s Scan) Repeat() (rows int64, done bool) {
	if s.scans == nil {
		return 0, false
	}
	earlier, found := s.scans.scanned.GetIfPresent(s.id)
	if !found {
		return 0, false
	}
	err := s.codec.Decode(earlier.value, s.dest)
	return earlier.rows, err == nil
}

// Remember keeps a copy of the destination for Repeat. Call it just after GORM has scanned the rows, before
// preloads and hooks change the destination.
func (s Scan) Remember(rows int64) {
	if s.scans == nil {
		return
	}
	if value, err := s.codec.Append(nil, s.dest); err == nil {
		s.scans.scanned.Set(s.id, scan{string(value), rows})
	}
}
