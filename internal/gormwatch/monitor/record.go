package monitor

import (
	"encoding/json"
	"strconv"

	"github.com/ginshield/ginshield/internal/cache/sealed"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// An instance that starts has no earlier schema to compare with, and may find entries from one:
//
//  1. Version 1 of a program caches a row.
//  2. A migration adds a column, and fills it in.
//  3. Version 2 opens the cache, and is served the row without that column.
//
// So the store holds a record of the shape of each table, and an instance that starts invalidates
// the tables that differ from it. An instance that notices a change records that too, which spares
// the others from invalidating again. But it cannot know when the migration has finished filling
// the column in, so it leaves the table open, and the next instance to start invalidates it once more.
//
// The record is read and written whole, without a lock. A lost update costs an invalidation.

const recordFormat sealed.Format = 1

// record is by recordName.
type record map[string]recorded

type recorded struct {
	Shape string `json:"shape"`
	Open  bool   `json:"open,omitempty"`
}

func recordName(o dbschema.Object) string {
	name := strconv.Quote(o.Schema) + "." + o.Name
	if o.IsRoutine {
		return name + "()"
	}
	return name
}

func (d *Database) keepsRecord() bool { return d.monitor.cfg.Store != nil && d.isOwn && !d.isReplica() }

func (d *Database) recordKey() string { return d.monitor.cfg.Key + ":" + d.identity }

// readRecord returns an empty one if there is none, or if it is damaged.
func (d *Database) readRecord() (record, error) {
	r, values := record{}, make([]string, 1)
	if err := d.monitor.cfg.Store.Read([]string{d.recordKey()}, values); err != nil {
		return nil, err
	}
	body, _ := recordFormat.Open(d.recordKey(), values[0])
	if json.Unmarshal([]byte(body), &r) != nil {
		return record{}, nil
	}
	return r, nil
}

// writeRecord may fail unnoticed. The next instance to start then invalidates more.
func (d *Database) writeRecord(r record) {
	body, _ := json.Marshal(r) // strings and booleans always encode
	value := recordFormat.Seal(d.recordKey(), append(sealed.Start(len(body)), body...))
	_ = d.monitor.cfg.Store.Write(store.Item{Key: d.recordKey(), Value: value})
}

func (d *Database) setUnrecorded(unrecorded bool) {
	switch {
	case unrecorded && !d.unrecorded:
		d.monitor.unsettled.Add(1)
	case !unrecorded && d.unrecorded:
		d.monitor.unsettled.Add(-1)
	}
	d.unrecorded = unrecorded
}

// recordOpening invalidates what differs from the record, unless that has been done. The caller holds the turn, as for the next two.
func (d *Database) recordOpening() {
	if !d.unrecorded {
		return
	}
	d.flushes = d.monitor.cfg.Flushes()
	r, err := d.readRecord()
	if err != nil {
		return
	}
	var tables []string
	differs := false
	for object, version := range d.versions {
		was, existed := r[recordName(object)]
		if now := (recorded{Shape: version.Shape}); was != now {
			r[recordName(object)], differs = now, true
			if existed || !object.IsRoutine {
				tables = append(tables, tableOf(object))
			}
		}
	}
	if differs {
		d.monitor.cfg.Invalidate(tables, true)
		d.writeRecord(r)
	}
	d.setUnrecorded(false)
}

// recordChanges invalidates some objects that have changed, and some further tables. It spares
// an object for which another instance has done so, unless this one has relied on its old version.
func (d *Database) recordChanges(changed []dbschema.Object, tables []string, used, migrated names) {
	var r record
	if len(changed) > 0 && d.keepsRecord() {
		r, _ = d.readRecord() // nil after an error
	}
	for _, object := range changed {
		name, was := recordName(object), r[recordName(object)]
		version, exists := d.versions[object]
		isOwn := migrated.has(object.Table()) || len(migrated) > 0 && d.Rows.Dialect == sqlscan.SQLite // where an ALTER changes all
		isNews := r == nil || was.Shape != version.Shape
		if isNews || used.has(object.Table()) {
			tables = append(tables, tableOf(object))
		}
		switch {
		case r == nil:
		case !exists:
			delete(r, name)
		case isNews || isOwn:
			r[name] = recorded{version.Shape, !isOwn}
		}
	}
	if len(tables) > 0 {
		d.monitor.cfg.Invalidate(tables, false)
	}
	if r != nil {
		d.writeRecord(r)
	}
}

// recordAgain puts the record back after the store has lost it, so that the next start costs nothing.
func (d *Database) recordAgain() {
	if !d.keepsRecord() || d.unrecorded || d.flushes == d.monitor.cfg.Flushes() {
		return
	}
	flushes := d.monitor.cfg.Flushes()
	r, err := d.readRecord()
	if err != nil {
		return
	}
	d.flushes = flushes
	if len(r) == 0 {
		for object, version := range d.versions {
			r[recordName(object)] = recorded{Shape: version.Shape}
		}
		d.writeRecord(r)
	}
}
