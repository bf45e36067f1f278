package codec

import (
	"reflect"
	"sync"
	"time"
	"unsafe"
)

var timeType = reflect.TypeFor[time.Time]()

// How a time's location is stored.
const (
	zoneUTC   = iota
	zoneLocal // the reader's own, as its driver would give
	zoneFixed
	zoneNamed
)

// namedZones holds locations by name. Only names that load are kept, which bounds it.
var namedZones sync.Map

var timePlan = plan{
	func(w *writer, at unsafe.Pointer) {
		t := *(*time.Time)(at)
		w.int(t.Unix())
		w.uint(uint64(t.Nanosecond()))
		abbreviation, offset := t.Zone()
		start, end := t.ZoneBounds()
		switch location := t.Location(); {
		case location == time.UTC:
			w.uint(zoneUTC)
			return
		case location == time.Local:
			w.uint(zoneLocal)
			return
		case start.IsZero() && end.IsZero() && abbreviation == location.String():
			w.uint(zoneFixed)
		default:
			w.uint(zoneNamed)
		}
		w.string(t.Location().String())
		w.int(int64(offset))
	},
	func(r *reader, at unsafe.Pointer) {
		t := time.Unix(r.int(), int64(r.uint()))
		switch zone := r.uint(); zone {
		case zoneUTC:
			t = t.UTC()
		case zoneLocal:
		default:
			t = inZone(t, r.string(), int(r.int()), zone == zoneNamed)
		}
		*(*time.Time)(at) = t
	},
}

// inZone keeps the offset even where this machine lacks the zone, or has other rules for it.
func inZone(t time.Time, name string, offset int, named bool) time.Time {
	if named {
		stored, _ := namedZones.Load(name)
		location, known := stored.(*time.Location)
		if !known {
			location, _ = time.LoadLocation(name)
			if location != nil {
				namedZones.Store(name, location)
			}
		}
		if location != nil {
			if _, there := t.In(location).Zone(); there == offset {
				return t.In(location)
			}
		}
	}
	return t.In(time.FixedZone(name, offset))
}
