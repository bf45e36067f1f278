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
	maxScanBytes = 16 << 20
	scanOverhead = 200
)

// Scans remembers what GORM has made of results, since its scanning is most of the cost of a hit.
//
// The same rows, scanned into an empty value of the same type, give the same value. So the
// second time, that is copied. Nothing here is ever invalidated: other rows are another key.
// It is safe for concurrent use.
type Scans struct {
	seed    maphash.Seed
	scanned scansByID
	codecs  sync.Map // a *codec.Dynamic by type; nil if a value of it cannot be copied
}

// scansByID is the part of otter's cache that Scans uses. With otter's own type in the field, Go would compile
// all of otter again in every package that can reach it.
type scansByID interface {
	GetIfPresent(id scanID) (scan, bool)
	Set(id scanID, scanned scan) (scan, bool)
}

type scanID struct {
	hash  uint64 // of the SQL and the result
	into  reflect.Type
	model *schema.Schema
}

type scan struct {
	value string
	rows  int64
}

// NewScans returns one that is empty.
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

// Of returns the Scan of a statement that has not scanned its result yet.
func (s *Scans) Of(stmt *gorm.Statement, r Result) Scan {
	dest := reflect.ValueOf(stmt.Dest)
	if r == "" || dest.Kind() != reflect.Pointer || len(stmt.ColumnMapping) > 0 || !isEmpty(dest.Elem()) {
		return Scan{}
	}
	c := s.codecFor(dest.Type().Elem())
	if c == nil {
		return Scan{}
	}
	return Scan{s, scanID{maphash.Comparable(s.seed, [2]string{stmt.SQL.String(), string(r)}), dest.Type(), stmt.Schema}, c, dest}
}

func isEmpty(v reflect.Value) bool {
	return v.IsValid() && (v.IsZero() || v.Kind() == reflect.Slice && v.Len() == 0)
}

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

// place is a type, inside a Scanner or outside.
type place struct {
	t         reflect.Type
	inScanner bool
}

// needsScan reports whether a copy might not be what a scan gives. A serializer of the program's
// is given the caller's context, and a Scanner may point to something that all its values share.
func needsScan(at place, seen map[place]bool) bool {
	t, pointer := at.t, reflect.PointerTo(at.t)
	if seen[at] || t == reflect.TypeFor[time.Time]() {
		return false
	}
	seen[at] = true
	if pointer.Implements(reflect.TypeFor[schema.SerializerInterface]()) || at.inScanner && t.Kind() == reflect.Pointer {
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

func hasOwnSerializer(field reflect.StructField) bool {
	tags := schema.ParseTagSetting(field.Tag.Get("gorm"), ";")
	switch serializer, _ := schema.GetSerializer(strings.ToLower(cmp.Or(tags["JSON"], tags["SERIALIZER"]))); serializer.(type) {
	case nil, schema.JSONSerializer, schema.GobSerializer, schema.UnixSecondSerializer:
		return false
	}
	return true
}

// Repeat fills the destination as an earlier scan has, if it can, and returns the number of rows.
func (s Scan) Repeat() (rows int64, done bool) {
	if s.scans == nil {
		return 0, false
	}
	earlier, found := s.scans.scanned.GetIfPresent(s.id)
	return earlier.rows, found && s.codec.Decode(earlier.value, s.dest) == nil
}

// Remember takes the destination just after GORM has scanned it, before preloads and hooks.
func (s Scan) Remember(rows int64) {
	if s.scans == nil {
		return
	}
	if value, err := s.codec.Append(nil, s.dest); err == nil {
		s.scans.scanned.Set(s.id, scan{string(value), rows})
	}
}
