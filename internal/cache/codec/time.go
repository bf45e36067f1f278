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
	zoneLocal // decoded as the reader's time.Local, as its own driver would give
	zoneFixed
	zoneNamed
)

// namedZones caches locations by name. Only names that load are kept, which bounds its size.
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
		seconds := r.int()
		nanoseconds := r.uint()
		t := time.Unix(seconds, int64(nanoseconds))
		switch zone := r.uint(); zone {
		case zoneUTC:
			t = t.UTC()
		case zoneLocal:
		default:
			name := r.string()
			offset := r.int()
			t = inZone(t, name, int(offset), zone == zoneNamed)
		}
		*(*time.Time)(at) = t
	},
}

// inZone returns t in the zone with this name. If this machine lacks the zone, or its rules give another offset,
// inZone uses a fixed zone, so that the offset is kept.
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
