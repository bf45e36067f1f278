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
// the column in, so it marks the table as Open, and the next instance to start invalidates it once more.
//
// The record is read and written whole, without a lock. A lost update costs an invalidation.

const recordFormat sealed.Format = 1

// record holds the shape of each table and function, by recordName.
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

// keepsRecord reports whether the store holds a record of this database's schema.
func (d *Database) keepsRecord() bool { return d.monitor.cfg.Store != nil && d.isOwn && !d.isReplica() }

func (d *Database) recordKey() string { return d.monitor.cfg.Key + ":" + d.identity }

// readRecord returns the record from the store. A record that is missing or damaged is returned as an empty one.
func (d *Database) readRecord() (record, error) {
	values := make([]string, 1)
	if err := d.monitor.cfg.Store.Read([]string{d.recordKey()}, values); err != nil {
		return nil, err
	}
	body, _ := recordFormat.Open(d.recordKey(), values[0])
	r := record{}
	if json.Unmarshal([]byte(body), &r) != nil {
		return record{}, nil
	}
	return r, nil
}

// writeRecord stores the record, and ignores a failure. The next instance to start then invalidates more.
func (d *Database) writeRecord(r record) {
	body, _ := json.Marshal(r) // strings and booleans always encode
	value := recordFormat.Seal(d.recordKey(), append(sealed.Start(len(body)), body...))
	_ = d.monitor.cfg.Store.Write(store.Item{Key: d.recordKey(), Value: value})
}

// setUnrecorded sets d.unrecorded, and keeps Monitor.unsettled in step with it.
func (d *Database) setUnrecorded(unrecorded bool) {
	switch {
	case unrecorded && !d.unrecorded:
		d.monitor.unsettled.Add(1)
	case !unrecorded && d.unrecorded:
		d.monitor.unsettled.Add(-1)
	}
	d.unrecorded = unrecorded
}

// recordOpening compares the first schema that was read with the record, invalidates the tables that differ, and
// updates the record. Once it has succeeded it does nothing. The caller holds the turn.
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
			r[recordName(object)] = now
			differs = true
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

// recordChanges invalidates the changed objects and the further tables given, and updates the record. It skips an
// object whose change another instance has already recorded, unless this instance has used the old version. The
// caller holds the turn.
func (d *Database) recordChanges(changed []dbschema.Object, tables []string, used, migrated names) {
	var r record
	if len(changed) > 0 && d.keepsRecord() {
		r, _ = d.readRecord() // nil after an error
	}
	for _, object := range changed {
		name := recordName(object)
		was := r[name]
		version, exists := d.versions[object]
		// On SQLite, an ALTER of one table changes the shape of all.
		migratedHere := migrated.has(object.Table()) || len(migrated) > 0 && d.Rows.Dialect == sqlscan.SQLite
		isNews := r == nil || was.Shape != version.Shape
		if isNews || used.has(object.Table()) {
			tables = append(tables, tableOf(object))
		}
		switch {
		case r == nil:
		case !exists:
			delete(r, name)
		case isNews || migratedHere:
			r[name] = recorded{Shape: version.Shape, Open: !migratedHere}
		}
	}
	if len(tables) > 0 {
		d.monitor.cfg.Invalidate(tables, false)
	}
	if r != nil {
		d.writeRecord(r)
	}
}

// recordAgain puts the record back after the store has lost it, so that the next instance to start invalidates
// nothing. The caller holds the turn.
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
