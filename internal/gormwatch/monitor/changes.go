package monitor

import (
	"fmt"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/cascade"
)

// adopt replaces the last schema with next, and invalidates the tables that the difference affects. Nothing is
// served in between. The caller holds the turn.
func (d *Database) adopt(next *dbschema.Schema) {
	old, oldVersions := d.Last(), d.versions
	d.versions = next.Versions()
	if next.Replica {
		d.replicaUntil.Store(time.Now().Add(2 * rereadEvery).UnixMilli())
	}
	if old == nil || !slices.Equal(old.MissingGrants, next.MissingGrants) {
		d.warnOfGrants(next)
	}
	if old == nil {
		d.usage.take() // there is no earlier schema that the names could have relied on
		d.setUnrecorded(d.keepsRecord())
		d.schema.Store(next)
		d.recordOpening()
		return
	}

	changed := changedObjects(oldVersions, d.versions)
	if len(changed) > 0 {
		d.monitor.unsettled.Add(1)
		defer d.monitor.unsettled.Add(-1)
	}
	d.schema.Store(next) // before the names are taken: a statement notes its names before it gets a schema
	used, written, migrated := d.usage.take()
	d.recordChanges(changed, missedByWrites(old, next, written), used, migrated)
}

func (d *Database) warnOfGrants(s *dbschema.Schema) {
	if len(s.MissingGrants) > 0 {
		d.monitor.cfg.Logger.Warn("ginshield: this role cannot see all triggers or the functions that they call, "+
			"so what they write is not known; it needs a grant", "grant", s.MissingGrants)
	}
}

// changedObjects returns the objects that were added, changed or dropped. It leaves out a function that is new,
// since no entry can have used it.
func changedObjects(old, next map[dbschema.Object]dbschema.Version) (changed []dbschema.Object) {
	for object, version := range next {
		if was, existed := old[object]; was != version && (existed || !object.IsRoutine) {
			changed = append(changed, object)
		}
	}
	for object := range old {
		if _, exists := next[object]; !exists {
			changed = append(changed, object)
		}
	}
	return changed
}

// tableOf returns the table that a change to an object invalidates. For a function that is every table, since it is
// not known which entries have called the function.
func tableOf(object dbschema.Object) string {
	if object.IsRoutine {
		return fleet.AnyTable
	}
	return object.Table()
}

// missedByWrites returns the tables that this instance's writes may have reached while it went by the old schema.
func missedByWrites(old, next *dbschema.Schema, written names) (tables []string) {
	if len(written) == 0 {
		return nil
	}
	tables = cascade.Through(next.Keys.Since(old.Keys), next.Keys)
	for name := range written {
		before, now := old.Closure(name), next.Closure(name)
		if now.Anything && !before.Anything {
			tables = append(tables, fleet.AnyTable)
		}
		known := map[string]bool{}
		for _, change := range before.Changes {
			known[fmt.Sprint(change)] = true
		}
		for _, change := range now.Changes {
			if !known[fmt.Sprint(change)] {
				tables = append(tables, change.Table)
			}
		}
	}
	return tables
}
