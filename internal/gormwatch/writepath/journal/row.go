package journal

import (
	"encoding/hex"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const (
	rowFormat = 1
	// maxValue is the length at which a trigger cuts a value short.
	maxValue = 1000
)

// kind says what a row stands for.
type kind string

// Rows with an id above 0 are changes, and are deleted once they have been reported.
//
// The data of an insert, an update or a delete is "column=value,column=value", with values in
// hexadecimal and NULL as an empty value. An update lists each column twice, with its old and its
// new value, or on PostgreSQL takes two rows. A column that is not listed may have had any value.
const (
	inserted  kind = "insert"
	updated   kind = "update"
	deleted   kind = "delete"
	anyDelete kind = "deletes" // any of the table's rows may be gone
	anyChange kind = "table"   // the table, or with "*" any table, may have changed in any way
	changeSet kind = "changes" // the data is an encoded invalidate.ChangeSet
)

// Rows with an id of 0 or less are bookkeeping, and the reader never deletes them.
const (
	joinCount   kind = "joins"    // id 0; see joins.go
	triggerList kind = "triggers" // the data names the triggers that the table should have
)

// row is a row of the journal that stands for a change.
type row struct {
	id          int64
	format      int
	kind        kind
	table, data string
}

// understood returns r if this release knows its format and its kind. Otherwise it returns a change to every table,
// which covers whatever r means.
func (r row) understood() row {
	known := []kind{inserted, updated, deleted, anyDelete, anyChange, changeSet}
	if r.format != rowFormat || !slices.Contains(known, r.kind) {
		return row{kind: anyChange, table: fleet.AnyTable}
	}
	return r
}

// widened returns a row that covers this one, and names no key.
func (r row) widened() row {
	if r.kind == deleted || r.kind == anyDelete {
		return row{kind: anyDelete, table: r.table}
	}
	return row{kind: anyChange, table: r.table}
}

// values returns the data by column, in lower case. It leaves out a column whose value was cut short.
func (r row) values() map[string][]string {
	values := map[string][]string{}
	var unknown []string
	for pair := range strings.SplitSeq(r.data, ",") {
		column, encoded, _ := strings.Cut(pair, "=")
		column = strings.ToLower(column)
		value, err := hex.DecodeString(encoded)
		values[column] = append(values[column], string(value))
		if err != nil || len(value) >= maxValue {
			unknown = append(unknown, column)
		}
	}
	for _, column := range unknown {
		delete(values, column)
	}
	return values
}

// addTo adds the row's change to set. t is the cached table that the row is about.
func (r row) addTo(set *invalidate.ChangeSet, t *fleet.Table) {
	switch r.kind { //nolint:exhaustive // the others list values
	case anyChange:
		set.Anything(t)
		return
	case anyDelete:
		set.AnyRowChanged(t)
		return
	}
	// An update counts as a delete and an insert, since the columns that it assigned are not known.
	w := invalidate.Write{Table: t, Effect: invalidate.Inserts}
	values := r.values()
	if r.kind == deleted {
		w.Effect = invalidate.Deletes
	}
	set.Touch(w)
	for _, c := range t.Columns {
		known, listed := values[c.Lower()]
		switch {
		case listed && r.kind == deleted:
			set.Changed(w, c, known...)
		case listed:
			set.Added(w, c, known...)
		case r.kind == inserted:
			set.AddedUnknown(w, c)
		case r.kind == deleted:
			set.ChangedUnknown(w, c)
		default:
			set.ChangedUnknown(w, c)
			set.AddedUnknown(w, c)
		}
	}
}

// asWrite returns a stand-in for the statement that made this row, for package cascade. Of the foreign keys that
// refer to the table, the stand-in sets off every one that the real statement may have set off.
func (r row) asWrite(keys []*dbschema.ForeignKey) sqlscan.Write {
	w := sqlscan.Write{
		Tables:  []string{r.table},
		Deletes: r.kind != inserted && r.kind != updated,
		Updates: r.kind == anyChange,
	}
	if r.kind != updated {
		return w
	}
	w.Plain = &sqlscan.Plain{Verb: sqlscan.Update, Table: r.table, Set: map[string]sqlscan.Value{}}
	values := r.values()
	for _, key := range keys {
		for _, column := range key.References {
			if both := values[strings.ToLower(column)]; len(both) != 2 || both[0] != both[1] {
				w.Updates = true
				w.Plain.Set[strings.ToLower(column)] = sqlscan.Value{Origin: sqlscan.Computed}
			}
		}
	}
	return w
}
